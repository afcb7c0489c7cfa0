"""Fits with absorbed effects. Nothing here is imported until a formula has some."""

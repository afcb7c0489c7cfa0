"""Parses formulas and evaluates their terms."""

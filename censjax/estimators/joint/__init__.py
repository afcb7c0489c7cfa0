"""Fits, tests and labels the joint model."""

"""Designs, Monte Carlo runs and their tables."""

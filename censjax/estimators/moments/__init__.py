"""Fits of moment restrictions with missing values."""

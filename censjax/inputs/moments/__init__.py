"""Reads conditional-moment models and arranges their rows in neighbourhoods."""

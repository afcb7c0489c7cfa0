"""Reads data files. Nothing here imports JAX."""

"""Covariances, profile sets and resampling, for any objective."""

"""Smoothed empirical likelihood, with its neighbourhoods and the transformed moment."""

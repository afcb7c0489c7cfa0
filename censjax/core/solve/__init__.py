"""Maximisers, and the derivatives of what they find."""

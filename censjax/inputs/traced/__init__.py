"""A fit's table, mask and encoder for JAX arrays, whose shapes are fixed and whose values are not known."""

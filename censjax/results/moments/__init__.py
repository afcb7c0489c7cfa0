"""The result of a moment fit, and its diagnostics."""

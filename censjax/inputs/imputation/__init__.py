"""From a formula and a table to the arrays of the sampler, and back to frames."""

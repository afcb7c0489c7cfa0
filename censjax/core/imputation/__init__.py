"""The sampler behind `impute`."""

"""The censored likelihood: its models, row functions, scaling and pure fits."""

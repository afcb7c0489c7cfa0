"""Results of censored regressions, and what they say about hidden values."""

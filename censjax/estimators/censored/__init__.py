"""The estimators of censored regressions."""

"""The joint model: any number of censored regressors, and a continuous, censored, binary or count outcome."""

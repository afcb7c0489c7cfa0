"""Multiple imputation of censored and missing values."""

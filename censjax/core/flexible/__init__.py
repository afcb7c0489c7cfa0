"""Regression on the conditional means of hidden values, under laws that grow with the sample."""

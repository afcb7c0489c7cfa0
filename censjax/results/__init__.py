"""Labelled, immutable results and the tests on them."""

"""Baselines: straightforward implementations that compute the same results as svcr."""

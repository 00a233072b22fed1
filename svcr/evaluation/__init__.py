"""Scoring a run on cached splits, and the saved result."""

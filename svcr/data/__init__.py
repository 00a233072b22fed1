"""Readers that convert annotation formats to one pandas table, and images to upright RGB."""

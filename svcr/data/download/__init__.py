"""Downloading of a RefCOCO dataset: its annotations, and only the images that they reference."""

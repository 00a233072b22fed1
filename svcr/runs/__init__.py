"""Recipes, the stored run, and its migrations."""

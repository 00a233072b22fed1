"""Training on cached features: batches, the loop and pseudo-queries. No module here reads an image."""

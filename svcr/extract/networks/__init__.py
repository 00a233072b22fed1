"""Forward passes of the default models, built directly from their checkpoints.

Importing transformers' model classes takes longer than answering a phrase, so `zero-shot` avoids them.
Tests compare each network with transformers' implementation.
"""

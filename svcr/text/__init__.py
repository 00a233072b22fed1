"""Conversion of sentences to token ids and frozen word vectors."""

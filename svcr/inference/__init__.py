"""From features and phrases to predictions: feature source, ranker, decoder. docs/code.md has the map."""

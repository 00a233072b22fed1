"""Studies: variants of one recipe, trained over several seeds from one cache, and compared."""

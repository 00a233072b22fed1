"""The built-in experts. `svcr.extract.registry` lists them."""

"""The built-in detector families. `svcr.extract.registry` lists them."""

"""The Zarr store of frozen features, the `svcr cache` commands, and HDF5 export and import."""

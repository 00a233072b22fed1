"""Hard-linked chunks, which make a large cache with little disk space."""

import os
from collections.abc import Sequence

from svcr.cache.arrays import ModelArrays
from svcr.files import write_with_checksum


def link_first_chunk(model: ModelArrays, chunk_index: int, keys: Sequence[str]) -> None:
    """Add chunk `chunk_index` with the given `keys`, as hard links to the files of chunk 0."""
    for array in model.info.arrays:
        os.link(model.get_chunk_path(array, 0), model.get_chunk_path(array, chunk_index))
    record = model.records[0].model_dump() | {"chunk": chunk_index, "keys": keys}
    write_with_checksum(model.get_record_path(chunk_index), record)

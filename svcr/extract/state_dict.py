"""Reading a state dict that `torch.save` wrote, without running code."""

import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

STORAGE_DTYPES = {
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "DoubleStorage": torch.float64,
    "LongStorage": torch.int64,
}
HEADER_PICKLE_COUNT = 3  # a magic number, a protocol version and the system's description


def load_state_dict(path: Path) -> dict[str, Tensor]:
    """Return the file's tensors on the CPU.

    `torch.load(weights_only=True)` refuses the format from before torch 1.6, in which older checkpoints are published.
    """
    if zipfile.is_zipfile(path):
        return torch.load(path, map_location="cpu", weights_only=True)
    storages: dict[str, Tensor] = {}
    with path.open("rb") as stream:
        *_, tensors, storage_keys = (
            _TensorUnpickler(stream, storages, path.stat().st_size).load() for _ in range(HEADER_PICKLE_COUNT + 2)
        )
        if sorted(storage_keys) != sorted(storages):
            raise ValueError("its list of storages does not match its tensors")
        for key in storage_keys:  # each is its element count, followed by its bytes
            buffer = storages[key].view(torch.uint8).numpy().data
            if int.from_bytes(stream.read(8), "little") != len(storages[key]) or stream.readinto(buffer) != len(buffer):
                raise ValueError("it is truncated or corrupt")
    return tensors


class _TensorUnpickler(pickle.Unpickler):
    """Builds only plain data and tensors. It adds their storages, still unfilled, to `storages`."""

    def __init__(self, stream: IO[bytes], storages: dict[str, Tensor], file_size: int) -> None:
        super().__init__(stream)
        self.storages, self.remaining_bytes = storages, file_size

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda storage, offset, shape, strides, *_: torch.as_strided(storage, shape, strides, offset)
        if module == "torch" and name in STORAGE_DTYPES:
            return STORAGE_DTYPES[name]
        raise pickle.UnpicklingError(f"{module}.{name} is not allowed")

    def persistent_load(self, identifier: Any) -> Tensor:
        _, dtype, key, _device, element_count, view = identifier
        if key not in self.storages:
            self.remaining_bytes -= element_count * dtype.itemsize
            if view is not None or self.remaining_bytes < 0:
                raise ValueError("it is truncated or corrupt")
            self.storages[key] = torch.empty(element_count, dtype=dtype)
        return self.storages[key]

"""Count a workload's FLOPs and peak tensor memory. Profiling is slow, so it runs separately from timing."""

import weakref
from math import prod
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.timing import Workload
from svcr.device import HAS_ONEDNN


class ResourceUsage(NamedTuple):
    """The arithmetic and memory of one call of a workload."""

    flop_count: int  # of matrix products and convolutions
    peak_bytes: int  # of the tensors that the workload allocated


def _count_linear_flops(x: torch.Size, weight: torch.Size, *_: Any, **__: Any) -> int:
    return 2 * prod(x) * weight[0]


def _count_attention_flops(q: torch.Size, k: torch.Size, *_: Any, **__: Any) -> int:
    return 4 * prod(q) * k[-2]


# Operations that FlopCounterMode has no formula for.
CUSTOM_FLOP_COUNTERS = {torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _count_attention_flops}
if HAS_ONEDNN:
    CUSTOM_FLOP_COUNTERS[torch.ops.mkldnn._linear_pointwise] = _count_linear_flops


def profile_workload(workload: Workload) -> ResourceUsage:
    """Call `workload` once, and return its resource usage."""
    with (
        torch.backends.cudnn.flags(enabled=False),  # the counter can't see inside cuDNN's fused LSTM
        _TensorMemoryTracker() as memory,
        FlopCounterMode(display=False, custom_mapping=CUSTOM_FLOP_COUNTERS) as counter,
    ):
        workload()
    return ResourceUsage(counter.get_total_flops(), memory.peak_bytes)


class _TensorMemoryTracker(TorchDispatchMode):
    """Tracks live tensor bytes. The process's RSS would also include freed memory that the allocator retains."""

    def __init__(self) -> None:
        super().__init__()
        self.live_bytes = self.peak_bytes = 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        input_storages = _find_storages((args, kwargs))
        for address, storage in _find_storages(result).items():
            if address not in input_storages:
                self._add_bytes(storage.nbytes())
                weakref.finalize(storage, self._add_bytes, -storage.nbytes())
        return result

    def _add_bytes(self, byte_count: int) -> None:
        self.live_bytes += byte_count
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)


def _find_storages(values: Any) -> dict[int, torch.UntypedStorage]:
    storages = (value.untyped_storage() for value in tree_leaves(values) if isinstance(value, torch.Tensor))
    return {storage.data_ptr(): storage for storage in storages}

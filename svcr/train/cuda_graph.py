"""CUDA graph capture of the training step, whose cost on a GPU is mostly that of launching hundreds of tiny kernels."""

import os
from collections.abc import Callable

import torch
from torch import Tensor, nn

from svcr.model.tensors import Batch

StepFunction = Callable[[Batch], dict[str, Tensor]]
EAGER_STEPS = 3  # warm-up steps before the capture, in which libraries allocate their workspaces


def supports_cuda_graph(model: nn.Module) -> bool:
    """Return whether the model's class sets `cuda_graph`, and SVCR_CUDA_GRAPHS is not 0.

    The flag is not inherited, because a subclass's Python code, such as a schedule, would run only during the capture.
    """
    return vars(type(model)).get("cuda_graph", False) and os.environ.get("SVCR_CUDA_GRAPHS") != "0"


class GraphedStep:
    """Runs `step` eagerly EAGER_STEPS times, then captures and replays it. All batches must have the same shapes."""

    def __init__(self, step: StepFunction) -> None:
        self.step = step
        self.call_count = 0
        self.stream = torch.cuda.Stream()
        self.graph = torch.cuda.CUDAGraph()
        self.static_inputs: Batch = {}
        self.static_outputs: dict[str, Tensor] = {}

    def __call__(self, batch: Batch) -> dict[str, Tensor]:
        """Run one step. The next call overwrites the returned tensors."""
        self.call_count += 1
        if self.call_count <= EAGER_STEPS:
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                outputs = self.step(batch)
            torch.cuda.synchronize()
            return outputs
        if not self.static_inputs:
            self.static_inputs = {name: tensor.clone() for name, tensor in batch.items()}
            with torch.cuda.graph(self.graph, stream=self.stream, capture_error_mode="thread_local"):
                self.static_outputs = self.step(self.static_inputs)
        for name, tensor in batch.items():
            self.static_inputs[name].copy_(tensor)
        self.graph.replay()
        return self.static_outputs

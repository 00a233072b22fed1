"""Selection of the device, the floating-point precision and the CPU matrix kernels."""

import logging
import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Literal, cast

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from svcr.errors import SvcrError

TORCH_INDEX_URL = "https://download.pytorch.org/whl"
log = logging.getLogger(__name__)

Precision = Literal["fp32", "bf16", "fp16"]
DTYPES: dict[Precision, torch.dtype] = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
# True where torch uses MKL for fp32 matrix products although oneDNN, twice as fast on AMD processors, is available.
HAS_ONEDNN = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
MIN_ONEDNN_MULTIPLICATIONS = 4_000_000  # below this, oneDNN's setup overhead exceeds the time saved


def parse_device(name: str) -> torch.device:
    """Parse `auto`, `cpu`, `cuda` or `cuda:N`, without initializing CUDA or checking that the device works.

    `auto` is the first GPU if there is one, and otherwise the CPU.
    """
    if name == "auto":
        name = "cuda" if torch.cuda.device_count() else "cpu"
    device_type, colon, index = name.partition(":")
    if device_type not in ("cpu", "cuda") or (colon and not _is_device_index(index)):
        raise SvcrError(f"Unknown device {name!r}. Use auto, cpu, cuda or cuda:N.")
    return torch.device(device_type, int(index)) if index and device_type == "cuda" else torch.device(device_type)


def _is_device_index(text: str) -> bool:
    return text.isascii() and text.isdecimal() and int(text) < 128


def require_device(name: str) -> torch.device:
    """Parse `name` like `parse_device`, and raise `SvcrError` if this machine has no such GPU."""
    device = parse_device(name)
    gpu_count = torch.cuda.device_count()
    if device.type == "cuda" and (device.index or 0) >= gpu_count:
        if not torch.backends.cuda.is_built():
            raise SvcrError(f"There is no {device}: this torch is built without CUDA. {_format_install_advice()}")
        raise SvcrError(f"There is no {device}: torch detects {gpu_count} GPUs. Use --device cpu.")
    return device


def choose_device(name: str = "auto") -> torch.device:
    """Return the device for `name`, after checking that a GPU can run a kernel.

    If the torch build cannot run on the GPU, `auto` logs the cause and falls back to the CPU.

    Raises:
        SvcrError: The GPU is missing, busy or out of memory, or was named explicitly and cannot run a kernel.
    """
    device = require_device(name)
    if device.type == "cpu":
        return device
    try:
        # torch counts a GPU even where the driver is too old, or the build has no kernels for it.
        torch.ones(1, device=device).add(1).item()
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        if is_out_of_memory(error) or "busy" in cause:
            raise SvcrError(
                f"{device} is busy or out of memory: {cause}. Free it, or choose another with --device."
            ) from None
        message = f"torch {torch.__version__} cannot run on {device}: {cause}.\n{_format_install_advice()}"
        if name != "auto":
            raise SvcrError(message) from None
        log.warning("%s\nFalling back to the CPU.", message)
        return torch.device("cpu")
    return device


def is_out_of_memory(error: RuntimeError) -> bool:
    """Return whether `error` is an allocation failure in torch, the CUDA driver, cuBLAS or cuDNN."""
    return isinstance(error, torch.OutOfMemoryError) or bool(
        re.search("out of memory|ALLOC(ATION)?_FAILED", str(error))
    )


def _format_install_advice() -> str:
    """Return the command that installs the other CUDA build of torch, and when that build applies."""
    if int((torch.version.cuda or "0").partition(".")[0]) >= 13:
        build = "cu126"
        advice = "For a driver older than 580, or a V100 or older GPU, install the CUDA 12.6 build"
    else:
        build = "cu132"
        advice = "With a driver of 580 or later, and a T4 or newer GPU, install the CUDA 13.2 build"
    return f"{advice}: pip install --force-reinstall torch torchvision --index-url {TORCH_INDEX_URL}/{build}"


def check_precision(name: str) -> None:
    """Raise `SvcrError` unless `name` is `auto` or a key of `DTYPES`."""
    if name not in ("auto", *DTYPES):
        raise SvcrError(f"Unknown precision {name!r}. Use auto, {', '.join(DTYPES)}.")


def choose_precision(name: str, device: torch.device, preferred: Precision) -> Precision:
    """Return the precision for `name`. `auto` is `preferred` if `device` supports it natively, and otherwise fp32."""
    check_precision(name)
    if name == "auto":
        return preferred if is_native(preferred, device) else "fp32"
    return cast(Precision, name)


def is_native(precision: Precision, device: torch.device) -> bool:
    """Return whether `device` has hardware instructions for `precision`."""
    if precision == "fp32":
        return True
    if device.type == "cuda":
        return precision == "fp16" or torch.cuda.get_device_capability(device) >= (8, 0)
    # Both checks are needed: oneDNN also reports emulated bf16, and the CPU flag ignores oneDNN's ISA limit.
    supported = HAS_ONEDNN and torch.cpu._is_avx512_bf16_supported() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
    return precision == "bf16" and supported


def use_precision(precision: Precision, device: torch.device) -> AbstractContextManager:
    """Return a thread-local context in which a model with fp32 weights multiplies matrices in `precision`."""
    if precision == "fp32":
        return _OneDnnLinearMode() if device.type == "cpu" and HAS_ONEDNN else nullcontext()
    if device.type == "cuda" and not is_native(precision, device):
        raise SvcrError(
            f"{torch.cuda.get_device_name(device)} does not support {precision}. Use --precision fp16 or fp32."
        )
    return torch.autocast(device.type, DTYPES[precision])


def apply_onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Compute `linear(x, weight, bias)` with oneDNN's CPU kernel, without autograd support."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


class _OneDnnLinearMode(TorchFunctionMode):
    """Dispatches large fp32 `linear` calls on the CPU to oneDNN."""

    def __torch_function__(self, function: Callable, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is linear and not kwargs:
            x, weight, *bias = args
            is_large = weight.ndim == 2 and x.numel() * len(weight) >= MIN_ONEDNN_MULTIPLICATIONS
            if is_large and x.is_cpu and x.dtype == weight.dtype == torch.float32:
                return _OneDnnLinear.apply(x, weight, bias[0] if bias else None)
        return function(*args, **(kwargs or {}))


class _OneDnnLinear(torch.autograd.Function):
    """Adds a backward pass to oneDNN's linear kernel, for which torch defines no derivative."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        if not (weight.is_contiguous() or weight.T.is_contiguous()):
            weight = weight.contiguous()  # oneDNN uses its slow reference kernel for other strides
        # Without detach, autograd treats the output as a view and rejects later in-place operations on it.
        return apply_onednn_linear(x, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x_grad, needs_weight_grad, needs_bias_grad = ctx.needs_input_grad
        flat_grad = grad.reshape(-1, len(weight))
        return (
            _OneDnnLinear.apply(grad, weight.T, None) if needs_x_grad else None,
            _OneDnnLinear.apply(flat_grad.T, x.reshape(len(flat_grad), -1).T, None) if needs_weight_grad else None,
            flat_grad.sum(0) if needs_bias_grad else None,
        )

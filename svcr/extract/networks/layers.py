"""Layers that wrap a checkpoint's tensors without copying them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor, nn
from torch.nn.functional import gelu, scaled_dot_product_attention


class FrozenLinear(nn.Linear):
    """A linear layer on existing tensors."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(weight.shape[1], len(weight), device="meta")
        _assign_parameters(self, weight, bias)

    def reset_parameters(self) -> None:
        """Skip the random initialization, which on the meta device imports SymPy."""


class GeluLinear(FrozenLinear):
    """A linear layer and a tanh GELU, which oneDNN fuses. Unfused, the GELU is a sixth of SigLIP's time in bf16."""

    def forward(self, x: Tensor) -> Tensor:
        return gelu(super().forward(x), approximate="tanh")


class FrozenConv2d(nn.Conv2d):
    """A convolution on existing tensors."""

    def __init__(self, weight: Tensor, bias: Tensor | None, stride: int, padding: int) -> None:
        super().__init__(weight.shape[1], len(weight), weight.shape[2], stride, padding, device="meta")
        _assign_parameters(self, weight, bias)

    def reset_parameters(self) -> None:
        """Skip the random initialization, as in `FrozenLinear`."""


def _assign_parameters(layer: nn.Module, weight: Tensor, bias: Tensor | None) -> None:
    layer.register_parameter("weight", nn.Parameter(weight, requires_grad=False))
    layer.register_parameter("bias", None if bias is None else nn.Parameter(bias, requires_grad=False))


@dataclass(frozen=True)
class Checkpoint:
    """The tensors of a state dict whose names start with `prefix`. `checkpoint / "name"` extends the prefix.

    Each method takes the shape that config.json implies, and raises ValueError for a tensor that is missing or has
    another shape. So a network that builds is consistent, and no forward pass is needed to check it.
    """

    tensors: dict[str, Tensor]
    prefix: str = ""

    def __truediv__(self, name: str | int) -> Self:
        return replace(self, prefix=f"{self.prefix}{name}.")

    def list_layers(self, name: str, expected_count: int) -> list[Self]:
        """Return the numbered layers `name.0`, `name.1`, ..., of which there must be exactly `expected_count`."""
        parent = self / name
        suffixes = (key.removeprefix(parent.prefix) for key in self.tensors if key.startswith(parent.prefix))
        count = len({suffix.partition(".")[0] for suffix in suffixes})
        if count != expected_count:
            raise ValueError(
                f"the checkpoint has {count} layers in {self.prefix}{name}, but config.json implies {expected_count}"
            )
        return [parent / index for index in range(count)]

    def get_parameter(self, name: str, *expected_shape: int) -> nn.Parameter:
        """Return the tensor in fp32. It shares the file's memory mapping if it is stored in fp32."""
        key = self.prefix + name
        if key not in self.tensors:
            raise ValueError(f"the checkpoint has no tensor {key}")
        tensor = self.tensors[key]
        if tensor.shape != expected_shape:
            raise ValueError(f"tensor {key} has shape {tuple(tensor.shape)}, but config.json implies {expected_shape}")
        return nn.Parameter(tensor.float(), requires_grad=False)

    def get_weight_and_bias(self, name: str, *weight_shape: int, has_bias: bool = True) -> tuple[Tensor, Tensor | None]:
        """Return the parameters of the layer `name`."""
        layer = self / name
        weight = layer.get_parameter("weight", *weight_shape)
        return weight, layer.get_parameter("bias", weight_shape[0]) if has_bias else None

    def build_linear(self, name: str, input_width: int, output_width: int, has_bias: bool = True) -> nn.Linear:
        """Return the linear layer `name`."""
        return FrozenLinear(*self.get_weight_and_bias(name, output_width, input_width, has_bias=has_bias))

    def build_layer_norm(self, name: str, width: int, epsilon: float = 1e-5) -> nn.LayerNorm:
        """Return the LayerNorm `name`."""
        weight, bias = self.get_weight_and_bias(name, width)
        layer = nn.LayerNorm(width, epsilon)
        _assign_parameters(layer, weight, bias)
        return layer

    def build_convolution(
        self,
        name: str,
        input_width: int,
        output_width: int,
        kernel_size: int,
        stride: int = 1,
        padding: int = 0,
        has_bias: bool = True,
    ) -> nn.Conv2d:
        """Return the convolution `name`, whose kernel is square."""
        weight_shape = output_width, input_width, kernel_size, kernel_size
        return FrozenConv2d(*self.get_weight_and_bias(name, *weight_shape, has_bias=has_bias), stride, padding)


class Attention(nn.Module):
    """Multi-head attention. Its projections are separate linear layers, so that each can be packed for oneDNN."""

    def __init__(self, query: nn.Linear, key: nn.Linear, value: nn.Linear, output: nn.Linear, head_count: int) -> None:
        super().__init__()
        if head_count < 1 or query.out_features % head_count:
            raise ValueError(f"config.json has {head_count} attention heads for a width of {query.out_features}")
        self.query, self.key, self.value, self.output = query, key, value, output
        self.head_count = head_count
        self.kernel: Callable[..., Tensor] = scaled_dot_product_attention

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint, width: int, head_count: int) -> Self:
        """Build it from transformers' `q_proj`, `k_proj`, `v_proj` and `out_proj`."""
        query, key, value, output = (
            checkpoint.build_linear(name, width, width) for name in ("q_proj", "k_proj", "v_proj", "out_proj")
        )
        return cls(query, key, value, output, head_count)

    def forward(self, queries: Tensor, keys: Tensor, values: Tensor, **mask: Tensor | bool) -> Tensor:
        """The inputs and the result are (batch, tokens, width). `mask` is the kernel's `attn_mask` or `is_causal`."""
        projections = self.query(queries), self.key(keys), self.value(values)
        heads = (projection.unflatten(-1, (self.head_count, -1)).transpose(1, 2) for projection in projections)
        return self.output(self.kernel(*heads, **mask).transpose(1, 2).flatten(2))

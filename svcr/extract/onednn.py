"""Running frozen layers on oneDNN, which has the fastest CPU kernels. By default torch uses it for only some layers."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from svcr.device import apply_onednn_linear
from svcr.extract.networks.layers import FrozenConv2d, FrozenLinear, GeluLinear

Forward = Callable[[Tensor], Tensor]
HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
QUERY_BATCH_SIZE = 1024  # so that memory is linear in the number of patches


def pack_layers(network: nn.Module) -> None:
    """Reorder the weights of linear and convolution layers into oneDNN's layout once, instead of at every call."""
    layer: Any
    for layer in network.modules():
        if type(layer) in (nn.Linear, FrozenLinear) and layer.weight.numel():
            layer.forward = _pack_linear(layer.weight, layer.bias)
        elif type(layer) is GeluLinear:
            layer.forward = _pack_gelu_linear(layer.weight, layer.bias)  # type: ignore[method-assign, assignment]
        elif type(layer) in (nn.Conv2d, FrozenConv2d) and layer.padding_mode == "zeros" and layer.padding != "same":
            layer.forward = _pack_convolution(layer)
        else:
            continue
        # Libraries still read the weight's dtype. Reading its values would give NaN, which extraction reports.
        layer.weight = nn.Parameter(layer.weight.new_full((), torch.nan).expand_as(layer.weight), requires_grad=False)


def _pack_linear(weight: Tensor, bias: Tensor | None) -> Forward:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.data, QUERY_BATCH_SIZE)
    return lambda x: apply_onednn_linear(x, packed, bias)


def _pack_gelu_linear(weight: Tensor, bias: Tensor | None) -> Forward:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.data, QUERY_BATCH_SIZE)
    return lambda x: torch.ops.mkldnn._linear_pointwise(x, packed, bias, "gelu", [], "tanh")


def _pack_convolution(layer: nn.Conv2d) -> Forward:
    padding = (0, 0) if layer.padding == "valid" else layer.padding
    if layer.stride == layer.kernel_size != (1, 1) and padding == (0, 0) and layer.groups == 1:
        return _pack_patch_embedding(layer)
    geometry = padding, layer.stride, layer.dilation, layer.groups
    weight, bias = layer.weight.data, layer.bias
    # With AVX2 the packed layout depends on the input's size, and a mismatch makes DETR 5 times slower.
    if HAS_AVX512:
        weight = torch.ops.mkldnn._reorder_convolution_weight(weight, *geometry, [1, layer.in_channels, 32, 32])

    def forward(x: Tensor) -> Tensor:
        x = x.contiguous(memory_format=torch.channels_last)
        return torch.ops.mkldnn._convolution_pointwise(x, weight, bias, *geometry, "none", [], "")

    return forward


def _pack_patch_embedding(layer: nn.Conv2d) -> Forward:
    """Use one matrix product, which is twenty times as fast as a convolution with so large a kernel."""
    height, width = layer.kernel_size
    project = _pack_linear(layer.weight.flatten(1), layer.bias)

    def forward(x: Tensor) -> Tensor:
        patches = x.unfold(2, height, height).unfold(3, width, width)  # (images, channels, rows, columns, h, w)
        return project(patches.permute(0, 2, 3, 1, 4, 5).flatten(3)).permute(0, 3, 1, 2)

    return forward


def compute_attention_by_head(query: Tensor, key: Tensor, value: Tensor, scale: float | None = None) -> Tensor:
    """Compute unmasked attention on (images, heads, tokens, width), one head at a time so its scores fit the CPU cache.

    Torch's fused attention uses MKL, which has less than half the throughput.
    """
    scaled_query = query * (scale or query.shape[-1] ** -0.5)
    heads = zip(*(tensor.flatten(0, 1).contiguous() for tensor in (scaled_query, key, value)), strict=True)
    outputs = [
        apply_onednn_linear(apply_onednn_linear(queries, keys, None).softmax(-1), values.T, None)
        for head_queries, keys, values in heads
        for queries in head_queries.split(QUERY_BATCH_SIZE)
    ]
    return torch.cat(outputs).view(query.shape)


def install_attention(transformer: Any) -> None:
    """Make one of transformers' vision models, which mask nothing, use `compute_attention_by_head`."""
    from transformers import AttentionInterface

    def compute_attention(
        _: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, scaling: float, **unused: Any
    ) -> tuple[Tensor, None]:
        return compute_attention_by_head(query, key, value, scaling).transpose(1, 2).contiguous(), None

    AttentionInterface.register("svcr_by_head", compute_attention)
    transformer.set_attn_implementation("svcr_by_head")

"""DETR on a ResNet-50 (Carion et al., ECCV 2020), in the format of its published checkpoint."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

from svcr.extract.networks.layers import Attention, Checkpoint

PUBLISHED_CONFIG = {
    "model_type": "detr",
    "backbone": "resnet50",
    "dilation": False,
    "position_embedding_type": "sine",
    "activation_function": "relu",
    "transformers_version": "4.7.0.dev0",  # later versions save some tensors under other names
}
DEFAULT_CONFIG = {"d_model": 256, "encoder_ffn_dim": 2048, "decoder_ffn_dim": 2048, "num_queries": 100}
BACKBONE_PREFIX = "model.backbone.conv_encoder.model"
STEM_WIDTH = 64
STAGE_DEPTHS = 3, 4, 6, 3
STAGE_WIDTHS = 256, 512, 1024, 2048


def is_published_detr(config: dict[str, Any]) -> bool:
    """Return whether `config` has the architecture and tensor names that `Detr` implements."""
    return all(config.get(key) == value for key, value in PUBLISHED_CONFIG.items())


class DetrOutput(NamedTuple):
    """The output of `Detr`, with transformers' field names."""

    logits: Tensor  # (images, queries, classes + 1)
    pred_boxes: Tensor  # (images, queries, 4) centre and size, as fractions of the image
    last_hidden_state: Tensor  # (images, queries, width)


def _build_folded_convolution(
    checkpoint: Checkpoint,
    name: str,
    norm_name: str,
    input_width: int,
    output_width: int,
    kernel_size: int,
    stride: int = 1,
) -> nn.Conv2d:
    """Return the convolution `name` with "same" padding, merged with the BatchNorm `norm_name` that follows it."""
    layer = checkpoint.build_convolution(
        name, input_width, output_width, kernel_size, stride, padding=kernel_size // 2, has_bias=False
    )
    mean, variance, scale, shift = (
        checkpoint.get_parameter(f"{norm_name}.{key}", output_width)
        for key in ("running_mean", "running_var", "weight", "bias")
    )
    layer.weight, layer.bias = fuse_conv_bn_weights(layer.weight, None, mean, variance, 1e-5, scale, shift)
    return layer


class Bottleneck(nn.Module):
    """A residual block of ResNet-50."""

    def __init__(self, checkpoint: Checkpoint, input_width: int, output_width: int, stride: int) -> None:
        super().__init__()
        inner_width = output_width // 4
        self.reduce = _build_folded_convolution(checkpoint, "conv1", "bn1", input_width, inner_width, 1)
        self.convolve = _build_folded_convolution(checkpoint, "conv2", "bn2", inner_width, inner_width, 3, stride)
        self.expand = _build_folded_convolution(checkpoint, "conv3", "bn3", inner_width, output_width, 1)
        self.shortcut = (
            nn.Identity()
            if input_width == output_width
            else _build_folded_convolution(checkpoint / "downsample", "0", "1", input_width, output_width, 1, stride)
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.expand(self.convolve(self.reduce(x).relu_()).relu_()).add_(self.shortcut(x)).relu_()


def _build_resnet(checkpoint: Checkpoint) -> nn.Sequential:
    stem = _build_folded_convolution(checkpoint, "conv1", "bn1", 3, STEM_WIDTH, 7, stride=2)
    resnet = nn.Sequential(stem, nn.ReLU(inplace=True), nn.MaxPool2d(3, 2, 1))
    input_width = STEM_WIDTH
    for stage, (depth, output_width) in enumerate(zip(STAGE_DEPTHS, STAGE_WIDTHS, strict=True), 1):
        for index, block in enumerate(checkpoint.list_layers(f"layer{stage}", depth)):
            resnet.append(Bottleneck(block, input_width, output_width, stride=2 if stage > 1 and index == 0 else 1))
            input_width = output_width
    return resnet


class DetrLayer(nn.Module):
    """A post-norm transformer layer. Positions are added to its queries and keys, and not to its values."""

    def __init__(self, checkpoint: Checkpoint, width: int, mlp_width: int, head_count: int, is_decoder: bool) -> None:
        super().__init__()
        self.attention = Attention.from_checkpoint(checkpoint / "self_attn", width, head_count)
        self.attention_norm = checkpoint.build_layer_norm("self_attn_layer_norm", width)
        if is_decoder:
            self.cross_attention = Attention.from_checkpoint(checkpoint / "encoder_attn", width, head_count)
            self.cross_attention_norm = checkpoint.build_layer_norm("encoder_attn_layer_norm", width)
        self.mlp = nn.Sequential(
            checkpoint.build_linear("fc1", width, mlp_width),
            nn.ReLU(inplace=True),
            checkpoint.build_linear("fc2", mlp_width, width),
        )
        self.mlp_norm = checkpoint.build_layer_norm("final_layer_norm", width)

    def forward(self, x: Tensor, positions: Tensor, *image_keys_and_values: Tensor) -> Tensor:
        positioned = x + positions
        x = self.attention_norm(x + self.attention(positioned, positioned, x))
        if image_keys_and_values:
            x = self.cross_attention_norm(x + self.cross_attention(x + positions, *image_keys_and_values))
        return self.mlp_norm(x + self.mlp(x))


def _build_layer_stack(model: Checkpoint, config: dict[str, Any], stack: str) -> nn.ModuleList:
    """Return the layers of `stack`, which is "encoder" or "decoder"."""
    width, mlp_width, head_count = config["d_model"], config[f"{stack}_ffn_dim"], config[f"{stack}_attention_heads"]
    return nn.ModuleList(
        DetrLayer(layer, width, mlp_width, head_count, is_decoder=stack == "decoder")
        for layer in model.list_layers(f"{stack}.layers", config[f"{stack}_layers"])
    )


class Detr(nn.Module):
    """The whole detector. Its two heads have the attribute names of transformers' `DetrForObjectDetection`."""

    def __init__(self, checkpoint: Checkpoint, config: dict[str, Any]) -> None:
        super().__init__()
        config = DEFAULT_CONFIG | config
        model, width = checkpoint / "model", config["d_model"]
        self.backbone = _build_resnet(checkpoint / BACKBONE_PREFIX)
        self.backbone.append(model.build_convolution("input_projection", STAGE_WIDTHS[-1], width, 1))
        self.encoder = _build_layer_stack(model, config, "encoder")
        self.decoder = _build_layer_stack(model, config, "decoder")
        self.query_positions = model.get_parameter("query_position_embeddings.weight", config["num_queries"], width)
        self.norm = model.build_layer_norm("decoder.layernorm", width)
        logit_count = len(config["id2label"]) + 1  # the last is "no object"
        self.class_labels_classifier = checkpoint.build_linear("class_labels_classifier", width, logit_count)
        self.bbox_predictor = nn.Sequential(
            checkpoint.build_linear("bbox_predictor.layers.0", width, width),
            nn.ReLU(),
            checkpoint.build_linear("bbox_predictor.layers.1", width, width),
            nn.ReLU(),
            checkpoint.build_linear("bbox_predictor.layers.2", width, 4),
        )

    def forward(self, pixels: Tensor) -> DetrOutput:
        """`pixels` are (images, 3, height, width), with no padding."""
        features = self.backbone(pixels)
        image = features.flatten(2).mT.contiguous()
        positions = compute_sine_positions(features)
        for layer in self.encoder:
            image = layer(image, positions)
        queries = image.new_zeros(len(image), *self.query_positions.shape)
        keys = image + positions
        for layer in self.decoder:
            queries = layer(queries, self.query_positions, keys, image)
        queries = self.norm(queries)
        return DetrOutput(self.class_labels_classifier(queries), self.bbox_predictor(queries).sigmoid(), queries)


def compute_sine_positions(features: Tensor) -> Tensor:
    """Return (rows x columns, width) position encodings for `features` (images, width, rows, columns).

    The first half of the width encodes the row, and the second half the column.
    """
    _, width, row_count, column_count = features.shape
    frequencies = 10_000 ** -(torch.arange(width // 4, device=features.device) / (width // 4))

    def encode_axis(count: int) -> Tensor:
        angles = torch.arange(1, count + 1, device=features.device)[:, None] * (2 * math.pi / count) * frequencies
        return torch.stack([angles.sin(), angles.cos()], -1).flatten(1)

    rows, columns = torch.broadcast_tensors(encode_axis(row_count)[:, None], encode_axis(column_count))
    return torch.cat([rows, columns], -1).flatten(0, 1).to(features.dtype)

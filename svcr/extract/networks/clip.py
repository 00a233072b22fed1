"""The image and text towers of SigLIP and CLIP, which share one transformer encoder."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, pad

from svcr.extract.networks.layers import Attention, Checkpoint, FrozenLinear, GeluLinear


class QuickGelu(nn.Module):
    """CLIP's sigmoid approximation of GELU."""

    def forward(self, x: Tensor) -> Tensor:
        return x * (1.702 * x).sigmoid()


ACTIVATIONS = {"gelu": nn.GELU, "quick_gelu": QuickGelu, "gelu_pytorch_tanh": nn.Identity}  # the last is fused


@dataclass(frozen=True)
class TowerConfig:
    """One tower's settings from config.json."""

    is_siglip: bool
    layer_count: int
    head_count: int
    width: int
    mlp_width: int
    output_width: int  # of the joint space of images and text
    activation: str
    epsilon: float
    # For the text tower:
    vocabulary_size: int
    max_length: int  # in tokens
    end_token_id: int
    # For the vision tower, in pixels:
    image_size: int
    patch_size: int

    @classmethod
    def parse(cls, config: dict[str, Any], tower: str) -> Self:
        """Read the "vision" or "text" `tower`. A config.json omits the values that are transformers' defaults."""
        is_siglip = config["model_type"] == "siglip"
        is_clip_text = tower == "text" and not is_siglip
        values = (config.get(f"{tower}_config") or {}) | (config.get(f"{tower}_config_dict") or {})
        activation = values.get("hidden_act", "gelu_pytorch_tanh" if is_siglip else "quick_gelu")
        if activation not in ACTIVATIONS:
            raise ValueError(f"hidden_act={activation!r} is not one of {', '.join(ACTIVATIONS)}")
        width = values.get("hidden_size", 512 if is_clip_text else 768)
        return cls(
            is_siglip=is_siglip,
            layer_count=values.get("num_hidden_layers", 12),
            head_count=values.get("num_attention_heads", 8 if is_clip_text else 12),
            width=width,
            mlp_width=values.get("intermediate_size", 2048 if is_clip_text else 3072),
            output_width=(values.get("projection_size") or width) if is_siglip else config.get("projection_dim", 512),
            activation=activation,
            epsilon=values.get("layer_norm_eps", 1e-6 if is_siglip else 1e-5),
            vocabulary_size=values.get("vocab_size", 32000 if is_siglip else 49408),
            max_length=values.get("max_position_embeddings", 64 if is_siglip else 77),
            end_token_id=values.get("eos_token_id", 49407),
            image_size=values.get("image_size", 224),
            patch_size=values.get("patch_size", 16 if is_siglip else 32),
        )


def _build_mlp(checkpoint: Checkpoint, config: TowerConfig) -> nn.Sequential:
    layer_type = GeluLinear if config.activation == "gelu_pytorch_tanh" else FrozenLinear
    return nn.Sequential(
        layer_type(*checkpoint.get_weight_and_bias("fc1", config.mlp_width, config.width)),
        ACTIVATIONS[config.activation](),
        checkpoint.build_linear("fc2", config.mlp_width, config.width),
    )


class EncoderLayer(nn.Module):
    """A pre-norm transformer layer."""

    def __init__(self, checkpoint: Checkpoint, config: TowerConfig) -> None:
        super().__init__()
        self.attention_norm = checkpoint.build_layer_norm("layer_norm1", config.width, config.epsilon)
        self.attention = Attention.from_checkpoint(checkpoint / "self_attn", config.width, config.head_count)
        self.mlp_norm = checkpoint.build_layer_norm("layer_norm2", config.width, config.epsilon)
        self.mlp = _build_mlp(checkpoint / "mlp", config)

    def forward(self, x: Tensor, **mask: bool) -> Tensor:
        normalized = self.attention_norm(x)
        x = x + self.attention(normalized, normalized, normalized, **mask)
        return x + self.mlp(self.mlp_norm(x))


def _build_encoder_layers(tower: Checkpoint, config: TowerConfig) -> list[EncoderLayer]:
    return [EncoderLayer(layer, config) for layer in tower.list_layers("encoder.layers", config.layer_count)]


class TextNetwork(nn.Module):
    """The text tower, with its projection into the joint space."""

    def __init__(self, checkpoint: Checkpoint, config: TowerConfig) -> None:
        super().__init__()
        self.config = config
        tower, width = checkpoint / "text_model", config.width
        self.tokens = tower.get_parameter("embeddings.token_embedding.weight", config.vocabulary_size, width)
        self.positions = tower.get_parameter("embeddings.position_embedding.weight", config.max_length, width)
        self.layers = nn.ModuleList(_build_encoder_layers(tower, config))
        self.norm = tower.build_layer_norm("final_layer_norm", width, config.epsilon)
        if config.is_siglip:
            self.projection = tower.build_linear("head", width, config.output_width)
        else:
            self.projection = checkpoint.build_linear("text_projection", width, config.output_width, has_bias=False)

    def forward(self, token_ids: Tensor) -> Tensor:
        """Map (phrases, length) to (phrases, width). SigLIP reads its last position, and CLIP its end token."""
        x = embedding(token_ids, self.tokens) + self.positions[: token_ids.shape[1]]
        for layer in self.layers:
            x = layer(x, is_causal=not self.config.is_siglip)
        if self.config.is_siglip:
            return self.projection(self.norm(x[:, -1]))
        # Early CLIP configs state eos_token_id=2 by mistake. Their end token has the largest id.
        is_end = token_ids if self.config.end_token_id == 2 else (token_ids == self.config.end_token_id).int()
        return self.projection(self.norm(x[torch.arange(len(x)), is_end.argmax(-1)]))


class ImageNetwork(nn.Module):
    """The vision tower. Its pooling runs once for each box, with a bias on the attention to each patch."""

    def __init__(self, checkpoint: Checkpoint, config: TowerConfig) -> None:
        super().__init__()
        tower, width, patch_size = checkpoint / "vision_model", config.width, config.patch_size
        self.patches = tower.build_convolution(
            "embeddings.patch_embedding", 3, width, patch_size, stride=patch_size, has_bias=config.is_siglip
        )
        token_count = (config.image_size // patch_size) ** 2 + (0 if config.is_siglip else 1)  # CLIP's class token
        self.positions = tower.get_parameter("embeddings.position_embedding.weight", token_count, width)
        layers = _build_encoder_layers(tower, config)
        final_norm = tower.build_layer_norm("post_layernorm", width, config.epsilon)
        if config.is_siglip:
            self.class_token = None
            self.encoder = nn.Sequential(*layers, final_norm)
            self.pooling: nn.Module = SiglipPooling(tower / "head", config)
        else:
            self.class_token = tower.get_parameter("embeddings.class_embedding", width)
            self.encoder = nn.Sequential(tower.build_layer_norm("pre_layrnorm", width, config.epsilon), *layers[:-1])
            projection = checkpoint.build_linear("visual_projection", width, config.output_width, has_bias=False)
            self.pooling = ClipPooling(layers[-1], final_norm, projection)

    def forward(self, pixels: Tensor, bias: Tensor) -> Tensor:
        """Map `pixels` (images, 3, side, side) and `bias` (images, boxes, patches) to (images, boxes, width)."""
        x = self.patches(pixels).flatten(2).mT
        if self.class_token is not None:
            x = torch.cat([self.class_token.expand(len(x), 1, -1), x], 1)
        return self.pooling(self.encoder((x + self.positions).contiguous()), bias)


class SiglipPooling(nn.Module):
    """SigLIP's pooling head, in which a learned query attends to the patches."""

    def __init__(self, head: Checkpoint, config: TowerConfig) -> None:
        super().__init__()
        width = config.width
        weights = head.get_parameter("attention.in_proj_weight", 3 * width, width).chunk(3)
        biases = head.get_parameter("attention.in_proj_bias", 3 * width).chunk(3)
        query, key, value = map(FrozenLinear, weights, biases)
        output = head.build_linear("attention.out_proj", width, width)
        self.attention = Attention(query, key, value, output, config.head_count)
        self.probe = head.get_parameter("probe", 1, 1, width)
        self.norm = head.build_layer_norm("layernorm", width, config.epsilon)
        self.mlp = _build_mlp(head / "mlp", config)

    def forward(self, tokens: Tensor, bias: Tensor) -> Tensor:
        pooled = self.attention(self.probe.repeat(*bias.shape[:2], 1), tokens, tokens, attn_mask=bias[:, None])
        return pooled + self.mlp(self.norm(pooled))


class ClipPooling(nn.Module):
    """CLIP's last encoder layer and projection, computed only for the class token."""

    def __init__(self, layer: EncoderLayer, norm: nn.LayerNorm, projection: nn.Linear) -> None:
        super().__init__()
        self.layer, self.norm, self.projection = layer, norm, projection

    def forward(self, tokens: Tensor, bias: Tensor) -> Tensor:
        layer = self.layer
        normalized = layer.attention_norm(tokens)
        queries = normalized[:, :1].repeat(1, bias.shape[1], 1)
        mask = pad(bias, (1, 0))[:, None]  # no bias on the class token
        pooled = tokens[:, :1] + layer.attention(queries, normalized, normalized, attn_mask=mask)
        return self.projection(self.norm(pooled + layer.mlp(layer.mlp_norm(pooled))))

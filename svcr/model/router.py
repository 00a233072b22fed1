"""The anchors a_i: the detector's features, plus the experts' features under learned routing weights."""

import torch
from torch import Tensor, nn

from svcr.model.geometry import BOX_FEATURE_COUNT, compute_box_features
from svcr.model.layers import build_mlp, disable_autocast, standardize
from svcr.model.settings import ModelSettings
from svcr.model.tensors import Images, Widths

POSITION_HIDDEN_WIDTH = 128
POSITION_GAIN = 3  # at torch's initial scale, the features dominate the position code, and "left" is learned slowly


class Router(nn.Module):
    """Projects each frozen model's features to width d, and combines them."""

    def __init__(self, settings: ModelSettings, widths: Widths) -> None:
        super().__init__()
        detector_width, *expert_widths = widths.features
        self.max_experts = settings.routed_experts
        self.projections = nn.ModuleList(nn.Linear(width, settings.width) for width in widths.features)
        self.route = nn.Linear(detector_width, len(expert_widths)) if len(expert_widths) > 1 else None
        input_width = BOX_FEATURE_COUNT + widths.extras.get("depth", 0)
        self.position = (
            build_mlp(input_width, POSITION_HIDDEN_WIDTH, settings.width) if settings.position_code else None
        )
        if self.position is not None:
            for parameter in self.position[-1].parameters():
                parameter.data *= POSITION_GAIN

    def forward(self, images: Images) -> Tensor:
        """Return the anchors a_i as (B, K, d).

            a_i = Linear(detector_i) + sum_e w_e Linear_e(expert_ei) + MLP(box_i, depth_i)

        w_e is from `compute_routing_weights`, or 1 if there is only one expert. The MLP is the position code.
        """
        features = [standardize(source) for source in images.features]  # frozen models differ widely in scale
        anchors, *experts = (project(source) for project, source in zip(self.projections, features, strict=True))
        if self.route is not None:
            weights = self.compute_routing_weights(features[0], images.mask)
            experts = [expert * weights[:, index, None, None] for index, expert in enumerate(experts)]
        anchors = sum(experts, anchors)
        if self.position is not None:
            position_inputs = compute_box_features(images.boxes)
            if "depth" in images.extras:
                position_inputs = torch.cat([position_inputs, 2 * images.extras["depth"][..., None].float() - 1], -1)
            anchors = anchors + self.position(position_inputs)
        return anchors

    def compute_routing_weights(self, detector_features: Tensor, mask: Tensor) -> Tensor:
        """Return w = softmax(Linear(mean_i detector_i)) as (B, experts), with zeros outside the top `max_experts`."""
        assert self.route is not None
        with disable_autocast(mask):
            pooled = ((mask / mask.sum(1, keepdim=True).clamp(min=1))[:, None] @ detector_features)[:, 0]
        weights = self.route(pooled).softmax(-1)
        if self.max_experts is not None and self.max_experts < weights.shape[1]:
            # Not renormalized: a single expert's weight would then be 1, and `route` would get no gradient.
            top = weights.topk(self.max_experts)
            weights = torch.zeros_like(weights).scatter(1, top.indices, top.values)
        return weights

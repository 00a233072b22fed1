"""RefCLIP's YOLOv3, the detector that the published results use."""

from collections import OrderedDict

import torch
from torch import Tensor, nn
from torch.nn.functional import max_pool2d

from svcr.extract.detectors.family import DetectorSource
from svcr.extract.detectors.selection import AnchorRule, convert_to_corners
from svcr.extract.detectors.yolo import HeadOutput, Yolo, compute_cell_corners, reshape_by_cell
from svcr.extract.optimization import IMAGENET, fold_batch_norms
from svcr.extract.resize import Letterbox
from svcr.extract.state_dict import load_state_dict
from svcr.extract.weights import wrap_errors

COCO_CLASSES = (
    "person", "bicycle", "car", "motorcycle", "airplane", "bus", "train", "truck", "boat", "traffic light",
    "fire hydrant", "stop sign", "parking meter", "bench", "bird", "cat", "dog", "horse", "sheep", "cow",
    "elephant", "bear", "zebra", "giraffe", "backpack", "umbrella", "handbag", "tie", "suitcase", "frisbee",
    "skis", "snowboard", "sports ball", "kite", "baseball bat", "baseball glove", "skateboard", "surfboard",
    "tennis racket", "bottle", "wine glass", "cup", "fork", "knife", "spoon", "bowl", "banana", "apple",
    "sandwich", "orange", "broccoli", "carrot", "hot dog", "pizza", "donut", "cake", "chair", "couch",
    "potted plant", "bed", "dining table", "toilet", "tv", "laptop", "mouse", "remote", "keyboard",
    "cell phone", "microwave", "oven", "toaster", "sink", "refrigerator", "book", "clock", "vase",
    "scissors", "teddy bear", "hair drier", "toothbrush",
)  # fmt: skip

BOXES_PER_CELL = 4
HEAD_INDICES = (19, 28, 37)
BRANCH_SOURCES = {20: 17, 29: 26}  # layer index: the earlier layer whose output is its input
SKIP_SOURCES = {22: 8, 31: 6}  # layer index: the backbone layer whose output is concatenated to its input

RELEASED_NAME = "yolov3_coco"
PADDING_VALUE = 127
PRIOR_SIZES = {  # stride: each box's width and height in pixels
    8: ((10, 13), (16, 30), (33, 23), (32, 32)),
    16: ((30, 61), (62, 45), (42, 119), (64, 64)),
    32: ((116, 90), (156, 198), (121, 240), (128, 128)),
}


def build_conv_block(input_width: int, output_width: int, kernel_size: int, stride: int = 1) -> nn.Module:
    """Return a convolution with "same" padding, a BatchNorm and a LeakyReLU."""
    return nn.Sequential(
        OrderedDict(
            conv=nn.Conv2d(input_width, output_width, kernel_size, stride, padding=kernel_size // 2, bias=False),
            batch_norm=nn.BatchNorm2d(output_width),
            activation=nn.LeakyReLU(0.1, inplace=True),
        )
    )


class Bottlenecks(nn.Module):
    """`count` blocks, each a 1x1 convolution to half the width and a 3x3 convolution back to the full width."""

    def __init__(self, width: int, count: int = 1, residual: bool = False) -> None:
        super().__init__()
        self.residual = residual
        self.module_list = nn.ModuleList(
            nn.Sequential(build_conv_block(width, width // 2, 1), build_conv_block(width // 2, width, 3))
            for _ in range(count)
        )

    def forward(self, features: Tensor) -> Tensor:
        for block in self.module_list:
            features = block(features).add_(features) if self.residual else block(features)
        return features


class PyramidPooling(nn.Module):
    """Concatenates the input and its max pools of size 5, 9 and 13, computed as repeated pools of size 5."""

    def forward(self, features: Tensor) -> Tensor:
        pools = [features]
        for _ in range(3):
            pools.append(max_pool2d(pools[-1], 5, stride=1, padding=2))
        return torch.cat(pools, dim=1)


class GuidedHead(nn.Module):
    """Estimates each box's size, then applies a deformable convolution whose offsets depend on that size."""

    def __init__(self, width: int, class_count: int) -> None:
        from torchvision.ops import DeformConv2d  # slow to import, and needed only at load

        super().__init__()
        self.guide_wh = nn.Conv2d(width, 2 * BOXES_PER_CELL, 1)
        self.Feature_adaption = nn.ModuleDict(
            {
                "conv_offset": nn.Conv2d(2 * BOXES_PER_CELL, 2 * 9 * BOXES_PER_CELL, 1, groups=BOXES_PER_CELL),
                "dconv": DeformConv2d(width, width, 3, padding=1),
            }
        )
        self.conv: nn.Module = nn.Conv2d(width, BOXES_PER_CELL * (5 + class_count), 1)

    def fold_convolutions(self) -> None:
        """Merge the last two convolutions, which have no activation between them, into one with fewer outputs."""
        deformable = self.Feature_adaption["dconv"]
        first, last = deformable.state_dict(), self.conv.state_dict()
        projection = last["weight"].flatten(1)
        deformable.weight = nn.Parameter(torch.tensordot(projection, first["weight"], dims=1))
        deformable.bias = nn.Parameter(projection @ first["bias"] + last["bias"])
        self.conv = nn.Identity()

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Return the estimated log sizes, and each box's x, y, w, h, objectness and class logits."""
        guide = self.guide_wh(features)
        offsets = self.Feature_adaption["conv_offset"](guide)
        return guide, self.conv(self.Feature_adaption["dconv"](features, offsets))


class RefclipNetwork(nn.Module):
    """The network, with the layer order and attribute names of RefCLIP's checkpoints."""

    def __init__(self, class_count: int) -> None:
        super().__init__()
        block = build_conv_block
        layers = [block(3, 32, 3)]
        for width, count in ((64, 1), (128, 2), (256, 8), (512, 8), (1024, 4)):  # DarkNet-53
            layers += [block(width // 2, width, 3, stride=2), Bottlenecks(width, count, residual=True)]
        layers += [Bottlenecks(1024), block(1024, 512, 1), PyramidPooling(), block(2048, 512, 1), block(512, 1024, 3)]
        layers += [nn.Identity(), block(1024, 512, 1), block(512, 1024, 3), GuidedHead(1024, class_count)]
        for width in (512, 256):
            half = width // 2
            layers += [block(width, half, 1), nn.Upsample(scale_factor=2)]
            layers += [block(half + width, half, 1), block(half, width, 3), nn.Identity(), Bottlenecks(width)]
            layers += [block(width, half, 1), block(half, width, 3), GuidedHead(width, class_count)]
        self.module_list = nn.ModuleList(layers)

    def pop_heads(self) -> list[GuidedHead]:
        """Remove the heads, which `forward` doesn't run, and return them finest first."""
        heads = [layer for layer in reversed(self.module_list) if isinstance(layer, GuidedHead)]
        for index in HEAD_INDICES:
            self.module_list[index] = nn.Identity()
        return heads

    def forward(self, features: Tensor) -> list[Tensor]:
        """Return the heads' inputs, finest first."""
        head_inputs: list[Tensor] = []
        saved_outputs: dict[int, Tensor] = {}
        for index, layer in enumerate(self.module_list):
            if index in HEAD_INDICES:
                head_inputs.insert(0, features)
                continue
            if index in BRANCH_SOURCES:
                features = saved_outputs[BRANCH_SOURCES[index]]
            if index in SKIP_SOURCES:
                features = torch.cat([features, saved_outputs[SKIP_SOURCES[index]]], dim=1)
            features = layer(features)
            if index in (*BRANCH_SOURCES.values(), *SKIP_SOURCES.values()):
                saved_outputs[index] = features
        return head_inputs


class RefclipYolo(Yolo):
    """RefCLIP's YOLOv3, from a `.pth` state dict."""

    family = "refclip"
    source_description = f"the path of RefCLIP's {RELEASED_NAME}.pth"
    normalization = IMAGENET

    def __init__(self, source: DetectorSource, size: int | None, rule: AnchorRule) -> None:
        super().__init__(source, size, rule)
        # Its authors state that their file is leak-free. No checksum is known, so it is identified by name.
        self.leak_free = self.name == RELEASED_NAME
        self.letterbox = Letterbox(self.size, self.size, PADDING_VALUE)
        self.strides = list(PRIOR_SIZES)

    @classmethod
    def accepts_checkpoint(cls, source: DetectorSource) -> bool:
        return source.path.suffix == ".pth"  # a plain state dict, whose pickle names no model class

    def load(self, device: torch.device) -> None:
        advice = (
            f"A .pth file must be RefCLIP's {RELEASED_NAME}.pth or yolov3_vg.pth. Other YOLO checkpoints end in .pt."
        )
        with wrap_errors(f"Can't load {self.source}", advice):
            tensors = load_state_dict(self.get_checkpoint_path())
            head_bias = tensors.get(f"module_list.{HEAD_INDICES[0]}.conv.bias")
            class_count = len(COCO_CLASSES) if head_bias is None else len(head_bias) // BOXES_PER_CELL - 5
            with torch.device("meta"):  # skips random initialization, so no random weight can remain
                network = RefclipNetwork(class_count)
            network.load_state_dict(tensors, strict=True, assign=True)
        # The checkpoint stores no class names, and only COCO's are known.
        self.class_names = (
            list(COCO_CLASSES)
            if class_count == len(COCO_CLASSES)
            else [f"object {index}" for index in range(class_count)]
        )
        fold_batch_norms(network.float())
        # The heads stay in fp32: half precision would round their sampling offsets.
        self.heads = network.pop_heads()
        for head in self.heads:
            head.fold_convolutions()
            head.requires_grad_(False).to(device)
        self.network = self.prepare_for_inference(network, device)
        self.priors = torch.tensor(list(PRIOR_SIZES.values()), device=device)

    def compute_head_inputs(self, pixels: Tensor) -> list[Tensor]:
        return self.network(pixels)

    def run_head(self, level: int, features: Tensor) -> HeadOutput:
        guide, output = (reshape_by_cell(tensor, BOXES_PER_CELL) for tensor in self.heads[level](features.float()))
        centre = (output[..., :2].sigmoid() + compute_cell_corners(features)) * self.strides[level]
        size = (output[..., 2:4] + guide).exp() * self.priors[level]
        return HeadOutput(convert_to_corners(centre, size), output[..., 5:], output[..., 4].sigmoid())

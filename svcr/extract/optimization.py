"""Converting a network and its inputs to the fastest precision and memory layout for a device."""

from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_weights

from svcr.device import DTYPES, HAS_ONEDNN, Precision, choose_precision, is_native
from svcr.extract.frozen import Detector, FrozenModel
from svcr.extract.onednn import HAS_AVX512, pack_layers

# Without AVX-512, torch's default kernels are as fast as oneDNN's, and read the weights in place with no packing.
PACK_FOR_ONEDNN = HAS_ONEDNN and HAS_AVX512


class BuiltinNetwork(FrozenModel):
    """A built-in model, which runs in a selectable precision. User-defined models manage their precision themselves."""

    precision: Precision = "fp32"  # set before `load`
    fp32_only = False  # true if half precision would round its boxes

    def prepare_for_inference[Network: nn.Module](
        self, network: Network, device: torch.device, *fp32_modules: nn.Module
    ) -> Network:
        """Freeze `network`, cast it to `self.precision` and move it to `device`, all in place, and return it.

        `fp32_modules` stay in fp32. Pass those that output boxes and scores: bf16 would round a box by whole pixels.
        """
        network.eval().requires_grad_(False)
        fp32_layers = {layer for module in fp32_modules for layer in module.modules()}
        for layer in network.modules():
            dtype = torch.float32 if layer in fp32_layers else DTYPES[self.precision]
            for tensor in [*layer.parameters(recurse=False), *layer.buffers(recurse=False)]:
                tensor.data = tensor.data.to(dtype) if tensor.is_floating_point() else tensor.data
        for module in fp32_modules:
            module.register_forward_pre_hook(lambda _, inputs: inputs[0].float())
        network.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        if self.uses_onednn(device):
            pack_layers(network)
        return network

    def uses_onednn(self, device: torch.device) -> bool:
        """Return whether the network's layers are packed for oneDNN on `device`."""
        # Unlike torch's, oneDNN's rounding doesn't depend on the thread count, so `predict` gets the cached boxes.
        is_preferred = PACK_FOR_ONEDNN or (HAS_ONEDNN and isinstance(self, Detector))
        return device.type == "cpu" and is_preferred and is_native(self.precision, device)

    def normalize_pixels(self, inputs: Tensor, normalization: "Normalization") -> Tensor:
        """Map (images, height, width, 3) uint8 to normalized (images, 3, height, width) in `self.precision`."""
        return normalization(inputs).to(DTYPES[self.precision])


def load_model(model: FrozenModel, device: torch.device, precision: str, stored: Precision | None) -> Precision:
    """Load `model` on `device`, and return the precision that it runs in.

    Args:
        model: Only a `BuiltinNetwork` follows `precision`. Any other model is reported as fp32.
        device: The device to load it on.
        precision: "fp32", "bf16", "fp16" or "auto", which prefers `stored` and otherwise the fastest.
        stored: The precision of the model's cached results, which new results should match, or None.
    """
    if not isinstance(model, BuiltinNetwork) or model.fp32_only:
        model.load(device)
        return "fp32"
    model.precision = choose_precision(precision, device, stored or ("fp16" if device.type == "cuda" else "bf16"))
    model.load(device)
    return model.precision


def fold_batch_norms(network: nn.Module, norm_class: type[nn.Module] = nn.BatchNorm2d) -> None:
    """Merge each BatchNorm, which must have the default epsilon, into the convolution declared before it."""
    for parent in list(network.modules()):
        for (_, convolution), (name, norm) in pairwise(list(parent.named_children())):
            if isinstance(convolution, nn.Conv2d) and isinstance(norm, norm_class):
                state = norm.state_dict()
                convolution.weight, convolution.bias = fuse_conv_bn_weights(
                    convolution.weight,
                    convolution.bias,
                    bn_rm=state["running_mean"],
                    bn_rv=state["running_var"],
                    bn_eps=1e-5,
                    bn_w=state["weight"],
                    bn_b=state["bias"],
                )
                parent.set_submodule(name, nn.Identity())


@dataclass(frozen=True)
class Normalization:
    """The mean and standard deviation of red, green and blue, on a scale of 0 to 1."""

    mean: tuple[float, float, float]
    std: tuple[float, float, float]

    def __call__(self, inputs: Tensor) -> Tensor:
        """Map (images, height, width, 3) uint8 to (images, 3, height, width) fp32, channels last in memory."""
        mean, deviation = (255 * torch.tensor([self.mean, self.std])).to(inputs.device, non_blocking=True)
        return inputs.float().sub_(mean).div_(deviation).permute(0, 3, 1, 2)


UNIT_RANGE = Normalization((0, 0, 0), (1, 1, 1))
IMAGENET = Normalization((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))

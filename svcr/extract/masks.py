"""Converting boxes to masks with Segment Anything (Kirillov et al., ICCV 2023)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL.Image import Image, Resampling
from pycocotools import mask as coco_mask
from torch import Tensor
from torch.nn.functional import interpolate, pad

from svcr import defaults
from svcr.extract.optimization import IMAGENET, BuiltinNetwork
from svcr.extract.resize import fit_size
from svcr.extract.weights import Pretrained

Rle = dict[str, Any]  # COCO's: `size` as height and width, and compressed `counts`
BOX_BATCH_SIZE = 16


class Segmenter(BuiltinNetwork):
    """A SAM from the hub name or directory `source`, or the default one."""

    name = "sam"
    revision = 1  # increment it when a code change alters the masks

    def __init__(self, source: str | None = None) -> None:
        self.source = source or defaults.MASK_MODEL
        self.weights = Pretrained(self.source, "Give --mask-model a SAM's hub name or directory, or omit --masks.")
        self.weights.read_config("sam")

    def identity(self) -> dict[str, Any]:
        return {"family": self.name, "revision": self.revision, "weights": self.weights.compute_digest()}

    def load(self, device: torch.device) -> None:
        from transformers import SamModel

        self.network = self.weights.load_network(SamModel).eval()
        self.device = device
        self.input_side = self.network.config.vision_config.image_size
        # The prompt encoder and mask decoder are small, and stay in fp32, since bf16 would move a box by whole pixels.
        self.prepare_for_inference(self.network.vision_encoder, device)
        self.network.to(device)

    @torch.inference_mode()
    def encode_image(self, image: Image) -> Tensor:
        """Return the image's embedding. It takes nearly all the time, and all of the image's boxes share it."""
        width, height = fit_size(image.size, self.input_side)
        resized = torch.from_numpy(np.array(image.resize((width, height), Resampling.BILINEAR))).to(self.device)
        pixels = pad(
            self.normalize_pixels(resized[None], IMAGENET), (0, self.input_side - width, 0, self.input_side - height)
        )
        return self.network.get_image_embeddings(pixels).float()

    @torch.inference_mode()
    def predict_masks(
        self, embedding: Tensor, image_size: tuple[int, int], boxes: Sequence[Sequence[float]]
    ) -> list[Rle]:
        """Return a mask of the image's size for each box.

        Args:
            embedding: The result of `encode_image`.
            image_size: The image's (width, height).
            boxes: x1, y1, x2, y2 in the image's pixels.
        """
        width, height = fit_size(image_size, self.input_side)
        masks = []
        scaled_boxes = embedding.new_tensor(boxes) * embedding.new_tensor(
            [width / image_size[0], height / image_size[1]] * 2
        )
        for batch in scaled_boxes.split(BOX_BATCH_SIZE):
            output = self.network(image_embeddings=embedding, input_boxes=batch[None], multimask_output=False)
            for logits in output.pred_masks[0]:
                padded = interpolate(logits[None], (self.input_side, self.input_side), mode="bilinear")
                mask = interpolate(padded[..., :height, :width], image_size[::-1], mode="bilinear")[0, 0] > 0
                rle = coco_mask.encode(np.asfortranarray(mask.byte().cpu().numpy()))
                masks.append({"size": rle["size"], "counts": rle["counts"].decode()})
        return masks


def decode_mask(rle: Rle) -> np.ndarray:
    """Return a (height, width) array of 0 and 1."""
    return coco_mask.decode(rle)

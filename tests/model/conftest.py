import pytest
import torch

from svcr import Recipe
from svcr.model.svcr import SVCR
from svcr.model.tensors import Widths
from svcr.padding import PAD

IMAGE_COUNT, ANCHOR_COUNT, VOCABULARY_SIZE = 6, 7, 30
WIDTHS = Widths([12, 10, 9], {"depth": 1, "classes": 5, "colour": 48})
SMALL_SETTINGS = {"width": 16, "heads": 2, "bases": 5, "attention_layers": 2, "consistent_anchors": 3, "practice": 0}


@pytest.fixture
def batch():
    """A batch with ragged anchors and sentences, a duplicate sentence, and two sentences of one image."""
    torch.manual_seed(0)
    mask = torch.arange(ANCHOR_COUNT) < torch.tensor([7, 7, 5, 2, 6, 7])[:, None]
    corner = 60 * torch.rand(IMAGE_COUNT, ANCHOR_COUNT, 2)
    sentences = torch.randint(VOCABULARY_SIZE, (IMAGE_COUNT, 8))
    sentences[torch.arange(8) >= torch.tensor([8, 1, 3, 5, 2, 3])[:, None]] = PAD
    sentences[5] = sentences[2]
    columns = {
        f"features.{index}": torch.randn(IMAGE_COUNT, ANCHOR_COUNT, width)
        for index, width in enumerate(WIDTHS.features)
    }
    columns |= {
        "boxes": torch.cat([corner, corner + 5 + 35 * torch.rand_like(corner)], -1),
        "confidence": torch.rand(IMAGE_COUNT, ANCHOR_COUNT, 1).sort(1, descending=True).values,
        "depth": torch.rand(IMAGE_COUNT, ANCHOR_COUNT, 1),
        "classes": torch.rand(IMAGE_COUNT, ANCHOR_COUNT, 5),
        "colour": torch.rand(IMAGE_COUNT, ANCHOR_COUNT, 48),
    }
    return {name: (values * mask[..., None]).squeeze(-1) for name, values in columns.items()} | {
        "mask": mask,
        "size": torch.full((IMAGE_COUNT, 2), 100.0),
        "image": torch.tensor([0, 0, 1, 2, 3, 4]),
        "sentences": sentences,
        "subjects": sentences.where(torch.arange(8) < 2, PAD),
    }


@pytest.fixture
def build_model():
    """A factory of small seeded models in evaluation mode. A model's `settings` is its recipe."""

    def build_small_model(recipe="paper", **settings):
        torch.manual_seed(1)
        recipe = Recipe.load(recipe, SMALL_SETTINGS | settings)
        return SVCR(recipe, WIDTHS, torch.randn(VOCABULARY_SIZE, 11)).eval()

    return build_small_model

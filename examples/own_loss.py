"""A custom loss and module, ablated on generated discs: `python examples/own_loss.py DIRECTORY`.

This file is also a plugin for any cache: `svcr train --plugin examples/own_loss.py --set loss_spread=0.5`.
"""

import sys
from pathlib import Path

import torch
from torch.nn.functional import normalize

import svcr

STUDY = """
baseline = "both"
[set]
anchors = 4
width = 32
attention_layers = 0
batch_size = 16
learning_rate = 1e-3
epochs = 2
[variants]
both = {}
"no spread" = { loss_spread = 0 }
"no centring" = { centre = false }
"""


class MyRecipe(svcr.Recipe):
    """Each field is a setting, for --set, recipe files and studies."""

    loss_spread: float = 0.1
    centre: bool = True


class MeanCentring(torch.nn.Module):
    """Subtracts a running mean from sentence embeddings. Buffers are averaged, saved and resumed like weights."""

    def __init__(self, width):
        super().__init__()
        self.register_buffer("mean", torch.zeros(width))

    def forward(self, s):
        if self.training:
            self.mean.lerp_(s.detach().mean(0), 0.1)
        return s - self.mean


class MyModel(svcr.SVCR):
    """SVCR with centred sentence embeddings, and a loss that makes the objects of an image dissimilar."""

    cuda_graph = True  # valid because the shapes and Python control flow are the same at every step

    def __init__(self, settings, widths, word_vectors):
        super().__init__(settings, widths, word_vectors)
        self.centre = MeanCentring(settings.width) if settings.centre else torch.nn.Identity()

    def encode_text(self, sentences, subjects):
        s, s_c = super().encode_text(sentences, subjects)
        return self.centre(torch.cat([s, s_c])).chunk(2)

    def losses(self, batch, output):
        objects = normalize(output.embedding.objects, dim=-1) * batch["mask"][..., None]  # (B, K, d)
        similarity = (objects @ objects.mT).triu(1).float().square().mean()  # of pairs within an image
        weight = self.settings.loss_spread * self.progress  # a schedule: `progress` is a tensor from 0 to 1
        return super().losses(batch, output) | {"L_spread": weight * similarity}


if __name__ == "__main__":
    from own_models import extract_discs

    output_directory = Path(sys.argv[1])
    cache = extract_discs(output_directory)
    study_path = output_directory / "study.toml"
    study_path.write_text(STUDY)
    print(svcr.ablate(study_path, cache=cache, plugins=[MyModel, MyRecipe], out=output_directory / "study"))

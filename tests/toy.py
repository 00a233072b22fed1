"""Synthetic scenes of coloured squares, with a detector and an expert that need no weights.

They run through the real extraction code, and let tests of caches and training finish in seconds.
"""

import string
from contextlib import contextmanager, suppress
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch
from PIL import Image, ImageDraw
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import svcr

COLOURS = {
    "red": (230, 20, 20),
    "green": (20, 200, 20),
    "blue": (20, 20, 230),
    "yellow": (230, 230, 20),
    "purple": (150, 20, 230),
    "white": (250, 250, 250),
}
GRID_SIZE = 4  # cells on each side of an image
CELL_SIZE = 16  # pixels on each side of a cell


class SquareDetector(svcr.Detector):
    """Detects each square's exact box, with the square's colour as its class. `revision` scales the features."""

    def __init__(self, name="squares", revision=1):
        self.name, self.revision = name, revision

    def identity(self):
        return {"family": self.name, "revision": self.revision}

    def load(self, device):
        self.class_names = list(COLOURS)

    def prepare(self, image):
        return torch.from_numpy(np.array(image))

    def detect(self, inputs, sizes, count):
        return [self._detect_squares(pixels.cpu(), count) for pixels in inputs]

    def _detect_squares(self, pixels, count):
        centres = pixels[CELL_SIZE // 2 :: CELL_SIZE, CELL_SIZE // 2 :: CELL_SIZE].float()
        rows, columns = (centres.amax(-1) > 100).nonzero()[:count].T
        colours = centres[rows, columns]
        corners = torch.stack([columns, rows], -1) * CELL_SIZE
        classes = (torch.cdist(colours, torch.tensor(list(COLOURS.values())).float()) < 30).float()
        return svcr.Anchors(
            boxes=torch.cat([corners + 2, corners + CELL_SIZE - 2], -1).float(),
            confidence=torch.full((len(rows),), 0.9),
            classes=classes,
            features=torch.cat([classes, colours / 255], -1) * self.revision,
        )


class CentreColourExpert(svcr.Expert):
    """Describes each box by the colour at its centre. `revision` scales the features."""

    def __init__(self, name="ink", revision=1):
        self.name, self.revision = name, revision

    def identity(self):
        return {"family": self.name, "revision": self.revision}

    def load(self, device):
        pass

    def prepare(self, image):
        return torch.from_numpy(np.array(image))

    def describe(self, inputs, boxes):
        x, y = ((boxes[..., :2] + boxes[..., 2:]) / 2 * inputs.shape[1]).long().unbind(-1)
        colours = inputs[torch.arange(len(inputs))[:, None], y, x] / 255
        return {"features": torch.cat([colours, 1 - colours], -1) * self.revision}


def render_scene(squares, rng):
    """Render `squares`, which maps (column, row) to a colour name. Background noise makes each image unique."""
    image = Image.fromarray(rng.integers(0, 8, (GRID_SIZE * CELL_SIZE, GRID_SIZE * CELL_SIZE, 3), dtype=np.uint8))
    for cell, colour in squares.items():
        x1, y1, x2, y2 = get_cell_box(cell)
        ImageDraw.Draw(image).rectangle((x1, y1, x2 - 1, y2 - 1), COLOURS[colour])
    return image


def get_cell_box(cell):
    """Return x1, y1, x2, y2 in pixels of the square in a (column, row) cell."""
    x, y = cell[0] * CELL_SIZE, cell[1] * CELL_SIZE
    return x + 2, y + 2, x + CELL_SIZE - 2, y + CELL_SIZE - 2


def sample_cells(rng, count):
    """Return `count` distinct (column, row) cells."""
    return [divmod(int(cell), GRID_SIZE) for cell in rng.choice(GRID_SIZE * GRID_SIZE, count, replace=False)]


def sample_colour_scene(rng):
    """Return three squares of distinct colours, a sentence that names one colour, and the target cell."""
    cells = sample_cells(rng, 3)
    colours = rng.choice(list(COLOURS), 3, replace=False)
    return dict(zip(cells, colours, strict=True)), f"the {colours[0]} square", cells[0]


def write_split(data, name, count, seed=0, scene=sample_colour_scene):
    """Write `data`/`name`.csv and `count` images, and return the table's path.

    `scene` takes a NumPy generator, and returns the squares, a sentence and the target cell.
    """
    rng = np.random.default_rng(seed)
    table_path = data / f"{name}.csv"
    (table_path.parent / "images").mkdir(parents=True, exist_ok=True)
    rows = []
    for index in range(count):
        squares, text, target = scene(rng)
        image_path = f"images/{table_path.stem}-{seed}-{index}.png"
        render_scene(squares, rng).save(table_path.parent / image_path)
        rows.append((image_path, text, *get_cell_box(target)))
    pd.DataFrame(rows, columns=["image", "text", "x1", "y1", "x2", "y2"]).to_csv(table_path, index=False)
    return table_path


def extract_features(data, cache, splits=("toy/train", "toy/val"), **options):
    """Call `svcr.extract_features`, by default with the toy detector and expert."""
    options = {"detector": SquareDetector(), "experts": [CentreColourExpert()], "anchors": 8} | options
    return svcr.extract_features(splits, data=data, cache=cache, **options)


@contextmanager
def stop_at_first_checkpoint():
    """Interrupt training immediately after it writes its first checkpoint."""
    write_checkpoint = svcr.Run.write_checkpoint

    def write_and_interrupt(*arguments):
        write_checkpoint(*arguments)
        raise KeyboardInterrupt

    with patch.object(svcr.Run, "write_checkpoint", write_and_interrupt), suppress(KeyboardInterrupt):
        yield


# Overrides that make any recipe train in a second or two.
TINY_OVERRIDES = {
    "width": 32,
    "heads": 2,
    "bases": 8,
    "attention_layers": 1,
    "anchors": 6,
    "epochs": 6,
    "batch_size": 16,
    "learning_rate": 3e-3,
}


def sample_relation_scene(rng):
    """Return a scene with two squares of the subject's colour, of which only the target is next to the landmark."""

    def get_distance(first, second):
        return abs(first[0] - second[0]) + abs(first[1] - second[1])

    subject, landmark, *other_colours = rng.permutation(list(COLOURS))
    while True:
        target, distractor, neighbour, distractor_neighbour, *_ = cells = sample_cells(rng, 7)
        # The distractor has a neighbour too, and other colours repeat, so only the relation identifies the target.
        are_adjacent = get_distance(target, neighbour) == get_distance(distractor, distractor_neighbour) == 1
        if are_adjacent and min(get_distance(distractor, neighbour), get_distance(target, distractor_neighbour)) >= 3:
            colours = [subject, subject, landmark, *rng.choice(other_colours, 4)]
            return dict(zip(cells, colours, strict=True)), f"the {subject} square next to the {landmark} square", target


def compute_losses(model, batch):
    """Run a forward pass, and return the losses by name."""
    return model.losses(batch, model(batch))


def save_seeded_vlm(directory, architecture="SiglipModel", width=32):
    """Save a small SigLIP or CLIP with seeded weights, and a character-level tokenizer. Return `directory`."""
    import transformers

    tokens = [
        "<pad>",
        "<unk>",
        *string.printable.split()[0],
        *(f"##{letter}" for letter in string.ascii_lowercase),
        "</s>",
    ]
    tokenizer = Tokenizer(models.WordPiece({token: index for index, token in enumerate(tokens)}, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", len(tokens) - 1)])
    tower_config = {
        "hidden_size": width,
        "intermediate_size": 2 * width,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    text_config = {
        "vocab_size": len(tokens),
        "max_position_embeddings": 32,
        "bos_token_id": 0,
        "eos_token_id": len(tokens) - 1,
    }
    vision_config = {"patch_size": 8, "image_size": 32}
    model_class = getattr(transformers, architecture)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        config = model_class.config_class(
            text_config=tower_config | text_config, vision_config=tower_config | vision_config, projection_dim=24
        )
        model_class(config).save_pretrained(directory)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, pad_token="<pad>").save_pretrained(directory)
    return directory

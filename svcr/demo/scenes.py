"""Generated scenes of drawn objects, with one referring sentence per object, written as a CSV table and images."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from random import Random

import pandas as pd
from PIL import Image

from svcr.data.sentences import BOX_COLUMNS
from svcr.demo.sprites import OBJECT_CLASSES, ObjectClass, render_background, render_sprite
from svcr.files import open_atomic_writer, write_atomically

COLUMN_COUNT, ROW_COUNT = 3, 2
CELL_SIZE = 160  # in pixels
IMAGE_WIDTH, IMAGE_HEIGHT = COLUMN_COUNT * CELL_SIZE, ROW_COUNT * CELL_SIZE
LONG_SIDE_RANGE = (105, 145)  # of an object, in pixels
DUPLICATE_PROBABILITY = 0.7

COLUMN_WORDS, ROW_WORDS = ("left", "middle", "right"), ("top", "bottom")
TEMPLATES = {
    "left": ("left {}", "the {} on the left"),
    "middle": ("middle {}", "the {} in the middle"),
    "right": ("right {}", "the {} on the right"),
    "top": ("top {}", "the {} at the top"),
    "bottom": ("bottom {}", "the {} at the bottom"),
}


@dataclass(frozen=True)
class SceneObject:
    """An object in one cell of a scene's grid."""

    object_class: ObjectClass
    column: int
    row: int
    box: tuple[int, int, int, int]  # x1, y1, x2, y2 in pixels


def sample_scene(random: Random) -> list[SceneObject]:
    """Return three objects of different classes, and often a duplicate of one, so that a noun can be ambiguous."""
    object_classes = random.sample(OBJECT_CLASSES, 3)
    if random.random() < DUPLICATE_PROBABILITY:
        object_classes.append(object_classes[0])
    cells = random.sample(list(itertools.product(range(COLUMN_COUNT), range(ROW_COUNT))), len(object_classes))
    return [
        _sample_object(object_class, *cell, random) for object_class, cell in zip(object_classes, cells, strict=True)
    ]


def render_scene(scene: list[SceneObject], random: Random) -> Image.Image:
    """Draw the objects of `scene` on a random background."""
    image = render_background((IMAGE_WIDTH, IMAGE_HEIGHT), random)
    for scene_object in scene:
        x1, y1, x2, y2 = scene_object.box
        sprite = render_sprite(scene_object.object_class).resize((x2 - x1, y2 - y1))
        image.paste(sprite, (x1, y1), mask=sprite)
    return image


def _sample_object(object_class: ObjectClass, column: int, row: int, random: Random) -> SceneObject:
    size = render_sprite(object_class).size
    scale = random.uniform(*LONG_SIDE_RANGE) / max(size)
    width, height = (round(side * scale) for side in size)
    x = column * CELL_SIZE + random.randint(0, CELL_SIZE - width)
    y = row * CELL_SIZE + random.randint(0, CELL_SIZE - height)
    return SceneObject(object_class, column, row, (x, y, x + width, y + height))


def describe_object(target: SceneObject, scene: list[SceneObject], random: Random) -> str:
    """Return a random sentence that matches `target` and no other object of `scene`."""
    duplicates = [other for other in scene if other.object_class == target.object_class and other != target]
    ambiguous_words = {word for duplicate in duplicates for word in _get_position_words(duplicate)}
    unique_words = [word for word in _get_position_words(target) if word not in ambiguous_words]
    templates = [template for word in unique_words for template in TEMPLATES[word]]
    if not duplicates:
        templates += 2 * ["{}", "the {}"]
    return random.choice(templates).format(random.choice(target.object_class.nouns))


def _get_position_words(scene_object: SceneObject) -> tuple[str, str]:
    return COLUMN_WORDS[scene_object.column], ROW_WORDS[scene_object.row]


def write_split(table_path: Path, scene_count: int, *, with_boxes: bool) -> None:
    """Write a CSV table and its images. Existing files are kept, because the user may have edited them."""
    rows = []
    for index in range(scene_count):
        image = f"{table_path.stem}/{index:03d}.jpg"
        random = Random(image)  # the file name is the seed, so scenes are reproducible and differ between splits
        scene = sample_scene(random)
        rows += [(image, describe_object(scene_object, scene, random), *scene_object.box) for scene_object in scene]
        if not (table_path.parent / image).exists():
            with open_atomic_writer(table_path.parent / image) as temporary_path:
                render_scene(scene, random).save(temporary_path, "JPEG", quality=90)
    if not table_path.exists():
        sentences = pd.DataFrame(rows, columns=["image", "text", *BOX_COLUMNS])
        write_atomically(
            table_path, (sentences if with_boxes else sentences.drop(columns=BOX_COLUMNS)).to_csv(index=False)
        )

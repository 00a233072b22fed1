"""Build the layout protocol's cache: all of RefCOCO's sentences, with true objects as anchors and no pixels.

    python -m benchmarks.layout refcoco-layout layout      # writes layout/data and layout/cache
    python -m benchmarks.layout refcoco-layout noisy --noise 0.7 --false-anchors 5      # the noisy layout protocol

docs/results.md has the protocol, and the commands that train on it.
"""

import logging
from pathlib import Path

import click
import pandas as pd
import torch
from PIL import Image

import svcr
from svcr.data.sentences import BOX_COLUMNS

OBJECT_COUNT = 12
FEATURE_WIDTH = 64
FULL_CONFIDENCE_AREA = 0.05  # as a fraction of the image
FALSE_SIDE_RANGE = 0.3, 0.7  # as fractions of the object that contains the false anchor
FALSE_CONFIDENCE_RANGE = 0.05, 0.3
PLACEHOLDER_SIZE = 128  # in pixels. Scaling all of an image's boxes equally preserves their IoU


class LayoutDetector(svcr.Detector):
    """Returns an image's true objects. The first pixel of each placeholder image encodes the image's id.

    Args:
        objects: One row for each object, largest first within an image.
        noise: The standard deviation of normal noise on every anchor's features.
        false_anchor_count: The number of extra anchors for each image, each a part of one of its objects.
    """

    name = "layout"

    def __init__(self, objects: pd.DataFrame, noise: float = 0, false_anchor_count: int = 0) -> None:
        self.objects, self.noise, self.false_anchor_count = objects, noise, false_anchor_count

    def identity(self) -> dict[str, object]:
        identity = {"family": self.name, "objects": str(pd.util.hash_pandas_object(self.objects).sum())}
        return identity | {"noise": self.noise, "false_anchors": self.false_anchor_count}

    def load(self, device: torch.device) -> None:
        class_indices, names = pd.factorize(self.objects["name"], sort=True)
        self.class_names = names.tolist()
        self.class_indices = torch.tensor(class_indices)
        self.class_vectors = torch.randn(len(names), FEATURE_WIDTH, generator=torch.Generator().manual_seed(0))
        self.boxes = torch.tensor(scale_boxes_to_placeholder(self.objects)[BOX_COLUMNS].to_numpy("float32"))
        area = (self.boxes[:, 2:] - self.boxes[:, :2]).prod(-1) / PLACEHOLDER_SIZE**2
        self.confidence = (area / FULL_CONFIDENCE_AREA).clamp(max=1).sqrt()
        self.rows_by_image = self.objects.groupby("image").indices

    def prepare(self, image: Image.Image) -> torch.Tensor:
        return torch.tensor(int.from_bytes(image.crop((0, 0, 1, 1)).tobytes()))

    def detect(self, inputs: torch.Tensor, sizes: object, count: int) -> list[svcr.Anchors]:
        return [self._build_anchors(image_id) for image_id in inputs.tolist()]

    def _build_anchors(self, image_id: int) -> svcr.Anchors:
        generator, false_count = torch.Generator().manual_seed(image_id), self.false_anchor_count
        rows = torch.from_numpy(self.rows_by_image[image_id][:OBJECT_COUNT])
        parent_rows = rows[torch.randint(len(rows), (false_count,), generator=generator)]
        parent_corners, parent_ends = self.boxes[parent_rows].split(2, -1)
        parent_sizes = parent_ends - parent_corners
        sizes = parent_sizes * torch.empty(false_count, 2).uniform_(*FALSE_SIDE_RANGE, generator=generator)
        corners = parent_corners + (parent_sizes - sizes) * torch.rand(false_count, 2, generator=generator)
        false_confidence = torch.empty(false_count).uniform_(*FALSE_CONFIDENCE_RANGE, generator=generator)

        boxes = torch.cat([self.boxes[rows], torch.cat([corners, corners + sizes], -1)])
        confidence, order = torch.cat([self.confidence[rows], false_confidence]).sort(descending=True, stable=True)
        class_indices = self.class_indices[torch.cat([rows, parent_rows])[order]]
        noise = self.noise * torch.randn(len(order), FEATURE_WIDTH, generator=generator)
        return svcr.Anchors(
            boxes=boxes[order],
            confidence=confidence,
            classes=torch.eye(len(self.class_vectors))[class_indices],
            features=self.class_vectors[class_indices] + noise,
        )


def scale_boxes_to_placeholder(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` with its boxes converted from the original images' pixels to the placeholders'."""
    image_sizes = table[["width", "height", "width", "height"]].to_numpy()
    return table.assign(**(table[BOX_COLUMNS] * PLACEHOLDER_SIZE / image_sizes).clip(0, PLACEHOLDER_SIZE))


def write_dataset(source: Path, objects: pd.DataFrame, dataset_directory: Path) -> None:
    """Write a placeholder for each image in `objects`, and the train and val tables from `source`."""
    (dataset_directory / "images").mkdir(parents=True, exist_ok=True)
    sizes = objects.groupby("image")[["width", "height"]].first()
    for image_id in sizes.index:
        placeholder = Image.new("RGB", (PLACEHOLDER_SIZE, PLACEHOLDER_SIZE))
        placeholder.putpixel((0, 0), tuple(image_id.to_bytes(3)))
        placeholder.save(dataset_directory / "images" / f"{image_id}.png")
    train, val = (pd.read_parquet(source / f"{split}.parquet") for split in ("train", "val"))
    val = scale_boxes_to_placeholder(val.join(sizes, on="image")).drop(columns=sizes.columns)
    for split, table in {"train": train, "val": val}.items():
        table.assign(image=table["image"].map("images/{}.png".format)).to_parquet(
            dataset_directory / f"{split}.parquet"
        )


def write_subset(dataset_directory: Path, image_count: int) -> str:
    """Write the sentences of `image_count` training images as a split, and return its name. Subsets are nested."""
    table = pd.read_parquet(dataset_directory / "train.parquet")
    images = table["image"].drop_duplicates().sample(frac=1, random_state=0)[:image_count]
    table = table[table["image"].isin(images)]
    subset_directory = dataset_directory.with_name(f"layout-{image_count}")
    subset_directory.mkdir(exist_ok=True)
    table.assign(image=f"../{dataset_directory.name}/" + table["image"]).to_parquet(subset_directory / "train.parquet")
    return f"{subset_directory.name}/train"


@click.command()
@click.argument("source", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.argument("out", type=click.Path(file_okay=False, path_type=Path))
@click.option("--noise", type=click.FloatRange(0), default=0.0, help="The standard deviation of feature noise.")
@click.option("--false-anchors", type=click.IntRange(0), default=0, help="Parts of objects to add to each image.")
@click.option(
    "--subset", "subsets", type=click.IntRange(2), multiple=True, metavar="N", help="Add layout-N/train, of N images."
)
def main(source: Path, out: Path, noise: float, false_anchors: int, subsets: tuple[int, ...]) -> None:
    """Extract SOURCE, the refcoco-layout directory, into OUT/cache as layout/train and layout/val."""
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    objects = pd.read_parquet(source / "objects.parquet")
    write_dataset(source, objects, out / "data" / "layout")
    svcr.extract_features(
        ["layout/train", "layout/val", *(write_subset(out / "data" / "layout", count) for count in subsets)],
        data=out / "data",
        cache=out / "cache",
        detector=LayoutDetector(objects, noise, false_anchors),
        experts=[],
        anchors=OBJECT_COUNT + false_anchors,
    )


if __name__ == "__main__":
    main()

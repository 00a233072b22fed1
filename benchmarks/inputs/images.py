"""JPEG files of COCO's sizes, as a split that can be extracted."""

from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image

from benchmarks.context import BenchmarkContext
from svcr.extract.detectors.ultralytics_yolos import import_ultralytics

SPLIT = "photographs/val"
IMAGE_SIZES = (640, 480), (640, 427), (480, 640), (640, 480), (500, 375), (427, 640)


def load_sample_photographs() -> list[Image.Image]:
    """Return the two photographs in the ultralytics package."""
    import_ultralytics()
    from ultralytics.utils import ASSETS

    return [Image.open(path).convert("RGB") for path in sorted(ASSETS.glob("*.jpg"))]


def list_real_photographs(context: BenchmarkContext) -> list[Path]:
    """Return the JPEG files that `--data` provides, if any."""
    directory = context.find_data_path("refcoco-mini/images") or context.find_data_path("images")
    return sorted(directory.rglob("*.jpg")) if directory else []


def describe_image_source(context: BenchmarkContext) -> str:
    """Return a description of the images in `ensure_image_directory`, for a section's notes."""
    return "real photographs" if list_real_photographs(context) else "crops of two photographs"


def ensure_image_directory(context: BenchmarkContext, image_count: int) -> Path:
    """Return a data directory with `SPLIT`. It has the real photographs if there are any, or crops of the samples."""
    real_paths = list_real_photographs(context)

    def write_images(data_directory: Path) -> None:
        table_path = data_directory / f"{SPLIT}.csv"
        samples = load_sample_photographs()
        rng = np.random.default_rng(0)
        table_path.parent.mkdir()
        names = [f"{index:06d}.jpg" for index in range(image_count)]
        for index, name in enumerate(names):
            image_path = table_path.parent / name
            if real_paths:  # trailing bytes give each copy of a photograph a different digest
                image_path.write_bytes(real_paths[index % len(real_paths)].read_bytes() + index.to_bytes(4))
            else:
                sample = samples[index % len(samples)]
                crop_box = (rng.uniform(0, 0.2, 4) + np.array([0, 0, 0.8, 0.8])) * np.tile(sample.size, 2)
                sample.resize(IMAGE_SIZES[index % len(IMAGE_SIZES)], box=tuple(crop_box)).save(image_path, quality=90)
        pd.DataFrame({"image": names, "text": "the thing"}).to_csv(table_path, index=False)

    return context.ensure_input_directory(f"{image_count}-{'real' if real_paths else 'cropped'}-images", write_images)

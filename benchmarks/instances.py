"""Precision and recall of `svcr label --all`, against a table of all objects: image, name, x1, y1, x2, y2.

    python -m benchmarks.instances LABELS.jsonl OBJECTS.csv

Each phrase must be an object's name. Objects that cover at most 0.4% of their image are ignored, as are the labels
that match them, and unmatched labels of that size.
"""

import sys
from pathlib import Path

import pandas as pd

from svcr.boxes import compute_area
from svcr.data.images import open_image
from svcr.data.sentences import BOX_COLUMNS
from svcr.display import format_table
from svcr.evaluation.grec import match_boxes

MIN_AREA_FRACTION = 0.004


def count_matches(labels: pd.DataFrame, objects: pd.DataFrame, min_area: float) -> tuple[int, int, int]:
    """Return the numbers of true positives, false positives and objects, for one image and name."""
    predicted_boxes, true_boxes = labels[BOX_COLUMNS].to_numpy(float), objects[BOX_COLUMNS].to_numpy(float)
    matches = dict(match_boxes(predicted_boxes, true_boxes))
    is_counted = compute_area(true_boxes) > min_area
    true_positives = is_counted[list(matches.values())].sum()
    false_positives = sum(
        index not in matches and compute_area(box) > min_area for index, box in enumerate(predicted_boxes)
    )
    return int(true_positives), int(false_positives), int(is_counted.sum())


def main(labels_path: str, objects_path: str) -> None:
    labels = pd.read_json(labels_path, lines=True)
    objects = pd.read_csv(objects_path)
    rows = []
    for image, image_objects in objects.groupby("image"):
        width, height = open_image(Path(objects_path).parent / image).size
        image_labels = labels[labels["image"].map(lambda path: Path(path).name) == Path(image).name]
        for name in objects["name"].unique():
            class_labels = image_labels[image_labels["text"] == name]
            class_objects = image_objects[image_objects["name"] == name]
            rows.append((name, *count_matches(class_labels, class_objects, MIN_AREA_FRACTION * width * height)))
    table = pd.DataFrame(rows, columns=["name", "correct", "incorrect", "objects"]).groupby("name").sum()
    table.loc["all"] = table.sum()
    label_counts = table["correct"] + table["incorrect"]
    table["precision"] = 100 * table["correct"] / label_counts
    table["recall"] = 100 * table["correct"] / table["objects"]
    table["F1"] = 200 * table["correct"] / (label_counts + table["objects"])
    print(format_table(table.reset_index().to_dict("records")))


if __name__ == "__main__":
    main(*sys.argv[1:])

"""Defaults that the command line shows. This module imports nothing, so that `--help` starts quickly."""

DATA_DIRECTORY = "data"
CACHE_DIRECTORY = "svcr-cache"
RUNS_DIRECTORY = "runs"
STUDIES_DIRECTORY = "studies"
STORED_ANCHOR_COUNT = 32  # for each image
CROP_COUNT = 10  # anchors of each image that the vlm embeds from a crop
ZERO_SHOT = "zero-shot"  # accepted wherever a run's directory is
MIN_PRESENT = 0.5  # an object with a lower presence score is reported as absent
LABEL_CACHE_DIRECTORY = "svcr-label-cache"
MASK_MODEL = "facebook/sam-vit-base"
YOLO_LABELS_FILE_NAME = "labels.jsonl"  # the file in a YOLO data set that `svcr report` reads

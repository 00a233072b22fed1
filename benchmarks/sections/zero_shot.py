"""`zero-shot` and masks with pretrained models that are already loaded: the time per image, phrase and mask."""

from functools import partial
from statistics import mean, median

import pandas as pd

import svcr
from benchmarks.context import BenchmarkContext, SectionResult
from benchmarks.inputs.images import describe_image_source, ensure_image_directory
from benchmarks.timing import measure_seconds
from svcr.data.images import open_image
from svcr.extract.masks import Segmenter
from svcr.extract.optimization import load_model

NOUNS = "otter", "teapot", "barrel", "penguin", "lorry", "ladder", "lamp", "drum"
PHRASE_TEMPLATES = {  # by the number of parts that the text tower embeds
    "one part": "the {} on the left",
    "two parts": "old {} with red stripes",
    "three parts": "green {} next to a large wet {}",
}


def run_section(context: BenchmarkContext) -> SectionResult:
    paths = sorted(ensure_image_directory(context, context.select_size(quick=2, cpu=8, gpu=64)).rglob("*.jpg"))
    predictor = svcr.Predictor("zero-shot", device=str(context.device))
    image = predictor.embed(paths[0])
    time_call = partial(measure_seconds, device=context.device)
    timings = {
        "an image": median(time_call(partial(predictor.embed, path)) for path in paths),
        "an image, among several": time_call(lambda: list(predictor.embed_each(paths))) / len(paths),
    }
    for case, template in PHRASE_TEMPLATES.items():
        phrases = [template.format(noun, noun) for noun in NOUNS]
        timings[f"a new phrase of {case}"] = median(time_call(partial(image.find, phrase)) for phrase in phrases)
    timings["a phrase that was asked before"] = median(time_call(partial(image.find, phrase)) for phrase in phrases)

    if table_path := context.find_data_path("refcoco-mini/absent/val.csv"):
        real_phrases = pd.read_csv(table_path)["text"].drop_duplicates()[:100]
        timings["a new phrase of RefCOCO+, on average"] = mean(
            time_call(partial(image.find, phrase)) for phrase in real_phrases
        )
    if weights_path := context.find_data_path("weights/yolov5n.pt"):
        yolo_predictor = svcr.Predictor("zero-shot", detector=weights_path, device=str(context.device))
        timings["an image, with YOLOv5n"] = median(time_call(partial(yolo_predictor.embed, path)) for path in paths)

    thorough_predictor = svcr.Predictor("zero-shot", thorough=True, device=str(context.device))
    thorough_seconds = time_call(lambda: list(thorough_predictor.embed_each(paths)))
    timings["an image for --all, among several"] = thorough_seconds / len(paths)
    segmenter = Segmenter()
    first_image = open_image(paths[0])
    load_model(segmenter, context.device, "auto", None)
    encoded = segmenter.encode_image(first_image)
    timings["an image for masks"] = time_call(partial(segmenter.encode_image, first_image))
    timings["a mask"] = (
        time_call(partial(segmenter.predict_masks, encoded, first_image.size, [(9, 9, 200, 200)] * 4)) / 4
    )
    note = f"On {len(paths)} {describe_image_source(context)}."
    return SectionResult([{"case": case, "ms": 1e3 * seconds} for case, seconds in timings.items()], [note])

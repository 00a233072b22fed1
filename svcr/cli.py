"""The command line: parse, call the library, print. The library is imported only when a command runs."""

import dataclasses
import gc
import json
import logging
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

import svcr
from svcr import defaults
from svcr.errors import SvcrError, format_list
from svcr.files import CorruptFileError
from svcr.process import tune_process

log = logging.getLogger("svcr")
PATH_TYPE = click.Path(path_type=Path)
Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]


class CommandGroup(click.Group):
    """A command group that reports user errors and I/O errors as a message, without a traceback."""

    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except CorruptFileError as error:
            raise click.ClickException(
                f"{error} In a cache, `svcr cache verify` lists all corrupt files and `svcr extract` repairs them. "
                "In a run, copy the file again."
            ) from None
        except SvcrError as error:
            raise click.ClickException(str(error)) from None
        except BrokenPipeError:
            raise
        except OSError as error:
            raise click.ClickException(
                f"{error}. Completed work is kept. Fix this error and run the command again."
            ) from None

    def list_commands(self, context: click.Context) -> list[str]:
        """List the commands in definition order. click's default is alphabetical."""
        return list(self.commands)


def _format_examples(*lines: str) -> str:
    """Format command lines as a help epilog. The leading backspace character stops click from rewrapping them."""
    return "\b\nExamples:\n" + "\n".join(f"  {line}" for line in lines)


def _parse_overrides(context: click.Context, parameter: click.Parameter, assignments: Sequence[str]) -> dict[str, Any]:
    if not assignments or context.resilient_parsing:  # shell completion must not import the library
        return {}
    from svcr.runs.recipe import parse_overrides

    return parse_overrides(assignments)


def _resolve_run(run: Path | None) -> Path:
    """Return `run`, or the latest run's directory if it is None."""
    from svcr.runs.run import find_latest_run

    if run is None:
        run = find_latest_run()
        log.info("Using the latest run, %s", run)
    return run


def _build_split_option(help: str, required: bool = False) -> Decorator:
    return click.option("--split", "splits", multiple=True, required=required, metavar="DATASET/SPLIT", help=help)


def _combine_options(*options: Decorator) -> Decorator:
    """Return one decorator that adds `options` to a command, in this order."""

    def add_options(command: Callable[..., Any]) -> Callable[..., Any]:
        for option in reversed(options):
            command = option(command)
        return command

    return add_options


data_option = click.option(
    "--data", type=PATH_TYPE, default=defaults.DATA_DIRECTORY, help="The directory of annotations and images."
)
cache_option = click.option(
    "--cache", type=PATH_TYPE, default=defaults.CACHE_DIRECTORY, help="The feature cache's directory."
)
run_cache_option = click.option(
    "--cache", type=PATH_TYPE, help="The feature cache's directory.  [default: the run's cache]"
)
device_option = click.option("--device", default="auto", help="auto, cpu, cuda or cuda:N.")
precision_option = click.option(
    "--precision",
    type=click.Choice(["auto", "fp32", "bf16", "fp16"], case_sensitive=False),
    default="auto",
    help="The floating-point format of matrix products.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print only JSON.")
set_option = click.option(
    "--set",
    "overrides",
    multiple=True,
    metavar="KEY=VALUE",
    callback=_parse_overrides,
    help="Override a recipe setting.",
)
plugin_option = click.option(
    "--plugin",
    "plugins",
    type=PATH_TYPE,
    multiple=True,
    metavar="FILE.py",
    help="A file that defines a model, recipe, detectors or experts.",
)
workers_option = click.option("--workers", type=int, help="The number of Dask workers to start, one for each GPU.")
scheduler_option = click.option("--scheduler", metavar="ADDRESS", help="The scheduler of an existing Dask cluster.")
skip_phrases_option = click.option("--skip-bad-phrases", is_flag=True, help="Skip and count unreadable phrases.")
skip_images_option = click.option(
    "--skip-bad-images", is_flag=True, help="Skip and count the sentences of missing or unreadable images."
)
all_instances_options = _combine_options(
    click.option("--all", is_flag=True, help="Return every object that matches a phrase, not only the best."),
    click.option(
        "--exclusive/--no-exclusive", default=True, help="With --all and the guide, give a box only to its best noun."
    ),
)
mask_options = _combine_options(
    click.option("--masks", is_flag=True, help="Also compute a segmentation mask for each box."),
    click.option(
        "--mask-model",
        metavar="MODEL",
        help=f"The SAM model for masks. Implies --masks.  [default: {defaults.MASK_MODEL}]",
    ),
)
zero_shot_options = _combine_options(
    click.option(
        "--detector", metavar="NAME|PATH", help="The detector for zero-shot.  [default: facebook/detr-resnet-50]"
    ),
    click.option(
        "--vlm", metavar="MODEL", help="The SigLIP or CLIP for zero-shot.  [default: google/siglip-base-patch16-224]"
    ),
    click.option(
        "--crops",
        type=click.IntRange(0),
        help=f"Anchors that zero-shot embeds from a crop.  [default: {defaults.CROP_COUNT}; with --all, 20]",
    ),
    click.option(
        "--views",
        type=click.IntRange(1, 4),
        help="Views of each image for zero-shot's detector.  [default: 2 for DETR; with --all, 4]",
    ),
)


@click.group(
    cls=CommandGroup,
    context_settings={"help_option_names": ["-h", "--help"], "show_default": True, "max_content_width": 110},
    epilog=_format_examples(
        "svcr demo",
        "svcr extract --split refcoco/train --split refcoco/val && svcr train && svcr eval",
        'eval "$(_SVCR_COMPLETE=bash_source svcr)"    # completion; also zsh_source, fish_source',
    ),
)
@click.version_option(svcr.__version__, message="svcr %(version)s")
def main() -> None:
    """Learn to find "the left zebra" from images and phrases, with no boxes."""
    tune_process()
    log.handlers, log.propagate = [logging.StreamHandler()], False
    log.setLevel(logging.INFO)


@main.command(epilog=_format_examples("svcr demo", "svcr demo --out /tmp/demo"))
@click.option("--out", type=PATH_TYPE, default="svcr-demo", help="The output directory.")
@device_option
@precision_option
def demo(**options: Any) -> None:
    """Extract, train, evaluate and report on generated scenes."""
    click.echo(svcr.run_demo(**options))


@main.command(epilog=_format_examples("svcr download refcoco", "svcr download refcocog --split val"))
@click.argument("dataset")
@data_option
@click.option("--split", "splits", multiple=True, help="Download only this split's images.")
@click.option("--mirror", metavar="URL", help="The base URL of DATASET.zip.")
@click.option("--image-mirror", metavar="URL", help="The base URL of the images.")
@click.option("--workers", type=click.IntRange(1, 128), default=16, help="The number of parallel connections.")
def download(**options: Any) -> None:
    """Download refcoco, refcoco+ or refcocog, and their images."""
    click.echo(svcr.download_dataset(**options))


@main.command(
    epilog=_format_examples(
        "svcr extract --split refcoco/train --split refcoco/val",
        "svcr extract --split mine/train --detector facebook/detr-resnet-50 --expert dinov2=facebook/dinov2-small",
    )
)
@_build_split_option("A split to extract, such as refcoco/val or refcocog:google/val.", required=True)
@data_option
@cache_option
@click.option(
    "--detector",
    metavar="NAME|PATH",
    help="A YOLO or a transformers detector.  [default: yolov3u; with vlm, DETR]",
)
@click.option(
    "--expert",
    "experts",
    multiple=True,
    metavar="NAME[=MODEL]",
    help="dinov2, depth, clip, siglip, vlm or none.  [default: dinov2 and depth]",
)
@click.option("--anchors", type=int, help=f"Anchors stored for each image.  [default: {defaults.STORED_ANCHOR_COUNT}]")
@click.option("--anchor-rule", type=click.Choice(["nms", "grid"]), help="How anchors are selected.  [default: nms]")
@click.option(
    "--size",
    type=click.IntRange(32, 4096),
    help="The long side of the detector's input, in pixels.  [default: 416, or the model's size]",
)
@click.option(
    "--views",
    type=click.IntRange(1, 4),
    help="Views of each image for the detector. More views find more unusual objects.  [default: 1; 2 for vlm's DETR]",
)
@click.option(
    "--crops", type=click.IntRange(0), help=f"Anchors that vlm embeds from a crop.  [default: {defaults.CROP_COUNT}]"
)
@click.option(
    "--expert-size",
    type=click.IntRange(14, 4096),
    help="The long side of the experts' input, in pixels.  [default: each model's size]",
)
@click.option(
    "--box-format",
    type=click.Choice(["xyxy", "xywh", "cxcywh"]),
    help="The format of the tables' boxes, if it is ambiguous.",
)
@click.option(
    "--box-unit",
    type=click.Choice(["pixel", "fraction", "percent", "thousandth"]),
    help="The unit of the tables' boxes, if it is ambiguous.",
)
@skip_images_option
@plugin_option
@device_option
@precision_option
@click.option("--batch-size", type=click.IntRange(1), help="Images in each batch.  [default: 64 on a GPU, else 1]")
@workers_option
@scheduler_option
def extract(experts: tuple[str, ...], **options: Any) -> None:
    """Run the frozen models and cache their features.

    Without --detector, a cache that already has models is extended with the same models.
    """
    click.echo(svcr.extract_features(experts=experts or None, **options))


@main.command(
    epilog=_format_examples("svcr train", "svcr train --recipe plus --set epochs=3 --seed 1 --out runs/quick")
)
@_build_split_option("A split to train on.  [default: the cache's train splits]")
@cache_option
@click.option(
    "--recipe", metavar="NAME|FILE.toml", help="paper, guided, plus, small, refclip, dvin or a file.  [default: paper]"
)
@set_option
@click.option("--seed", default=0, help="The random seed.")
@click.option("--out", type=PATH_TYPE, help="The run's directory.  [default: a new one in runs/]")
@click.option("--val", multiple=True, metavar="DATASET/SPLIT", help="Show this split's accuracy after each epoch.")
@click.option("--keep-best", is_flag=True, help="Save the epoch with the best --val accuracy instead of the last.")
@click.option("--use-boxes", is_flag=True, help="Also train on the ground-truth boxes of rows that have one.")
@click.option("--from", "from_run", type=PATH_TYPE, metavar="RUN", help="Start from this run's weights and recipe.")
@click.option("--tensorboard", is_flag=True, help="Also write the metrics to RUN/tensorboard.")
@skip_phrases_option
@plugin_option
@device_option
@precision_option
def train(**options: Any) -> None:
    """Train on cached features. The same command resumes an interrupted run."""
    from svcr.runs.run import record_latest_run

    run = svcr.train_model(**options)
    record_latest_run(run.folder)
    click.echo(f"Saved {run.folder}")


@main.command(
    "eval", epilog=_format_examples("svcr eval", "svcr eval runs/001-paper --split refcoco/val --set lambda=0.3")
)
@click.argument("run", type=PATH_TYPE, required=False)
@_build_split_option("A split to evaluate.  [default: all non-training splits]")
@run_cache_option
@set_option
@click.option("--out", type=PATH_TYPE, help="The directory for metrics and predictions.  [default: RUN/eval]")
@json_option
@skip_phrases_option
@plugin_option
@device_option
@precision_option
def evaluate(run: Path | None, as_json: bool, **options: Any) -> None:
    """Evaluate a run, by default the latest."""
    from svcr.evaluation.result import format_evaluations

    results = svcr.evaluate(_resolve_run(run), **options)
    if as_json:
        click.echo(json.dumps([result.summary() for result in results], indent=2))
    else:
        click.echo(format_evaluations(results))


@main.command(epilog=_format_examples("svcr ablate components", "svcr ablate my-grid.toml --seeds 5 --workers 4"))
@click.argument("study", metavar="STUDY|FILE.toml")
@_build_split_option("A split to train on (train...) or to evaluate (any other).  [default: all in the cache]")
@cache_option
@click.option("--recipe", metavar="NAME|FILE.toml", help="The base recipe of the variants.  [default: the study's]")
@set_option
@click.option("--seeds", type=click.IntRange(1), default=3, help="The number of runs of each variant.")
@click.option("--out", type=PATH_TYPE, help="The study's directory.  [default: studies/STUDY]")
@skip_phrases_option
@plugin_option
@device_option
@precision_option
@workers_option
@scheduler_option
def ablate(**options: Any) -> None:
    """Run an ablation study on one cache.

    The built-in studies are components, losses, experts, bases, anchors, fusion, baselines, plus and guided.
    """
    result = svcr.ablate(**options)
    click.echo(result)
    if result.failures:
        raise click.ClickException(
            f"These runs failed. Run the command again to retry them:\n{format_list(result.failures)}"
        )


@main.command(
    epilog=_format_examples(
        'svcr predict zero-shot photo.jpg "the penguin on the left" --draw boxes.png',
        'svcr predict runs/001-guided a.jpg b.jpg "zebra" "foal" --all --masks --draw drawings',
    )
)
@click.argument("run", type=PATH_TYPE)
@click.argument("arguments", metavar="IMAGE... TEXT...", nargs=-1, required=True)
@all_instances_options
@mask_options
@click.option(
    "--draw",
    type=PATH_TYPE,
    metavar="OUT.png",
    help="Save the image with its answers drawn. For several images, a directory.",
)
@click.option("--alternatives", type=click.IntRange(0), default=2, help="The number of next-best boxes to show.")
@json_option
@zero_shot_options
@plugin_option
@device_option
@precision_option
def predict(
    run: Path,
    arguments: Sequence[str],
    all: bool,
    exclusive: bool,
    draw: Path | None,
    alternatives: int,
    as_json: bool,
    **options: Any,
) -> None:
    """Find phrases in images. RUN is a run's directory, or zero-shot, which needs no training."""
    from svcr.inference.drawing import resolve_drawing_paths
    from svcr.inference.predictor import Predictor
    from svcr.progress import track_progress

    gc.freeze()  # otherwise the interpreter's exit spends half a second traversing the imported modules
    image_paths, texts = _split_images_and_texts(run, arguments)
    drawing_paths = resolve_drawing_paths([Path(path) for path in image_paths], draw)
    images = Predictor(run, thorough=all, **options).embed_each(image_paths)
    if as_json or not sys.stdout.isatty():  # on a terminal, the printed answers show the progress
        images = track_progress(images, "Predicting", len(image_paths), "image")

    json_rows = []
    for image_path, image, drawing_path in zip(image_paths, images, drawing_paths, strict=True):
        answers_by_text = image.find_each(texts, all=all, alternatives=alternatives, exclusive=exclusive)
        if drawing_path:
            image.draw(answers_by_text, drawing_path)
        if as_json:
            answers = [answer for text in texts for answer in answers_by_text[text]]
            json_rows += [{"image": image_path} | dataclasses.asdict(answer) for answer in answers]
        else:
            _print_answers(texts, answers_by_text, heading=image_path if len(image_paths) > 1 else None)
    if as_json:
        click.echo(json.dumps(json_rows, indent=2))


def _split_images_and_texts(run: Path, arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the image paths and the phrases. The first argument, and any with an image extension, is an image."""
    from svcr.data.images import IMAGE_SUFFIX_PATTERN

    if IMAGE_SUFFIX_PATTERN.search(run.name) and not run.is_dir():
        raise SvcrError(f"RUN is missing. Put a run's directory, or {defaults.ZERO_SHOT}, before {run}.")
    if Path(arguments[0]).is_dir():
        raise SvcrError(f"{arguments[0]} is a directory. Name its images, or use `svcr label --images`.")
    image_paths, texts = [arguments[0]], []
    for argument in arguments[1:]:
        if IMAGE_SUFFIX_PATTERN.search(argument):
            image_paths.append(argument)
        else:
            texts.append(argument)
    if not texts:
        raise SvcrError('Give a phrase after the images, such as "the left zebra".')
    return image_paths, texts


def _print_answers(texts: Sequence[str], answers_by_text: "dict[str, list[svcr.Answer]]", heading: str | None) -> None:
    if heading:
        click.echo(heading)
    for text in texts:
        click.echo("\n".join(map(str, answers_by_text[text])) or f"{text}: no object matches")


@main.command(
    epilog=_format_examples(
        'svcr label zero-shot --images photos --text "red mug" --text spoon --all --format yolo --out mugs',
        "svcr label runs/001-guided --table photos/phrases.csv --masks --format coco --out labels.json",
        "svcr label runs/001-guided --split refcoco/train --out labels.jsonl",
    )
)
@click.argument("run", type=PATH_TYPE, required=False)
@click.option(
    "--images", type=PATH_TYPE, metavar="DIR", help="A directory of images to label, including subdirectories."
)
@click.option("--text", "texts", multiple=True, metavar="PHRASE", help="A phrase to find in each image of --images.")
@click.option("--table", type=PATH_TYPE, help="A table of images and phrases to label.")
@_build_split_option("A cached split to label.")
@click.option("--out", type=PATH_TYPE, required=True, help="The output file, or for yolo the output directory.")
@click.option(
    "--format",
    type=click.Choice(["jsonl", "csv", "coco", "yolo", "labelstudio", "simrec", "transvg"]),
    help="The output format.  [default: from the extension of --out]",
)
@all_instances_options
@mask_options
@click.option("--class-column", metavar="NAME", help="The column of class names.  [default: the phrase]")
@click.option("--min-score", type=click.FloatRange(0, 1), default=0.0, help="Omit labels with a lower score.")
@click.option(
    "--min-present",
    type=click.FloatRange(0, 1),
    default=defaults.MIN_PRESENT,
    help="Omit labels with a lower presence score.",
)
@click.option(
    "--use-boxes/--no-use-boxes",
    default=None,
    help="Keep the boxes that input rows already have.  [default: only if the run trained on boxes]",
)
@click.option(
    "--cache",
    type=PATH_TYPE,
    help=f"The feature cache's directory.  [default: {defaults.LABEL_CACHE_DIRECTORY}; for splits, the run's cache]",
)
@zero_shot_options
@skip_images_option
@skip_phrases_option
@plugin_option
@device_option
@precision_option
@workers_option
@scheduler_option
def label(run: Path | None, **options: Any) -> None:
    """Write predicted boxes or masks as labels, each with a score. RUN may be zero-shot."""
    click.echo(svcr.label(_resolve_run(run), **options))


@main.command(
    epilog=_format_examples(
        "svcr report", "svcr report labels.jsonl", "svcr report runs/001-paper runs/002-plus --out comparison.html"
    )
)
@click.argument("run", metavar="[RUN|LABELS]", type=PATH_TYPE, required=False)
@click.argument("other", type=PATH_TYPE, required=False)
@click.option("--out", type=PATH_TYPE, help="The output HTML file.  [default: RUN/report.html, or beside the labels]")
@run_cache_option
@plugin_option
def report(run: Path | None, **options: Any) -> None:
    """Write an HTML report on a run, two runs, or labels."""
    click.echo(f"Wrote {svcr.write_report(_resolve_run(run), **options)}")


@main.group(cls=CommandGroup)
def cache() -> None:
    """Inspect, verify, prune, export and import a cache."""


@cache.command()
@cache_option
@json_option
def info(cache: Path, as_json: bool) -> None:
    """Show the models, splits, completeness, size and accuracy ceilings."""
    cache_info = svcr.cache_info(cache)
    click.echo(json.dumps(dataclasses.asdict(cache_info), indent=2, default=str) if as_json else cache_info)


@cache.command()
@cache_option
def verify(cache: Path) -> None:
    """Verify all checksums, and list the corrupt files."""
    if errors := svcr.verify_cache(cache):
        error_list = format_list(errors, max_items=len(errors))
        raise SvcrError(f"{cache} has corrupt files. Run `svcr extract` again to repair them.\n{error_list}")
    click.echo(f"{cache} has no corrupt files.")


@cache.command(
    epilog=_format_examples("svcr cache remove depth", "svcr cache remove a49321a4", "svcr cache remove mine/val")
)
@click.argument("name", metavar="MODEL|SPLIT")
@cache_option
def remove(name: str, cache: Path) -> None:
    """Delete a model's arrays, or a split's table. Deleting a detector also deletes its experts."""
    remove_from_cache = svcr.remove_model if _is_model_name(name, cache) else svcr.remove_split
    removed_names = remove_from_cache(name, cache)
    click.echo(f"Removed {', '.join(removed_names)}")


def _is_model_name(name: str, cache: Path) -> bool:
    """Distinguish a model from DATASET/SPLIT. A hub name has a slash too, so it must match a model in `cache`."""
    from svcr.cache.store import Cache

    if "/" not in name:
        return True
    store = Cache(cache)
    models = [store.find_model(fingerprint) for fingerprint in store.manifest.models]
    return any(model is not None and model.info.matches_name(name) for model in models)


@cache.command("export")
@click.argument("file", type=PATH_TYPE, metavar="FILE.h5")
@cache_option
def export_(file: Path, cache: Path) -> None:
    """Export the cache to one HDF5 file."""
    svcr.export_cache(file, cache)
    click.echo(f"Wrote {file}")


@cache.command("import")
@click.argument("file", type=PATH_TYPE, metavar="FILE.h5")
@cache_option
def import_(file: Path, cache: Path) -> None:
    """Import an exported HDF5 file into a new or existing cache."""
    svcr.import_cache(file, cache)
    click.echo(f"Imported {file} into {cache}")

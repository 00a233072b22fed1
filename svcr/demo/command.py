"""`svcr demo`: generate scenes, then extract, train, evaluate and report as a user would."""

import os
import shlex
from contextlib import chdir
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click
import numpy as np

from svcr import defaults
from svcr.demo.scenes import write_split
from svcr.device import check_precision, choose_device
from svcr.evaluation.command import evaluate
from svcr.evaluation.result import format_evaluations
from svcr.extract.command import extract_features
from svcr.files import check_output_path, write_atomically
from svcr.report.command import write_report
from svcr.runs.run import record_latest_run
from svcr.train.command import train_model

TRAIN_SCENE_COUNT, VAL_SCENE_COUNT = 80, 30
DATASET_DIRECTORY = Path(
    defaults.DATA_DIRECTORY, "generated"
)  # the name shows readers of the report that the data is synthetic
TRAIN_SPLIT, VAL_SPLIT = "generated/train", "generated/val"
MODEL_OPTIONS = {
    "detector": "facebook/detr-resnet-50",
    "size": 288,
    "experts": ["dinov2=facebook/dinov2-small", "vlm"],
    "crops": 0,
    "expert_size": 126,
}
RECIPE = "guided"
OPTION_BY_KEYWORD = {"splits": "split", "experts": "expert"}
MARKER_FILE = "made-by-svcr-demo.txt"
MARKER_TEXT = "`svcr demo` created this directory. Its scenes and phrases are generated, and it is safe to delete.\n"


@dataclass(frozen=True)
class Demo:
    """The result of `run_demo`. `str()` formats it as a summary."""

    folder: Path
    run: Path  # like `example_image`, relative to `folder`
    commands: list[str]
    scenes: int  # the number of validation scenes
    sentences: int
    accuracy: float  # this and the next three are percentages, as in `Evaluation`
    zero_shot: float
    text_blind: float
    ceiling: float
    example_image: Path
    example_text: str

    @property
    def report(self) -> Path:
        """The path of the HTML report."""
        return self.folder / self.run / "report.html"

    @property
    def suggestion(self) -> str:
        """An example `svcr predict` command to run in `folder`."""
        arguments = [self.run.as_posix(), self.example_image.as_posix(), self.example_text, "a giraffe"]
        return f"svcr predict {shlex.join(arguments)} --draw boxes.png"

    def __str__(self) -> str:
        commands = "\n".join(f"  {command}" for command in self.commands)
        return f"""
Trained with no boxes, and scored on {self.sentences:,} phrases about {self.scenes:,} unseen scenes:
  {self.accuracy:5.1f}%  found by the model
  {self.zero_shot:5.1f}%  found by zero-shot, with no training at all
  {self.text_blind:5.1f}%  found by the text-blind baseline, which takes the most prominent object
  {self.ceiling:5.1f}%  is the ceiling, where the detector has a correct box
The scenes and phrases are generated, and far easier than real ones: this is no benchmark.

The commands were:
{commands}

Open {self.report} to see the boxes. In {self.folder}, try phrases of your own, even for what isn't there:
  {self.suggestion}"""


def run_demo(out: str | Path = "svcr-demo", device: str = "auto", precision: str = "auto") -> Demo:
    """Run the demo in the directory `out`, printing the equivalent command line of each step.

    A second call with the same `out` reuses the scenes and the cache, and adds a run.
    """
    directory = Path(out)
    commands = []
    choose_device(device)  # reject an invalid device before anything is written
    check_precision(precision)
    device_options = {
        name: value for name, value in {"device": device, "precision": precision}.items() if value != "auto"
    }
    claim_output_directory(directory)

    def print_command(*words: str, **options: Any) -> dict[str, Any]:
        """Print and record the command line that is equivalent to the API keywords `options`, and return them."""
        for keyword, values in options.items():
            flag = f"--{OPTION_BY_KEYWORD.get(keyword, keyword).replace('_', '-')}"
            words += tuple(word for value in np.atleast_1d(values) for word in (flag, str(value)))
        commands.append(shlex.join(words))
        click.secho(f"\n$ {commands[-1]}", bold=True)
        return options

    click.echo(f"The demo's data is generated: drawn objects and template phrases, in {directory / DATASET_DIRECTORY}.")
    write_split(directory / DATASET_DIRECTORY / "train.csv", TRAIN_SCENE_COUNT, with_boxes=False)
    write_split(directory / DATASET_DIRECTORY / "val.csv", VAL_SCENE_COUNT, with_boxes=True)

    print_command("cd", str(directory))
    with chdir(directory):
        options = print_command("svcr", "extract", splits=[TRAIN_SPLIT, VAL_SPLIT], **MODEL_OPTIONS, **device_options)
        click.echo(extract_features(**options))

        options = print_command("svcr", "eval", defaults.ZERO_SHOT, splits=VAL_SPLIT, **device_options)
        (zero_shot_result,) = evaluate(defaults.ZERO_SHOT, **options)
        click.echo(f"{zero_shot_result.accuracy:.1f}% are found with no training.")

        options = print_command("svcr", "train", splits=TRAIN_SPLIT, recipe=RECIPE, **device_options)
        run = train_model(**options).folder
        record_latest_run(run)

        options = print_command("svcr", "eval", run.as_posix(), splits=VAL_SPLIT, **device_options)
        (result,) = evaluate(run, **options)
        click.echo(format_evaluations([result]))

        print_command("svcr", "report", run.as_posix())
        write_report(run)
        example = result.predictions.iloc[0]
        example_image = Path(os.path.relpath(example["path"]))
    return Demo(
        folder=directory,
        run=run,
        commands=commands,
        scenes=result.images,
        sentences=result.sentences,
        accuracy=result.accuracy,
        zero_shot=zero_shot_result.accuracy,
        text_blind=result.text_blind,
        ceiling=result.ceiling,
        example_image=example_image,
        example_text=example["text"],
    )


def claim_output_directory(directory: Path) -> None:
    """Mark `directory` as the demo's output. Raises SvcrError unless it is new, empty or already marked."""
    check_output_path(directory, "Pass a new or empty directory as --out.", _is_demo_or_empty)
    if not (directory / MARKER_FILE).is_file():
        write_atomically(directory / MARKER_FILE, MARKER_TEXT)


def _is_demo_or_empty(directory: Path) -> bool:
    return (directory / MARKER_FILE).is_file() or not any(directory.iterdir())

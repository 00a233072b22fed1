"""The command line's defaults, output and error messages."""

import json
import shutil
import subprocess
import sys

import pytest

from svcr import defaults


def test_train_and_eval_log_their_default_choices(command, tiny_cache, short_overrides):
    shutil.copytree(tiny_cache, defaults.CACHE_DIRECTORY)
    set_options = [f"--set={key}={value}" for key, value in short_overrides.items()]
    command("train", *set_options)
    train_result = command("train", *set_options)
    assert train_result.stdout == "Saved runs/002-paper\n"
    assert "Training paper with seed 0" in train_result.stderr and "toy/train: 32 sentences" in train_result.stderr

    eval_result = command("eval", "--json")
    assert "Using the latest run, runs/002-paper" in eval_result.stderr
    (result,) = json.loads(eval_result.stdout)
    assert (result["split"], result["sentences"], result["ceiling"]) == ("toy/val", 8, 100)
    assert f"{result['accuracy']:.1f}" in command("eval").stdout


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("train", "Run `svcr extract`"),
        ("train --cache {cache} --set epoch=3", "Did you mean 'epochs'?"),
        ("train --cache {cache} --set epochs", "KEY=VALUE"),
        ("train --cache {cache} --recipe best", "built-in recipe"),
        ("train --cache {cache}", "--set anchors=8"),
        ("train --cache {cache} --seed -1", "The seed must be"),
        ("train --cache {cache} --split toy/test", "svcr extract --split toy/test"),
        ("train --cache {cache} --set anchors=4 --set experts=depth", "no expert depth"),
        ("train --cache {cache} --set anchors=4 --out {run}/run.json/below", "Not a directory"),
        ("eval", "No training has finished"),
        ("eval nowhere", "is not a run"),
        ("eval zeroshot", "or zero-shot, which needs no training"),
        ("predict photo.jpg zebra", "RUN is missing"),
        ("predict zero-shot . zebra", "svcr label --images"),
        ("eval {run} --split val", "DATASET/SPLIT"),
        ("eval {run} --device abacus", "abacus"),
        ("predict {run} a.png zebra --draw ./a.png", "overwrite the image"),
        ("predict {run} a.png zebra", "your own Python"),
        ("predict {run} a.png b.png", "Give a phrase"),
        ("predict {run} a.png b.png zebra --draw c.png", "must be a directory"),
        ("predict {run} a.png zebra --crops 3", "--crops is for zero-shot"),
        ("eval zero-shot --cache {cache}", "--expert vlm"),
        ("train --cache {cache} --recipe guided --set anchors=4", "--expert vlm"),
    ],
)
def test_user_error_prints_message_without_traceback(command, tiny_cache, toy_run, command_line, message):
    result = command(*(argument.format(cache=tiny_cache, run=toy_run.folder) for argument in command_line.split()))
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr


def test_help_imports_no_heavy_library():
    script = "import sys, svcr.cli; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert not {"torch", "numpy", "pandas", "pydantic"} & set(modules)

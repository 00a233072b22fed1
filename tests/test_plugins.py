"""User-defined models, recipes, detectors and experts, passed as Python objects or as a plugin file."""

import json
import linecache
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import toy

import svcr
from examples.own_loss import MyModel, MyRecipe
from svcr.plugins import hash_class_body, load_plugins
from svcr.runs.recipe import ModelClasses
from svcr.train.cuda_graph import supports_cuda_graph

EXAMPLE_PATH = Path(__file__).parents[1] / "examples/own_loss.py"
PLUGIN_SOURCE = """
from pathlib import Path
import svcr, toy
from plugin_weights import WEIGHT

Path("imported").touch()
detector, expert = toy.SquareDetector(), toy.CentreColourExpert()

class Mine(svcr.Recipe):
    loss_small: float = 1.0
    limit: float | None = 2.0

class Model(svcr.SVCR):
    def losses(self, batch, output):
        return super().losses(batch, output) | {"L_small": WEIGHT * self.settings.loss_small * output.s.square().mean()}
"""


@pytest.fixture
def plugin(monkeypatch):
    """The path of a file that contains PLUGIN_SOURCE, beside the module that it imports."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("plugin_weights.py").write_text("WEIGHT = 0.1")
    Path("mine.py").write_text(PLUGIN_SOURCE)
    return Path("mine.py")


def format_set_options(settings):
    return [f"--set={key}={value}" for key, value in settings.items()]


def test_plugin_works_with_every_command(command, plugin, tiny_data, short_overrides):
    def run_with_plugin(*arguments):
        result = command(*arguments, "--plugin", plugin)
        assert result.exit_code == 0, result.output
        return result

    run_with_plugin(
        "extract", "--data", tiny_data, "--split=toy/train", "--detector=squares", "--expert=ink", "--anchors=8"
    )
    assert "Extracted 8 images" in run_with_plugin("extract", "--data", tiny_data, "--split=toy/val").stdout
    train_result = run_with_plugin(
        "train", *format_set_options(short_overrides), "--set=loss_small=2", "--set=limit=none"
    )
    assert "L_small" in train_result.stderr
    assert (svcr.Run("runs/001-paper").recipe.loss_small, svcr.Run("runs/001-paper").recipe.limit) == (2, "none")
    run_with_plugin("eval")
    prediction = json.loads(Path("runs/001-paper/eval/toy-val.jsonl").read_text().splitlines()[0])
    predict_result = run_with_plugin("predict", "runs/001-paper", prediction["path"], prediction["text"], "--json")
    (answer,) = json.loads(predict_result.stdout)
    assert answer["score"] == pytest.approx(prediction["score"], abs=1e-5)
    run_with_plugin("label", "--out=labels.jsonl")
    run_with_plugin("label", "--table", tiny_data / "toy/val.csv", "--out=more.jsonl")
    run_with_plugin("train", "--from=runs/001-paper", "--set=epochs=1")

    Path("imported").unlink()
    for arguments in (["eval"], ["train", "--from=runs/001-paper"]):
        assert "your own Model and Mine" in command(*arguments).stderr
    assert "--plugin" in command("predict", "runs/001-paper", prediction["path"], "square").stderr
    assert "L_small by epoch" in svcr.write_report("runs/001-paper").read_text()
    assert not Path("imported").exists()


def test_study_reuses_runs_only_if_source_is_unchanged(plugin, tiny_cache, short_overrides, monkeypatch):
    Path("grid.toml").write_text("[grid]\nloss_small = [0, 1]")

    def run_study(**options):
        result = svcr.ablate(
            "grid.toml", cache=tiny_cache, overrides=short_overrides, seeds=1, plugins=plugin, **options
        )
        assert not result.failures and "Model and Mine" in result.notes[0]
        return set(result.results["run"])

    first_runs = run_study(workers=1)
    plugin.write_text(PLUGIN_SOURCE + "# only a comment")
    assert run_study() == first_runs and len(first_runs) == 2
    plugin.write_text(PLUGIN_SOURCE.replace("square()", "abs()"))
    second_runs = run_study()
    Path("plugin_weights.py").write_text("WEIGHT = 0.0  # this comment also changes the file size")
    third_runs = run_study()
    assert [svcr.Run(run).metrics[0]["L_small"] for run in third_runs] == [0, 0]
    for module in ("plan", "command", "worker"):
        monkeypatch.setattr(f"svcr.ablation.{module}.hash_svcr_source", lambda: "a different digest")
    assert len(first_runs | second_runs | third_runs | run_study()) == 8


def test_changed_plugin_prevents_resume_and_warns_in_eval(plugin, tiny_cache, short_overrides, caplog):
    options = {"cache": tiny_cache, "overrides": short_overrides, "plugins": plugin}
    finished_run = svcr.train_model(**options)
    with toy.stop_at_first_checkpoint():
        svcr.train_model(**options, out="run")
    plugin.write_text(PLUGIN_SOURCE.replace("square()", "abs()"))
    with pytest.raises(svcr.SvcrError, match="resumes only with its own"):
        svcr.train_model(**options, out="run")
    svcr.evaluate(finished_run, plugins=plugin)
    assert "source has changed" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "There is no file"),
        ("x = (", "SyntaxError"),
        ("\n\n1 / 0", "(?s)line 3.*ZeroDivisionError"),
        ("from pathlib import Path", "defines no subclass"),
        ("import svcr\nclass A(svcr.SVCR): pass\nclass B(svcr.SVCR): pass", "several subclasses of SVCR: A and B"),
        ("import svcr\nclass A(svcr.SVCR):\n def losses(self, b, o): return {'L_all': o.s}", "scalar tensor"),
    ],
)
def test_invalid_plugin_raises_descriptive_error(plugin, tiny_cache, short_overrides, text, message):
    if text:
        plugin.write_text(text)
    else:
        plugin.unlink()
    with pytest.raises(svcr.SvcrError, match=message):
        svcr.train_model(cache=tiny_cache, overrides=short_overrides, plugins=plugin)


def test_plugin_classes_restore_buffers_and_receive_progress(tiny_cache, short_overrides):
    progress_values = []

    class RecordingModel(MyModel):
        def losses(self, batch, output):
            progress_values.append(float(self.progress))
            return super().losses(batch, output)

    recipe = MyRecipe.load("paper", short_overrides | {"loss_spread": 0.5})
    run = svcr.train_model(cache=tiny_cache, recipe=recipe, plugins=[RecordingModel])
    predictor = svcr.Predictor(
        run, models=[toy.SquareDetector(), toy.CentreColourExpert()], plugins=[RecordingModel, MyRecipe]
    )
    model = predictor.ranker.model
    assert progress_values == [0, 0.25, 0.5, 0.75]
    assert model.centre.mean.all() and model.settings.loss_spread == 0.5 and model.progress == 1
    # `cuda_graph` is not inherited, because a graph would not rerun the subclass's Python code.
    models = [model_class.__new__(model_class) for model_class in (svcr.SVCR, MyModel, RecordingModel)]
    assert list(map(supports_cuda_graph, models)) == [True, True, False]


def test_loss_can_start_mid_epoch_and_failed_run_directory_is_reusable(tiny_cache, short_overrides):
    class LateLossModel(svcr.SVCR):
        def losses(self, batch, output):
            late_loss = {"L_late": 0 * output.s.sum() + 2} if self.progress > 0.1 else {}
            return late_loss | super().losses(batch, output)

    class FailingModel(svcr.SVCR):
        def losses(self, batch, output):
            return 1 / 0

    with pytest.raises(ZeroDivisionError):
        svcr.train_model(cache=tiny_cache, overrides=short_overrides, plugins=FailingModel, out="run")
    run = svcr.train_model(cache=tiny_cache, overrides=short_overrides, plugins=LateLossModel, out="run")
    assert [epoch["L_late"] for epoch in run.metrics] == [1, 2]


def test_class_loaded_before_file_edit_has_different_digest(plugin):
    old_classes = [item for item in load_plugins(plugin) if isinstance(item, type)]
    plugin.write_text(PLUGIN_SOURCE.replace("square()", "abs()"))
    assert (
        ModelClasses.from_plugins(old_classes).digest
        != ModelClasses.from_plugins(plugin).digest
        == ModelClasses.from_plugins(plugin).digest
    )


def test_subclass_fingerprint_covers_only_referenced_names(plugin):
    text = "import svcr\nA = 1\nB = 2\ndef helper(): return A\nclass E(svcr.Dinov2):\n _c = 3\n def f(self): helper()"

    def hash_edited_class(old="", new=""):
        plugin.write_text(text.replace(old, new))
        linecache.clearcache()
        return hash_class_body(load_plugins(plugin)[-1])

    assert hash_edited_class() == hash_edited_class("B = 2", "B = 5")
    edits = [("A = 1", "A = 5"), ("return A", "return -A"), ("_c = 3", "_c = 5")]
    assert len({hash_edited_class(), *(hash_edited_class(old, new) for old, new in edits)}) == 4


def test_loss_example_ablates_its_loss_and_module():
    result = subprocess.run([sys.executable, EXAMPLE_PATH, "output"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert all(row in Path("output/study/table.md").read_text() for row in ("both", "no spread", "no centring"))
    assert len(EXAMPLE_PATH.read_text().splitlines()) <= 80


def test_builtin_expert_subclass_has_separate_cached_features(tiny_data, short_overrides):
    from transformers import Dinov2Config, Dinov2Model

    class DoubledExpert(svcr.Dinov2):
        factor = 2

        def describe(self, inputs, boxes):
            return {"features": self.factor * super().describe(inputs, boxes)["features"]}

    class TripledExpert(DoubledExpert):
        factor = 3

    Dinov2Model(Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2)).save_pretrained("vit")
    expert_classes = [DoubledExpert, svcr.Dinov2, TripledExpert, DoubledExpert]
    extractions = [
        toy.extract_features(tiny_data, "cache", "toy/val", experts=[expert_class("vit", 28)])
        for expert_class in expert_classes
    ]
    assert [extraction.computed for extraction in extractions] == [8, 8, 8, 0]

    fingerprint = extractions[0].models[1][-9:-1]
    run = svcr.train_model("toy/val", cache="cache", overrides=short_overrides | {"experts": [fingerprint]})
    svcr.Predictor(run, models=[toy.SquareDetector(), DoubledExpert("vit", 28)])
    with pytest.raises(svcr.SvcrError, match="or other code"):
        svcr.Predictor(run, models=[toy.SquareDetector(), TripledExpert("vit", 28)])


@pytest.mark.parametrize(
    ("field", "corrupt_values", "message"),
    [
        ("confidence", lambda values: values * torch.linspace(0.5, 1, len(values)), "order"),
        ("confidence", lambda values: 100 * values, "outside 0 to 1"),
        ("classes", lambda values: values - 1, "outside 0 to 1"),
        ("classes", lambda values: values[:, 1:], "6 class names"),
        ("boxes", lambda values: values.roll(2, 1), "inverted"),
        ("boxes", lambda values: values + 60, "leaves the 64 x 64 image"),
        ("boxes", lambda values: values / 64, "fractions"),
        ("features", lambda values: values[1:], "shapes"),
    ],
)
def test_extract_rejects_invalid_anchors(tiny_data, field, corrupt_values, message):
    class InvalidDetector(toy.SquareDetector):
        def detect(self, inputs, sizes, count):
            anchors = super().detect(inputs, sizes, count)
            setattr(anchors[0], field, corrupt_values(getattr(anchors[0], field)))
            return anchors

    with pytest.raises(svcr.SvcrError, match=f"(?s)squares gave anchors.*{message}"):
        toy.extract_features(tiny_data, "cache", detector=InvalidDetector())

"""A study's tables and plots, and the comparison with published accuracies."""

import shutil
import subprocess
from pathlib import Path

import pandas as pd
import pytest
import tomli_w
import toy
from PIL import Image

from svcr.ablation.results import list_protocol_differences
from svcr.cache.schema import ModelInfo, SplitInfo
from svcr.cache.store import Split
from svcr.data.splits import OFFICIAL_COUNTS


def test_output_files_agree_and_escape_variant_names(run_study):
    result = run_study(r"""variants = { '=1+1' = {}, 'a_b|50% & $\x$' = { uor = false } }""", seeds=2)
    results = pd.read_csv(result.folder / "results.csv")
    summary = pd.read_csv(result.folder / "summary.csv")
    assert list(results["variant"].unique()) == ["'=1+1", r"a_b|50% & $\x$"]
    assert list(results["set_uor"]) == [True, True, False, False]
    accuracy = results.groupby("variant", sort=False)["accuracy"]
    assert list(summary["mean"]) == pytest.approx(list(accuracy.mean()))
    assert list(summary["sd"]) == pytest.approx(list(accuracy.std()))
    assert summary["difference"][1] == pytest.approx(summary["mean"][1] - summary["mean"][0])

    markdown, latex = ((result.folder / name).read_text("utf-8") for name in ("table.md", "table.tex"))
    assert r"| a\_b\|50% \& \$\\x\$ " in markdown
    assert r"a\_b$|$50\% \& \$\textbackslash{}x\$ " in latex
    assert f"{summary['mean'][0]:.1f} ± {summary['sd'][0]:.1f}" in markdown
    assert Image.open(result.folder / "plot.png").convert("L").getextrema()[0] < 50


def test_partial_refcoco_is_marked_not_comparable(run_study, tmp_path):
    toy.write_split(tmp_path, "refcoco/train", 8)
    toy.write_split(tmp_path, "refcoco/val", 4)  # the same images
    toy.extract_features(tmp_path, "cache", ["refcoco/train", "refcoco/val"])
    study = 'also_published = ["WeakMCN"]\n[variants.ours]\n[published]\nours = "SVCR"'
    result = run_study(study, splits=(), cache="cache")
    for expected in (
        "71.06 (not comparable)",
        "69.20 (not comparable)",
        "4 of its 4 images were trained on",
        "not the complete official split",
        "may have been trained on these evaluation images",
        "Seed noise is unmeasured",
    ):
        assert expected in str(result)


def build_official_split(name, missing_count=0):
    ref_count, sentence_count = OFFICIAL_COUNTS[name]
    table = pd.DataFrame({"ref": pd.RangeIndex((sentence_count or ref_count) - missing_count) % ref_count})
    return Split(SplitInfo(name=name, partition="", left_out=missing_count), "", table)


def test_published_results_are_comparable_only_if_data_and_detector_match():
    fields = {"fingerprint": "0" * 16, "name": "", "source": "", "options": {}, "identity": {}, "anchors": 17}
    refclip = ModelInfo(**fields, leak_free=True)
    train, val = build_official_split("refcoco/train"), build_official_split("refcoco/val")
    assert list_protocol_differences("SVCR", refclip, [train], val) == []
    for arguments in [
        ("SVCR with YOLOv5", refclip, [train], val),
        ("SVCR", ModelInfo(**fields), [train], val),
        ("SVCR", ModelInfo(**fields, leak_free=True, built_in=False), [train], val),
        ("SVCR", refclip, [build_official_split("refcoco/train", missing_count=1)], val),
        ("SVCR", refclip, [train, build_official_split("refcoco+/train")], val),
        ("SVCR", refclip, [train], build_official_split("refcoco/val", missing_count=1)),
        ("SVCR", refclip, [train], build_official_split("refcoco+/val")),
        ("SVCR", refclip, [build_official_split("refcocog/train")], build_official_split("refcocog/val")),
    ]:
        assert len(list_protocol_differences(*arguments)) == 1


@pytest.mark.parametrize("temperatures", ["1e-45, 0.1", "1e-45"], ids=["the baseline", "every row"])
def test_table_is_written_when_runs_fail(run_study, temperatures):
    result = run_study(f'baseline = "temperature=1e-45"\n[grid]\ntemperature = [{temperatures}]')
    assert result.summary["difference"].isna().all()
    assert "failed (1 of 1)" in (result.folder / "table.md").read_text("utf-8")


@pytest.fixture
def two_split_ablation(run_study):
    study = (
        r"""variants = { full = {}, again = { uor = true }, 'a_b|50% & $\x$ #[~^] λ ≤ 1' = { learning_rate = 1e-9 } }"""
    )
    return run_study(study, splits=["toy/val", "toy/test"], seeds=2)


def test_accuracy_table_has_column_per_split_and_bold_best(two_split_ablation):
    table = pd.read_csv(two_split_ablation.folder / "table.csv")
    summary = two_split_ablation.summary
    assert list(table) == ["variant", "toy/val", "toy/test", "notes"]
    assert list(table["variant"][:2]) == ["full", "again (equals the baseline)"]
    assert "equals the baseline" in str(two_split_ablation)

    markdown = (two_split_ablation.folder / "table.md").read_text("utf-8")
    cells = [line.split(" | ")[1:] for line in markdown.splitlines()[2:5]]
    for column, (_, split_summary) in enumerate(summary.groupby("split", sort=False)):
        assert ["**" in row[column] for row in cells] == list(split_summary["mean"] == split_summary["mean"].max())
    assert "Recipe: paper, with anchors=6" in markdown and "epochs=1" in markdown and "/tmp" not in markdown


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_latex_table_compiles(two_split_ablation):
    shutil.copy(two_split_ablation.folder / "table.tex", ".")
    Path("paper.tex").write_text(r"\documentclass{article}\begin{document}\input{table}\end{document}")
    result = subprocess.run(["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper"], capture_output=True)
    assert result.returncode == 0 and Path("paper.pdf").stat().st_size, result.stdout


@pytest.mark.parametrize("out", [None, "mine"])
def test_smaller_study_does_not_overwrite_full_study_outputs(run_study, fast_overrides, out):
    study = "[variants.only]\n[set]\n" + tomli_w.dumps(fast_overrides | {"epochs": 2})
    full_study = run_study(study, overrides={}, seeds=2, out=out)
    before = (full_study.folder / "results.csv").read_text()
    smaller_studies = [
        run_study(study, overrides={"epochs": 1}, seeds=2, out=out),
        run_study(study, overrides={}, seeds=1, out=out),
    ]
    assert (full_study.folder / "results.csv").read_text() == before
    assert [smaller.folder.parent for smaller in smaller_studies] == [full_study.folder] * 2
    assert "epochs=1" in smaller_studies[0].folder.name
    assert run_study(study, overrides={}, seeds=3, out=out).folder == full_study.folder

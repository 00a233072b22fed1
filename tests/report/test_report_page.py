import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import toy
from click.testing import CliRunner
from PIL import Image
from playwright.sync_api import expect, sync_playwright

import svcr
from svcr.cli import main
from svcr.data.sentences import BOX_COLUMNS
from svcr.evaluation.result import PREDICTED_BOX_COLUMNS
from svcr.inference.spec import InferenceSpec
from svcr.report.sections import build_run_names, redact_directories

MARKUP = '</script><img src=x onerror="document.title=1"><!--<script> &amp; {{ 7 }}'
OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=[*OFFLINE_FLAGS, "--disable-gpu"])


@pytest.fixture
def open_report(browser):
    """A function that opens a report. Any script error, console message or subresource request fails the test."""
    page = browser.new_page(offline=True)
    errors = []

    def record_request(request):
        if not request.is_navigation_request():
            errors.append(request.url)

    def load_page(path):
        page.goto(path.resolve().as_uri())
        return page

    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text))
    page.on("request", record_request)
    yield load_page
    page.close()
    assert not errors


@pytest.fixture
def run(toy_run, tmp_path):
    return copy_unevaluated_run(toy_run, tmp_path / "first")


def copy_unevaluated_run(run, directory):
    return shutil.copytree(run, directory, ignore=shutil.ignore_patterns("eval", "report.html"))


def evaluate_and_edit(run, edit=lambda table: table, **summary_overrides):
    """Evaluate `run`, rewrite its saved predictions with `edit` and its summary, and return the predictions."""
    (result,) = svcr.evaluate(run, "toy/val")
    table = edit(result.predictions)
    table.to_json(run / "eval/toy-val.jsonl", orient="records", lines=True)
    summary = result.summary() | {"sentences": len(table)} | summary_overrides
    (run / "eval/toy-val.json").write_text(json.dumps(summary))
    return table


def expect_count(page, count, total=40):
    expect(page.locator("#count")).to_have_text(f"{count:,} of {total:,} sentences")


def test_report_command_evaluates_run_and_displays_metrics(run, open_report):
    assert CliRunner().invoke(main, ["report", str(run)]).stdout == f"Wrote {run / 'report.html'}\n"
    (result,) = svcr.evaluate(run)
    page = open_report(run / "report.html")
    expect(page.locator(".accuracy")).to_have_text(f"{result.accuracy:.1f}")
    expect(page.locator(".result dd").first).to_have_text(f"{result.text_blind:.1f}")
    expect(page.locator("tr:has-text('colour') b")).to_have_text(f"{result.breakdown['colour']['accuracy']:.1f}")
    assert page.get_by_alt_text("L_una by epoch").evaluate("image => image.naturalWidth") > 0
    expect(page.locator(".caveats")).to_have_count(0)

    page.locator(".card").first.click()
    row = result.predictions.iloc[0]
    expect(page.locator("#card-dialog .phrase")).to_have_text(row["text"])
    expect(page.locator("#card-dialog .related")).to_be_visible()
    for css_class, columns in [("truth", BOX_COLUMNS), ("predicted", PREDICTED_BOX_COLUMNS)]:
        box = page.locator(f"#card-dialog .box.{css_class}")
        x, y, width, height = (float(box.get_attribute(name)) for name in ("x", "y", "width", "height"))
        assert [x, y, x + width, y + height] == row[columns].tolist()


def test_filters_combine_and_cards_render_in_batches(run, open_report):
    def repeat_to_10000_rows(table):
        table = table.assign(
            text=["Left zebra"] * 10 + ["the red square"] * 30,
            correct=[False] * 4 + [True] * 36,
            covered=[False] + [True] * 39,
        )
        return pd.concat([table] * 250)

    evaluate_and_edit(run, repeat_to_10000_rows)
    report = svcr.write_report(run)
    assert report.read_text().count("data:image/webp") == 40
    page = open_report(report)
    expect_count(page, 10_000, 10_000)
    expect(page.locator(".card")).to_have_count(24)
    page.click("#show-more")
    expect(page.locator(".card")).to_have_count(48)
    page.select_option("[name=kind]", "position")
    expect_count(page, 2_500, 10_000)
    for outcome, count in [("right", 1_500), ("wrong", 1_000), ("wrong-anchor", 750), ("no-anchor", 250)]:
        page.select_option("[name=outcome-0]", outcome)
        expect_count(page, count, 10_000)
    page.fill("[name=search]", "ZEBRA lef")
    expect_count(page, 250, 10_000)
    page.fill("[name=search]", "square")
    expect_count(page, 0, 10_000)
    expect(page.locator("#show-more")).to_be_hidden()


def test_report_escapes_markup(run, open_report):
    run = run.rename("<b>run & co")
    evaluate_and_edit(run, lambda table: table.assign(text=MARKUP))
    page = open_report(svcr.write_report(run))
    expect(page.locator(".phrase").first).to_have_text(MARKUP)
    expect(page.locator("h1")).to_have_text("<b>run & co")
    expect(page).to_have_title("<b>run & co · svcr report")


def test_gallery_handles_missing_changed_and_empty_images(run, tmp_path, open_report):
    path = toy.write_split(tmp_path, "mine/val", 4, seed=3)
    table = pd.read_csv(path).assign(text="007")
    table.to_csv(path, index=False)
    missing, changed, empty, intact = (path.parent / image for image in table["image"])
    Image.new("RGB", (64, 64)).save(empty)
    toy.extract_features(tmp_path, tmp_path / "cache", ["mine/val"])
    svcr.evaluate(run, cache="cache")
    missing.unlink()
    shutil.copyfile(intact, changed)

    page = open_report(svcr.write_report(run, cache="cache"))
    cards = page.locator(".card")
    expect(cards.locator(".phrase")).to_have_text(["007"] * 4)
    assert [card.locator("image").count() for card in cards.all()] == [0, 0, 1, 1]
    assert [card.locator(".predicted").count() for card in cards.all()] == [1, 1, 0, 1]
    expect(cards.nth(2)).to_contain_text("nothing detected")
    expect(page.locator("#gallery .caveats")).to_contain_text("2 of 4 images")


def test_comparison_displays_different_settings_and_predictions(run, toy_cache, tmp_path, open_report):
    overrides = toy.TINY_OVERRIDES | {"learning_rate": 1e-9, "relations": "none"}
    other = svcr.train_model(cache=toy_cache, overrides=overrides, out=tmp_path / "second")
    svcr.evaluate(run, ["toy/val", "toy/train"])
    page = open_report(svcr.write_report(run, other, out="both.html"))
    assert set(page.locator(".different dt").all_inner_texts()) == {"learning_rate", "relations"}

    (first,) = svcr.evaluate(run, "toy/val")
    (second,) = svcr.evaluate(other, "toy/val")
    expect(page.locator(".accuracy-delta").last).to_have_text(f"{second.accuracy - first.accuracy:+.1f} points")
    is_different = (first.predictions[PREDICTED_BOX_COLUMNS] != second.predictions[PREDICTED_BOX_COLUMNS]).any(axis=1)
    assert is_different.any()
    page.select_option("[name=split]", "toy/val")
    page.check("[name=disagree]")
    expect_count(page, is_different.sum(), 200)
    page.select_option("[name=outcome-0]", "right")
    expect_count(page, (is_different & first.predictions["correct"]).sum(), 200)


def test_comparison_requires_identical_sentences(run, tmp_path):
    other = copy_unevaluated_run(run, tmp_path / "second")
    svcr.evaluate(other, "toy/train")
    evaluate_and_edit(run, lambda table: table[1:])
    with pytest.raises(svcr.SvcrError, match="different splits"):
        svcr.write_report(run, other)
    svcr.evaluate(other, "toy/val")
    with pytest.raises(svcr.SvcrError, match="different versions of toy/val"):
        svcr.write_report(run, other)
    svcr.evaluate(run, "toy/val")
    assert "only one run was scored on them: toy/train" in svcr.write_report(run, other).read_text()


def test_report_includes_caveats_and_omits_local_paths(run, tmp_path_factory):
    evaluate_and_edit(run, official=False, trained_on_images=7, left_out=1200, training_left_out=3)
    page = svcr.write_report(run).read_text()
    for caveat in [
        "toy/val is not the complete official split",
        "7 of its 40 images were trained on",
        "toy/val leaves out 1,200 sentences",
        "Training left out 3 sentences",
        "The detector, squares, may have been trained on these evaluation images",
    ]:
        assert caveat in page
    assert str(tmp_path_factory.getbasetemp()) not in page


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("/home/ada lovelace/glove.txt", "…/glove.txt"),
        ("spacy:/home/ada/pipeline", "spacy:…/pipeline"),
        ("dinov2=../ada/model", "dinov2=…/model"),
        (r"C:\Users\ada\glove.txt", "…/glove.txt"),
        ("facebook/dinov2-small", "facebook/dinov2-small"),
    ],
)
def test_redact_directories_keeps_file_names_and_hub_names(value, expected):
    assert redact_directories(value) == expected


def test_duplicate_run_names_include_parent_directory(toy_run, tmp_path):
    directories = [copy_unevaluated_run(toy_run, tmp_path / name / "seed-0") for name in ("paper", "plus")]
    specs = [InferenceSpec.from_run(directory) for directory in directories]
    assert build_run_names(specs) == ["paper/seed-0", "plus/seed-0"]


def test_report_overwrites_only_earlier_report(run):
    assert svcr.write_report(run) == svcr.write_report(run)
    Path("talk.html").write_text("<!doctype html>My talk")
    with pytest.raises(svcr.SvcrError, match="already exists and is not this command's earlier output"):
        svcr.write_report(run, out="talk.html")
    assert Path("talk.html").read_text() == "<!doctype html>My talk"


def test_report_rejects_truncated_predictions(run):
    svcr.evaluate(run)
    path = run / "eval/toy-val.jsonl"
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:30]))
    with pytest.raises(svcr.SvcrError, match=r"30 of 40 predictions.*svcr eval"):
        svcr.write_report(run)


def test_keyboard_navigation_reaches_cards_and_restores_focus(run, open_report):
    page = open_report(svcr.write_report(run))
    cards = page.locator("#cards .card")
    cards.first.focus()
    page.keyboard.press("Tab")
    expect(cards.nth(1)).to_be_focused()
    page.keyboard.press("Enter")
    expect(page.locator("#close-dialog")).to_be_focused()
    page.keyboard.press("Escape")
    expect(cards.nth(1)).to_be_focused()
    page.locator("#show-more").press("Enter")
    expect(cards.nth(24)).to_be_focused()


def test_url_stores_filters_and_open_card(run, open_report):
    table = evaluate_and_edit(run, lambda table: table.assign(text=["red hat", "that one", "hats", "a t-shirt"] * 10))
    page = open_report(svcr.write_report(run))
    page.fill("[name=search]", "hat")
    page.select_option("[name=order]", "image")
    page.uncheck("[name=related]")
    page.reload()
    expect_count(page, 20)
    expect(page.locator("[name=related]")).not_to_be_checked()

    page.locator("#cards .card").nth(1).click()
    for expected_text in ("hats", "first", "True box", Path(table["path"][2]).name):
        expect(page.locator("#card-dialog")).to_contain_text(expected_text, use_inner_text=True)
    assert page.evaluate("getComputedStyle(document.documentElement).overflow") == "hidden"
    shared_url = page.url
    page.go_back()
    expect(page.locator("#card-dialog")).to_be_hidden()
    expect_count(page, 20)

    page.goto("about:blank")
    page.goto(shared_url)
    expect(page.locator("#card-dialog .phrase")).to_have_text("hats")
    page.click("#close-dialog")
    expect(page.locator("#card-dialog")).to_be_hidden()
    page.fill("[name=search]", "T-shirt")
    expect_count(page, 10)


def test_six_splits_are_interleaved_and_fit_desktop_and_mobile_viewports(run, tmp_path, open_report):
    names = [f"refcocog-{number}/val" for number in range(6)]
    for number, name in enumerate(names):
        toy.write_split(tmp_path, name, 5, seed=number)
    svcr.evaluate(run, cache=toy.extract_features(tmp_path, tmp_path / "cache", names).cache)
    page = open_report(svcr.write_report(run))
    page.set_viewport_size({"width": 1920, "height": 1080})
    panel = page.locator("#kinds .panel")
    assert panel.evaluate("panel => panel.scrollWidth <= panel.clientWidth")
    assert page.locator("#cards .split").all_inner_texts()[:6] == names

    page.set_viewport_size({"width": 390, "height": 800})
    panel.evaluate("panel => panel.scrollTo(9999, 0)")
    assert page.locator("#kinds th[scope=row]").first.bounding_box()["x"] > 0
    card_bounds = page.locator("#cards svg").first.bounding_box()
    page.locator("#cards .card").first.click()
    dialog_bounds = page.locator("#card-dialog svg").bounding_box()
    assert dialog_bounds["width"] == 390 and dialog_bounds["height"] > 1.4 * card_bounds["height"]


def test_cues_are_listed_separately_and_study_runs_get_descriptive_names(
    train, tiny_cache, short_overrides, open_report
):
    page = open_report(svcr.write_report(train(), train(recipe="plus"), out="both.html"))
    different_settings = page.locator(".different dt").all_inner_texts()
    assert "cues" in different_settings and "experts" not in different_settings

    Path("study.toml").write_text('recipe = "plus"\n[variants]\nfull = {}\nablated = { uor = false }')
    runs = svcr.ablate("study.toml", cache=tiny_cache, overrides=short_overrides, seeds=1).results["run"]
    full_name, ablated_name = build_run_names([InferenceSpec.from_run(run) for run in runs])
    assert full_name.startswith("plus, ") and full_name.endswith("seed 0")
    assert "uor=false" in ablated_name and "uor" not in full_name


@pytest.mark.parametrize(("out", "format_name"), [("labels.jsonl", None), ("labels.csv", None), ("labels", "yolo")])
def test_labels_page_sorts_by_ascending_score(toy_run, open_report, out, format_name):
    svcr.label(toy_run, "toy/val", out=out, format=format_name)
    page = open_report(svcr.write_report(out))
    expect(page.locator("#count")).to_have_text("40 of 40 labels")
    scores = [float(text.split()[1]) for text in page.locator("#cards .prediction .note").all_inner_texts()]
    (evaluation,) = svcr.evaluate(toy_run, out="eval")
    assert scores == sorted(scores) and scores[0] == round(evaluation.predictions["score"].min(), 2)
    expect(page.locator("#cards image")).to_have_count(24)
    expect(page.locator(".box.truth")).to_have_count(0)


def test_run_without_scorable_split_gets_labels_page(train, tiny_data, open_report):
    run = train(cache=toy.extract_features(tiny_data, "cache", "toy/train").cache)
    expect(open_report(svcr.write_report(run)).locator("#count")).to_have_text("32 of 32 labels")

"""`predict`, `label` and the Python API share one decoder, so they give the same boxes."""

import json
from pathlib import Path

import pandas as pd
import pytest
import toy

import svcr

PHRASES = ["red square", "blue tile", "green chip"]
COLUMNS = ["text", "x1", "y1", "x2", "y2"]


@pytest.mark.parametrize("exclusive", [True, False])
def test_all_instances_agree_between_commands(command, get_seeded_vlm, monkeypatch, exclusive):
    monkeypatch.setattr("svcr.inference.spec.ZERO_SHOT_PRESENT_THRESHOLD", -1000)  # seeded weights match nothing
    toy.write_split(Path("data"), "toy/val", 1)
    (image,) = Path("data/toy/images").resolve().iterdir()
    Path("plugin.py").write_text("import toy\ndetector = toy.SquareDetector()")
    options = {"plugins": "plugin.py", "detector": "squares", "vlm": get_seeded_vlm(), "crops": 3}
    table = pd.DataFrame({"image": str(image), "text": PHRASES})

    results = [svcr.Predictor("zero-shot", **options).predict(table, all=True, exclusive=exclusive)]
    for index, source in enumerate([{"table": table}, {"images": image.parent, "texts": PHRASES}]):
        svcr.label("zero-shot", out=f"{index}.csv", all=True, exclusive=exclusive, **source, **options)
        results.append(pd.read_csv(f"{index}.csv"))
    flags = ["--plugin=plugin.py", "--detector=squares", f"--vlm={get_seeded_vlm()}", "--crops=3", "--all", "--json"]
    flags.append("--exclusive" if exclusive else "--no-exclusive")
    cli_result = command("predict", "zero-shot", image, *PHRASES, *flags)
    results.append(pd.DataFrame([[row["text"], *row["box"]] for row in json.loads(cli_result.stdout)], columns=COLUMNS))

    expected, *others = (result[COLUMNS].to_numpy().tolist() for result in results)
    assert expected and others == [expected] * 3
    assert results[0].duplicated(COLUMNS[1:]).any() != exclusive

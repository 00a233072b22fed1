"""The manual's generated table, example code and links match the project."""

import re
import runpy
from pathlib import Path

import pytest

import svcr

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def test_settings_table_matches_recipe_fields():
    script = runpy.run_path(str(ROOT / "docs/settings.py"))
    assert script["PAGE_PATH"].read_text("utf-8") == script["render_page"](), "run: python docs/settings.py"


def test_plugin_example_trains_with_its_loss(tiny_cache, short_overrides):
    plugins_section = (ROOT / "docs/python.md").read_text("utf-8").partition("\n## Plugins\n")[2]
    Path("mine.py").write_text(re.search(r"(?s)```python\n(.*?)```", plugins_section)[1])
    assert svcr.train_model(cache=tiny_cache, overrides=short_overrides, plugins="mine.py").metrics[0]["L_small"] > 0


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]

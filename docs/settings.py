"""Regenerate the settings table at the end of train.md from the fields of `Recipe`: `python docs/settings.py`."""

from pathlib import Path

from svcr import Recipe

PAGE_PATH = Path(__file__).with_name("train.md")
TABLE_HEADER = "| Setting | Value | Meaning |\n|---|---|---|\n"


def format_value(value: object) -> str:
    """Return a setting's value as table text."""
    if value is None:
        return "unset"
    if isinstance(value, list):
        return ", ".join(value)
    if isinstance(value, bool):
        return str(value).lower()
    return str(value)


def render_page() -> str:
    """Return the text of train.md with a regenerated settings table."""
    recipes = [Recipe.load(name) for name in ("paper", "plus", "guided")]
    rows = []
    for name, field in Recipe.model_fields.items():
        paper_value, plus_value, guided_value = (format_value(getattr(recipe, name)) for recipe in recipes)
        values = [paper_value]
        if plus_value != paper_value:
            values.append(f"`plus`: {plus_value}")
        if guided_value != plus_value:
            values.append(f"`guided`: {guided_value}")
        description = " ".join(field.description.split()).removesuffix(".")
        rows.append(f"| `{field.alias or name}` | {'; '.join(values)} | {description} |\n")
    text_before_table = PAGE_PATH.read_text("utf-8").partition(TABLE_HEADER)[0]
    return text_before_table + TABLE_HEADER + "".join(rows)


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(), "utf-8")

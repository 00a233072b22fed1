"""A study's tables and notes, formatted for the terminal and written as output files."""

import io
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

import pandas as pd
from tabulate import tabulate

from svcr.ablation.plan import Score
from svcr.ablation.plot import plot_results
from svcr.display import format_spreadsheet_csv, format_table
from svcr.errors import SvcrError
from svcr.evaluation.result import list_caveats
from svcr.files import (
    CorruptFileError,
    check_output_path,
    hash_json,
    read_with_checksum,
    write_atomically,
    write_with_checksum,
)

MARKER_FILE = ".svcr-study"
OUTPUT_FILES = (
    "results.csv",
    "summary.csv",
    "table.csv",
    "table.md",
    "table.tex",
    "differences.md",
    "plot.png",
    "plot.pdf",
)
MAX_DIRECTORY_NAME_LENGTH = 100

Rows = list[dict[str, str]]
TextFormatter = Callable[[str], str]
GREEK_LETTER_NAMES = (
    "alpha beta gamma delta epsilon zeta eta theta kappa lambda mu nu xi pi rho sigma tau phi chi psi omega"
)
LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    # After a row's \\, a bare [ or * would be parsed as its optional argument.
    **{character: f"{{{character}}}" for character in "[]*"},
    **{character: f"${character}$" for character in "<>|"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    **{sign: f"$\\{name}$" for sign, name in zip("±≤≥≠×→", ["pm", "leq", "geq", "neq", "times", "to"], strict=True)},  # noqa: RUF001
    "\N{MINUS SIGN}": "$-$",
    **{
        unicodedata.lookup(f"GREEK SMALL LETTER {name.replace('lambda', 'lamda')}"): f"$\\{name}$"
        for name in GREEK_LETTER_NAMES.split()
    },
}


def build_directory_name(changes: str) -> str:
    """Turn a result of `format_changes` into a valid directory name. A long name is truncated and gets a hash."""
    name = quote(changes.replace(", ", ","), safe="=,+")
    if len(name) <= MAX_DIRECTORY_NAME_LENGTH:
        return name
    return f"{name[:MAX_DIRECTORY_NAME_LENGTH]}-{hash_json(changes)[:8]}"


def claim_output_directory(directory: Path, configuration: list[str], seed_count: int) -> Path:
    """Choose the directory for a study's output files, and write the marker file into it.

    Args:
        directory: The preferred directory.
        configuration: The names of the study's recipe, shared overrides, plugin classes and training splits.
        seed_count: The study's number of seeds.

    Returns:
        `directory`, or a subdirectory if `directory` has the outputs of another `configuration` or of more seeds.

    Raises:
        SvcrError: `directory` has an output file that no study wrote, or is not writable.
    """
    marker_path = directory / MARKER_FILE
    for name in OUTPUT_FILES:
        check_output_path(directory / name, "Choose another --out.", lambda _: marker_path.exists())
    has_outputs = any((directory / name).exists() for name in OUTPUT_FILES)
    with suppress(CorruptFileError):
        previous = read_with_checksum(marker_path)
        if has_outputs and (previous["basis"] != configuration or previous["seeds"] > seed_count):
            added_parts = [part for part in configuration if part not in previous["basis"]]
            if not added_parts and previous["basis"] != configuration:
                added_parts = ["plain"]
            subdirectory = directory / build_directory_name(", ".join([*added_parts, f"seeds={seed_count}"]))
            return claim_output_directory(subdirectory, configuration, seed_count)
    try:
        write_with_checksum(marker_path, {"basis": configuration, "seeds": seed_count})
    except OSError as error:
        raise SvcrError(f"{directory} can't be written: {error.strerror}. Choose another --out.") from None
    return directory


def write_outputs(directory: Path, results: pd.DataFrame, summary: pd.DataFrame, notes: Sequence[str]) -> None:
    """Write each of OUTPUT_FILES into `directory`."""
    notes_text = " ".join(notes)
    write_atomically(directory / "results.csv", format_spreadsheet_csv(results))
    write_atomically(directory / "summary.csv", format_spreadsheet_csv(summary.assign(notes=notes_text)))
    csv_table = pd.DataFrame(_build_accuracy_table(summary, str, str)).assign(notes=notes_text)
    write_atomically(directory / "table.csv", format_spreadsheet_csv(csv_table))
    markdown_table = _build_accuracy_table(summary, _escape_markdown, "**{}**".format)
    write_atomically(directory / "table.md", _format_markdown([markdown_table], notes))
    latex_table = _build_accuracy_table(summary, _escape_latex, "\\textbf{{{}}}".format)
    write_atomically(directory / "table.tex", _format_latex(latex_table, notes))
    difference_tables = list(_build_difference_tables(summary, _escape_markdown))
    write_atomically(directory / "differences.md", _format_markdown(difference_tables, notes))
    figure = plot_results(results, summary, notes)
    for extension in ("png", "pdf"):
        content = io.BytesIO()  # matplotlib's PDF writer doesn't handle a full disk cleanly
        figure.savefig(content, format=extension, dpi=130)
        write_atomically(directory / f"plot.{extension}", content.getvalue())


def format_summary(summary: pd.DataFrame, notes: Sequence[str]) -> str:
    """Return the terminal output: a table of differences for each split, followed by `notes`."""
    return "\n\n".join([*map(format_table, _build_difference_tables(summary, str)), "\n".join(notes)])


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", text)


def _escape_latex(text: str) -> str:
    return text.translate(str.maketrans(LATEX_ESCAPES))


def _format_markdown(tables: Sequence[Rows], notes: Sequence[str]) -> str:
    formatted_tables = [tabulate(rows, "keys", "github", disable_numparse=True) for rows in tables]
    return "\n\n".join([*formatted_tables, "\n".join(f"- {_escape_markdown(note)}" for note in notes)]) + "\n"


def _format_latex(rows: Rows, notes: Sequence[str]) -> str:
    """Return a table environment that needs no LaTeX package."""
    body = tabulate(
        rows, "keys", "latex_raw", disable_numparse=True, colalign=["left"] + ["center"] * (len(rows[0]) - 1)
    )
    caption = _escape_latex(" ".join(" ".join(notes).split()))
    return f"\\begin{{table}}\n\\centering\n{body}\n\\caption{{{caption}}}\n\\end{{table}}\n"


def _build_accuracy_table(summary: pd.DataFrame, escape: TextFormatter, format_bold: TextFormatter) -> Rows:
    """Return a row per variant with a column per split. Every mean that rounds to the split's best is bold."""
    measured = summary[summary["seeds"] > 0]
    best_means = measured.groupby("split")["mean"].max()
    rows = []
    for variant, entries in measured.groupby("variant", sort=False):
        name = " ".join(str(variant).split())
        if entries["equals_baseline"].all():
            name += " (equals the baseline)"
        row = {"variant": escape(name)}
        for entry in entries.itertuples():
            is_best = not entry.failed and f"{entry.mean:.1f}" == f"{best_means[entry.split]:.1f}"
            cell = escape(_format_accuracy(entry))
            row[escape(entry.split)] = format_bold(cell) if is_best else cell
        rows.append(row)
    return rows


def _build_difference_tables(summary: pd.DataFrame, escape: TextFormatter) -> Iterator[Rows]:
    """Yield a table for each split, with each variant's accuracy and its difference from the baseline."""
    for split, entries in summary.groupby("split", sort=False):
        has_one_seed = entries["seeds"].max() == 1
        rows = []
        for entry in entries.itertuples():
            row = {str(split): " ".join(entry.variant.split()), "accuracy": _format_accuracy(entry)}
            if has_one_seed:
                row["difference (95% over images only)"] = _format_difference(
                    entry, entry.images_low, entry.images_high
                )
            else:
                row["difference (95% interval)"] = _format_difference(entry, entry.low, entry.high)
                row["reading"] = _format_significance(entry)
            if entries["published"].notna().any():
                row["published"] = _format_published(entry)
            rows.append({escape(heading): escape(cell) for heading, cell in row.items()})
        yield rows


def _format_accuracy(entry: Any) -> str:
    if entry.failed:
        return f"failed ({entry.failed} of {entry.seeds})"
    if not entry.seeds:
        return "-"
    return f"{entry.mean:.1f}" + (f" ± {entry.sd:.1f}" if entry.seeds > 1 else "")


def _format_difference(entry: Any, low: float, high: float) -> str:
    if entry.equals_baseline:
        return "equals the baseline"
    if pd.isna(entry.difference):
        return "baseline" if entry.variant == entry.baseline else "-"
    return f"{entry.difference:+.1f}" + ("" if pd.isna(low) else f" ({low:+.1f} to {high:+.1f})")


def _format_significance(entry: Any) -> str:
    if pd.isna(entry.low) or entry.equals_baseline:
        return "-"
    if entry.low > 0:
        return "better"
    return "worse" if entry.high < 0 else "within noise"


def _format_published(entry: Any) -> str:
    if pd.isna(entry.published):
        return "-"
    return f"{entry.published:.2f} ({'not comparable' if entry.not_comparable else 'same data and detector'})"


def build_notes(results: pd.DataFrame, summary: pd.DataFrame, scores: Iterable[Score | None]) -> list[str]:
    """Return the sentences shown below the tables: the units, the training splits and any caveats."""
    seed_count = results["seed"].nunique()
    notes = [
        f"Accuracy in percent: mean ± standard deviation of {seed_count} seeds. Intervals cover images and seeds."
        if seed_count > 1
        else "Accuracy in percent, from one seed. Seed noise is unmeasured, so no difference shows a gain.",
        f"Trained on {results['trained_on'].iloc[0]}.",
    ]
    notes += dict.fromkeys(caveat for score in scores if score for caveat in list_caveats(score.summary))
    reasons = [reason for cell in summary["not_comparable"] if cell for reason in cell.split("; ")]
    if reasons:
        notes.append(f"Where published figures are not comparable: {'; '.join(dict.fromkeys(reasons))}.")
    return notes

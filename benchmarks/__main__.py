"""The `python -m benchmarks` command, which prints each section's table as soon as it is measured."""

import dataclasses
import gc
import json
import tempfile
import textwrap
import time
import traceback
from importlib import import_module
from pathlib import Path
from typing import Any

import click
from tabulate import tabulate

from benchmarks.context import BenchmarkContext, SectionResult
from benchmarks.machine import describe_machine
from svcr.cli import PATH_TYPE, device_option, set_option
from svcr.device import choose_device

SECTIONS = ("step", "online", "anchors", "eval", "extract", "zero_shot", "first_answer", "startup", "study", "commands")
EXISTING_DIRECTORY = click.Path(exists=True, file_okay=False, resolve_path=True, path_type=Path)
DEFAULT_WORK_DIRECTORY = Path(tempfile.gettempdir(), "svcr-benchmarks")


@click.command(context_settings={"show_default": True}, epilog=f"Sections: {', '.join(SECTIONS)}.")
@click.argument("sections", nargs=-1, type=click.Choice(SECTIONS), metavar="[SECTION]...")
@click.option(
    "--data",
    "data_directory",
    type=EXISTING_DIRECTORY,
    help="refcoco-mini or its parent directory, for real photographs and sentences.",
)
@click.option("--mini-cache", type=EXISTING_DIRECTORY, help="A cache of real features for `step`. It is only read.")
@click.option(
    "--work", type=PATH_TYPE, default=DEFAULT_WORK_DIRECTORY, help="The directory for generated inputs (5 GB)."
)
@click.option("--quick", is_flag=True, help="A smoke test with tiny models and inputs. Its timings are meaningless.")
@click.option(
    "--tenfold", is_flag=True, help="Also time `startup` and `commands` at ten times the size. Needs 30 GB of disk."
)
@click.option("--json", "json_path", type=PATH_TYPE, help="Also write the results to this JSON file.")
@set_option
@device_option
def main(sections: tuple[str, ...], work: Path, json_path: Path | None, device: str, **options: Any) -> None:
    """Time svcr against its baselines, by default in every section."""
    context = BenchmarkContext(work_directory=work.resolve(), device=choose_device(device), **options)
    report: dict[str, Any] = {"machine": describe_machine(context), "quick": context.quick, "sections": {}}
    click.echo(tabulate(report["machine"].items(), tablefmt="plain"))
    if context.quick:
        click.echo("\nWith --quick, every model and input is tiny despite its label, so the timings are meaningless.")
    failed_sections = []
    for name in sections or SECTIONS:
        start_time = time.perf_counter()
        try:
            result = import_module(f"benchmarks.sections.{name}").run_section(context)
        except Exception:  # report it, and continue with the other sections
            result = SectionResult([], [traceback.format_exc()], failed=True)
        seconds = time.perf_counter() - start_time
        click.echo(f"\n== {name} ({seconds:.0f} s) ==\n{format_result(result)}")
        if result.failed:
            failed_sections.append(name)
        report["sections"][name] = dataclasses.asdict(result) | {"seconds": seconds}
        if json_path:
            json_path.write_text(json.dumps(report, indent=2))
        gc.collect()
    if failed_sections:
        raise click.ClickException(f"These sections failed: {', '.join(failed_sections)}.")


def format_result(result: SectionResult) -> str:
    """Return a section's table and notes as text."""
    rows = [{name: _format_cell(value) for name, value in row.items()} for row in result.rows]
    lines = [tabulate(rows, "keys", missingval="-", disable_numparse=True), ""] if rows else []
    lines += [note if "\n" in note else textwrap.fill(note, 120) for note in result.notes]
    return "\n".join(lines)


def _format_cell(value: object) -> object:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return value


if __name__ == "__main__":
    main()

"""Formatting of results as terminal tables and CSV."""

from collections.abc import Mapping, Sequence
from typing import Any

from tabulate import tabulate

FORMULA_PREFIXES = "=+-@"  # a spreadsheet evaluates a cell that starts with one of these


def format_table(rows: Sequence[Mapping[str, object]]) -> str:
    """Format `rows` as an aligned text table with one column for each key."""
    # Stop tabulate from parsing strings, such as a row named 1e-4, as numbers.
    columns = list(dict.fromkeys(column for row in rows for column in row))
    text_column_indices = [
        index for index, column in enumerate(columns) if any(isinstance(row.get(column), str) for row in rows)
    ]
    return tabulate(
        rows, headers="keys", floatfmt=".1f", intfmt=",", missingval="-", disable_numparse=text_column_indices
    )


def format_megabytes(byte_count: int) -> str:
    """Format `byte_count` in decimal megabytes, such as "1,234.5 MB"."""
    return f"{byte_count / 1e6:,.1f} MB"


def format_spreadsheet_csv(table: Any) -> str:
    """Format the data frame `table` as CSV, escaping formula-like text with a leading apostrophe."""

    def escape_formula(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(tuple(FORMULA_PREFIXES)) else cell

    text_columns = table.select_dtypes(["object", "string"]).map(escape_formula)
    return table.assign(**text_columns).rename(columns=escape_formula).to_csv(index=False)

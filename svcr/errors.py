"""The exception for user errors, and formatting for its messages."""

from collections.abc import Sequence


class SvcrError(Exception):
    """An error that the user can fix. The message gives the cause and the next step."""


def format_count(count: int, noun: str) -> str:
    """Format `count` with a regular `noun` in its singular or plural, such as "1 image" or "1,200 images"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_list(items: Sequence[object], max_items: int = 20) -> str:
    """Format the first `max_items` of `items` as indented lines, followed by a count of the omitted items."""
    lines = [f"  {item}" for item in items[:max_items]]
    if len(items) > max_items:
        lines.append(f"  ... and {len(items) - max_items:,} more")
    return "\n".join(lines)

"""The figure of a study's results."""

import textwrap
from collections.abc import Sequence

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

PRIMARY_COLOUR = "#1f5f9f"
MUTED_COLOUR = "#8a8a8a"
FAILURE_COLOUR = "#b3261e"


def plot_results(results: pd.DataFrame, summary: pd.DataFrame, notes: Sequence[str]) -> Figure:
    """Plot two panels per split: the accuracy of every seed, and each variant's difference from the baseline.

    Args:
        results: The table from `build_trial_table`.
        summary: The table from `build_summary_table`.
        notes: The sentences of the caption.
    """
    splits = summary[summary["seeds"] > 0].groupby("split", sort=False)
    height = len(splits) * (1.1 + 0.34 * results["variant"].nunique())
    caption = textwrap.wrap(" ".join(notes), 170)
    figure = Figure(figsize=(10, height + 0.13 * len(caption)), layout="constrained")
    figure.supxlabel("\n".join(caption), fontsize=7, color=MUTED_COLOUR, parse_math=False)
    panels = figure.subplots(len(splits), 2, sharey=True, squeeze=False)
    for (accuracy_axes, difference_axes), (split, split_summary) in zip(panels, splits, strict=True):
        split_summary = split_summary.reset_index(drop=True)
        _plot_accuracies(accuracy_axes, split_summary, results[results["split"] == split])
        _plot_differences(difference_axes, split_summary)
        accuracy_axes.set_title(str(split), loc="left", fontweight="bold", parse_math=False)
        labels = [textwrap.fill(name, 45) for name in split_summary["variant"]]
        accuracy_axes.set_yticks(split_summary.index, labels, parse_math=False)
        accuracy_axes.set_ylim(len(split_summary) - 0.5, -0.5)
        for axes in (accuracy_axes, difference_axes):
            axes.spines[["top", "right"]].set_visible(False)
            axes.grid(axis="y", color="#ececec")
    return figure


def _plot_accuracies(axes: Axes, summary: pd.DataFrame, results: pd.DataFrame) -> None:
    y_by_variant = {variant: y for y, variant in enumerate(summary["variant"])}
    axes.plot(results["accuracy"], results["variant"].map(y_by_variant), "o", color=MUTED_COLOUR, fillstyle="none")
    axes.plot(summary["mean"], summary.index, "|", color=PRIMARY_COLOUR, markersize=14, markeredgewidth=2.5)
    axes.set_xlabel("accuracy, %: each seed, and their mean")


def _plot_differences(axes: Axes, summary: pd.DataFrame) -> None:
    axes.axvline(0, color=MUTED_COLOUR, linewidth=1)
    axes.hlines(summary.index, summary["low"], summary["high"], color=PRIMARY_COLOUR, linewidth=1.2)
    axes.hlines(
        summary.index, summary["images_low"], summary["images_high"], color=PRIMARY_COLOUR, linewidth=4, alpha=0.45
    )
    axes.plot(summary["difference"], summary.index, "o", color=PRIMARY_COLOUR)
    for y, row in enumerate(summary.itertuples()):
        if row.failed:
            axes.text(0, y, f" failed ({row.failed} of {row.seeds})", color=FAILURE_COLOUR, va="center")
        elif row.variant == row.baseline:
            axes.text(0, y, " baseline", color=MUTED_COLOUR, va="center")
    label_suffix = ", and seeds too (thin)" if summary["seeds"].max() > 1 else " only"
    axes.set_xlabel(f"difference from the baseline, points\n95% interval over images (thick){label_suffix}")

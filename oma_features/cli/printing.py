"""Results as text."""

from pathlib import Path
from typing import Any

SHOWN = 10  # Images left out; summary.json has all.


def scene_text(folder: Path, summary: dict[str, Any]) -> str:
    from oma_features.pipelines.outputs import report_path

    counts, left_out = summary["counts"], summary["left_out"]
    lines = [f"Posed {counts['posed']} of {counts['images']} images in {summary['seconds']['total']:.1f} s."]
    lines += [
        f"  {folder / 'sparse' / str(number)}: {model['images']} images, {model['points']} points, "
        f"{model['mean_reprojection_error_px']:.2f} px mean error"
        for number, model in enumerate(summary["models"])
    ]
    lines += [f"  Left out {name}: {reason}" for name, reason in list(left_out.items())[:SHOWN]]
    if len(left_out) > SHOWN:
        lines.append(f"  And {len(left_out) - SHOWN} more: see {folder / 'summary.json'}")
    return "\n".join([*lines, f"The result is in {folder.resolve()}; open {report_path(folder).name} to see it."])


def matches_text(summary: dict[str, Any]) -> str:
    counts = summary["counts"]
    return f"{counts['tracks']} tracks from {counts['verified_pairs']} verified pairs are in {summary['out']}"


def models_table(models: list[dict[str, Any]]) -> str:
    rows = [["Name", "Kind", "Trained by", "Licence", "Weights"]] + [
        [
            model["name"] + (" (default)" if model["default"] and "." in model["name"] else ""),
            model["kind"],
            model["trained_by"],
            model["licence"],
            "none" if not model["sources"] else "in the package" if model["offline"] else "download",
        ]
        for model in models
    ]
    return aligned(rows)


def aligned(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

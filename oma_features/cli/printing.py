"""Results as text."""

from pathlib import Path
from typing import Any

SHOWN = 10  # Images left out; summary.json has all.


def scene_text(folder: Path, summary: dict[str, Any]) -> str:
    counts, left_out = summary["counts"], summary["left_out"]
    lines = [f"Posed {counts['posed']} of {counts['images']} images in {summary['seconds']['total']:.1f} s."]
    if video := summary.get("video"):
        others = ", ".join(f"{each['count']} {reason}" for reason, each in video["passed_over"].items())
        lines.insert(0, f"Kept {counts['images']} of {video['frames']} frames{others and '; passed over '}{others}.")
    lines += [
        f"  {folder / 'sparse' / str(number)}: {model['images']} images, {model['points']} points, "
        f"{model['mean_reprojection_error_px']:.2f} px mean error"
        for number, model in enumerate(summary["models"])
    ]
    lines += [f"  Left out {name}: {reason}" for name, reason in list(left_out.items())[:SHOWN]]
    if len(left_out) > SHOWN:
        lines.append(f"  And {len(left_out) - SHOWN} more: see {folder / 'summary.json'}")
    return "\n".join([*lines, result_text(folder)])


def matches_text(summary: dict[str, Any]) -> str:
    counts = summary["counts"]
    return f"{counts['tracks']} tracks from {counts['verified_pairs']} verified pairs are in {summary['out']}"


def scan_text(folder: Path, summary: dict[str, Any]) -> str:
    counts = summary["counts"]
    lines = [
        f"Posed {counts['posed']} of {counts['frames']} frames from {counts['keyframes']} keyframes, and found "
        f"{counts['points']} points, in {summary['seconds']['total']:.1f} s."
    ]
    if lost := summary["lost_frames"]:
        from oma_features.core.video import runs_of

        runs = runs_of(lost)
        listed = ", ".join(runs[:SHOWN])
        lines.append(f"The object was not seen in the frames {listed}{' and more' * (len(runs) > SHOWN)}.")
    if not summary["good"]:
        lines.append("This is not a good scan: do not rely on it.")
    return "\n".join([*lines, result_text(folder)])


def result_text(folder: Path) -> str:
    from oma_features.pipelines.outputs import report_path

    return f"The result is in {folder.resolve()}; open {report_path(folder).name} to see it."


def located_text(poses: dict[str, Any]) -> str:
    def text(pose: dict[str, Any]) -> str:
        rows = "; ".join(" ".join(f"{value:.5g}" for value in row) for row in pose["cam_from_object"])
        return f"{pose['inliers']} inliers, cam_from_object [{rows}]"

    return "\n".join(f"{name}: {text(pose) if pose else 'not found'}" for name, pose in poses.items())


def models_table(models: list[dict[str, Any]]) -> str:
    rows = [["Name", "Kind", "Trained by", "Licence", "Weights"]] + [
        [
            model["name"] + (" (default)" if model["default"] and "." in model["name"] else ""),
            model["kind"],
            model["trained_by"],
            model["licence"],
            ("none" if not model["sources"] else "in the package" if model["offline"] else "download")
            + ", on a download" * model["borrows"],
        ]
        for model in models
    ]
    return aligned(rows)


def aligned(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

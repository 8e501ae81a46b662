"""Gathering what a job's folder holds into the page."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from string import Template
from typing import Any

import numpy as np

from oma_features.colmap.inspection import points_of, read_view_graph, reprojection_errors
from oma_features.colmap.native import quiet_colmap
from oma_features.colmap.reading import read_model
from oma_features.core.files import atomic, read_text
from oma_features.core.images import Picture
from oma_features.core.parallel import run_all
from oma_features.core.photos import Photo
from oma_features.formats.ply import read_cloud
from oma_features.viz.report.advice import Finding, Shot, scene_findings
from oma_features.viz.report.cloud import view_of
from oma_features.viz.report.pictures import Album, spread

# These keep the file under 15 MB, and the page smooth.
MAX_POINTS, MAX_EDGES, MAX_THUMBNAILS = 300_000, 10_000, 48
ERRORS_AN_IMAGE = 200
POOR_FIT_PX = 1.0  # At the working size.
SCRIPTS = ("common.js", "viewer.js", "charts.js", "page.js")
SHOWN = ("generator", "version", "job", "good", "counts", "models", "loop_closures", "seconds", "mapper", "intrinsics")

Pairs = dict[tuple[str, str], int]  # Inlier counts.


def write_report(folder: Path, photos: Sequence[Photo], read: Callable[[Photo, int], Picture] = Photo.picture) -> None:
    """Add `report.html` to a folder that holds all other results of a reconstruction or an object scan."""
    with quiet_colmap():
        content = gather(folder, Album(folder, photos, read))
    here = Path(__file__).parent
    page = Template(read_text(here / "page.html")).substitute(
        style=read_text(here / "page.css"),
        script="\n".join(read_text(here / name) for name in SCRIPTS),
        # Without "<", no file name can end the element that holds the data.
        data=json.dumps(content, separators=(",", ":"), default=vars).replace("<", "\\u003c"),
    )
    with atomic(folder / "report.html") as scratch:
        scratch.write_text(page, encoding="utf-8")


def gather(folder: Path, album: Album) -> dict[str, Any]:
    summary, poses = (json.loads(read_text(folder / name)) for name in ("summary.json", "poses.json"))
    models = [read_model(folder / "sparse" / str(number)) for number in range(len(summary["models"]))]
    summary["left_out"] = {name: album.without_folder(why, name) for name, why in summary["left_out"].items()}
    names, pairs = read_view_graph(folder / "database.db")
    errors: dict[str, np.ndarray] = {}
    for model in models:
        errors = reprojection_errors(model, ERRORS_AN_IMAGE) | errors  # As in poses.json, the larger model counts.
    # A model that was built on may hold images whose files are gone.
    errors = {name: each for name, each in errors.items() if name in poses}
    shots = list_shots(summary, [*filter(album.has, names)], poses, pairs, errors)
    position = {shot.name: number for number, shot in enumerate(shots)}

    if is_scan(summary):
        findings = [Finding(problem) for problem in summary["problems"]]
    else:
        findings = scene_findings(shots, [model["images"] for model in summary["models"]], summary.get("hinges", ()))

    clouds = [read_cloud(folder / "points.ply"), *map(points_of, models[1:])]
    total, views = sum(len(xyz) for xyz, _ in clouds), []
    for number, (xyz, rgb) in enumerate(clouds):
        if own := {i: poses[shot.name] for i, shot in enumerate(shots) if shot.model == number}:
            views.append(view_of(xyz, rgb, own, MAX_POINTS * len(xyz) // max(total, 1)) | {"model": number})

    shown = choose_thumbnails([shot for shot in shots if album.has(shot.name)])
    thumbnails = dict(zip(shown, run_all(album.thumbnail, shown, "", False), strict=True))
    loops = [(summary["frames"][i], summary["frames"][j]) for i, j in summary.get("loop_closures", ())]
    samples = choose_samples({pair: count for pair, count in pairs.items() if all(map(album.has, pair))}, loops)
    return {
        "summary": shareable(summary),
        "images": [vars(shot) | thumbnails.get(shot.name, {}) for shot in shots],
        "findings": findings,
        "views": views,
        "pairs": len(pairs),
        "edges": [[position[a], position[b], pairs[a, b]] for a, b in strongest(pairs)],
        "errors": histogram(np.concatenate([[], *errors.values()])),
        "errors_an_image": ERRORS_AN_IMAGE,
        "samples": [{"title": title, "inliers": pairs[pair], "sides": album.sample(pair)} for pair, title in samples],
    }


def shareable(summary: dict[str, Any]) -> dict[str, Any]:
    """What the page shows of the summary. People pass the page on, so it names none of their folders."""
    settings = {key: Path(v).name if isinstance(v, str) else v for key, v in summary["settings"].items()}
    makers = {role: {k: each[k] for k in ("name", "trained_by")} for role, each in summary["checkpoints"].items()}
    return {key: summary[key] for key in SHOWN if key in summary} | {"settings": settings, "checkpoints": makers}


def is_scan(summary: dict[str, Any]) -> bool:
    return summary.get("job") == "object"


def list_shots(
    summary: dict[str, Any], matched: list[str], poses: dict[str, Any], pairs: Pairs, errors: dict[str, np.ndarray]
) -> list[Shot]:
    """Every image of the job, in order. `matched` are the readable ones in the database."""
    frames = summary.get("frames", [])
    readable, partners = {*frames, *matched}, Counter(name for pair in pairs for name in pair)
    keyframes, lost = ({frames[i] for i in summary.get(key, ())} for key in ("keyframes", "lost_frames"))
    shots = []
    for name in dict.fromkeys([*frames, *matched, *summary["left_out"]]):
        pose, error = poses.get(name, {}), round(float(np.median(errors[name])), 3) if name in errors else None
        if pose:
            status = "posed" if pose["measured"] else "interpolated"
        else:
            status = "lost" if name in lost else "left out" if name in readable else "unreadable"
        shots.append(
            Shot(
                name,
                status,
                reason=summary["left_out"].get(name),
                model=pose.get("model"),
                time_s=pose.get("time_s"),
                points=pose.get("inliers", 0),
                error_px=error,
                poor_fit=error is not None and error > POOR_FIT_PX * zoom_of(pose, summary["settings"]),
                pairs=partners[name],
                keyframe=name in keyframes,
            )
        )
    return shots


def zoom_of(pose: dict[str, Any], settings: dict[str, Any]) -> float:
    """Image pixels to a working pixel, for a principal point near the middle."""
    return max(1, 2 * max(pose["K"][0][2], pose["K"][1][2]) / (settings.get("max_size") or float("inf")))


def choose_thumbnails(shots: Sequence[Shot]) -> list[str]:
    """Some of the images that failed, then keyframes, then any."""
    failed = [shot.name for shot in shots if shot.model is None or shot.poor_fit]
    chosen = spread(failed, MAX_THUMBNAILS // 4)
    for group in ([shot for shot in shots if shot.keyframe], shots):
        chosen += spread([shot.name for shot in group if shot.name not in chosen], MAX_THUMBNAILS - len(chosen))
    return chosen


def choose_samples(pairs: Pairs, loops: Sequence[tuple[str, str]]) -> list[tuple[tuple[str, str], str]]:
    ranked = sorted(pairs, key=lambda pair: -pairs[pair])
    if not ranked:
        return []
    chosen = {ranked[len(ranked) // 2]: "Typical pair"}
    titles = [(ranked[0], "Strongest pair"), (ranked[-1], "Weakest pair")]
    closures = {*map(frozenset, loops)}
    titles += [(pair, "Loop closure") for pair in ranked if frozenset(pair) in closures][:1]
    return list((chosen | dict(titles)).items())


def strongest(pairs: Pairs) -> list[tuple[str, str]]:
    """Up to `MAX_EDGES` pairs: every image's best, then every image's second best, and so on."""
    taken, rank = Counter[str](), {}
    for pair in sorted(pairs, key=lambda pair: -pairs[pair]):
        rank[pair] = min(taken[pair[0]], taken[pair[1]])
        taken.update(pair)
    return sorted(rank, key=rank.__getitem__)[:MAX_EDGES]


def histogram(errors: np.ndarray) -> dict[str, Any] | None:
    """The last bin also holds all larger errors."""
    if not len(errors):
        return None
    median, high = np.quantile(errors, [0.5, 0.95]).tolist()
    end = next(step * 10.0**power for power in range(-1, 99) for step in (1, 2, 4) if step * 10.0**power >= high)
    counts, _ = np.histogram(errors.clip(0, end), 40, (0, end))
    return {"counts": counts.tolist(), "end": end, "median": median, "high": high}

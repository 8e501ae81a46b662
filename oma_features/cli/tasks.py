"""`oma track`, and the evaluations of pose, tracking, transfer and equivariance."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

import oma_features as oma
from oma_features.cli.evaluate import task
from oma_features.cli.options import Json, report, with_shared_options

if TYPE_CHECKING:  # Typer sees a list, and `task` calls the command with one of its values at a time.
    Descriptors = str | None
else:
    Descriptors = Annotated[list[str] | None, Option(metavar="MODEL", help="By default dinov2. Repeat to compare.")]


@with_shared_options
def track(
    video: Annotated[Path, Argument(help="A video, or a folder of frames.")],
    points: Annotated[Path, Option(metavar="FILE", help="A point a line: 'x y' in the first frame, or 'frame x y'.")],
    out: Annotated[Path, Option(metavar="FILE.csv", help="Where the tracks go.")] = Path("tracks.csv"),
    plot: Annotated[Path | None, Option(metavar="FILE.png", help="Draw the tracks into this picture.")] = None,
    descriptor: Annotated[str | None, Option(metavar="MODEL", help="By default dinov2.")] = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Follow points through a video, and say when they are hidden."""
    summary = oma.track_file(video, points, out, descriptor, plot=plot, **options)
    text = f"{summary['points']} points in {summary['frames']} frames, {summary['visible']:.0%} visible, are in {out}"
    report(summary, text, as_json)


@task
def pose(
    data: Annotated[Path, Argument(help="OnePose-LowTex, or YCB-Video in BOP's layout.")],
    descriptor: Descriptors = None,
    views: Annotated[int, Option(metavar="N", help="BOP: the views to render of each mesh.")] = 96,
    **options: Any,
) -> dict[str, Any]:
    """Score the poses of objects that are known from stored views."""
    return oma.evaluate_pose(data, descriptor, views=views, **options)


@task
def tracking(
    data: Annotated[Path, Argument(help="A TAP-Vid pickle, or a folder of them.")],
    descriptor: Descriptors = None,
    queries: Annotated[str, Option(metavar="HOW", help="strided or first.")] = "strided",
    full_size: Annotated[bool, Option("--full-size", help="Track in the stored frames, not in 256×256.")] = False,
    **options: Any,
) -> dict[str, Any]:
    """Score point tracks and their occlusions."""
    return oma.evaluate_tracking(data, descriptor, queries=queries, full_size=full_size, **options)


@task
def transfer(
    data: Annotated[Path, Argument(help="The folder PF-dataset-PASCAL.")],
    descriptor: Descriptors = None,
    pairs: Annotated[Path | None, Option(metavar="FILE.csv", help="The list of pairs, if not the test list.")] = None,
    **options: Any,
) -> dict[str, Any]:
    """Score keypoints carried between objects of one kind."""
    return oma.evaluate_transfer(data, descriptor, pairs=pairs, **options)


@task
def equivariance(
    data: Annotated[Path, Argument(help="A mesh or a posed video's folder, or a folder of either.")],
    descriptor: Descriptors = None,
    views: Annotated[int, Option(metavar="N", help="The views to render of each mesh.")] = 42,
    **options: Any,
) -> dict[str, Any]:
    """Score how well descriptors find the same point of an object from another side."""
    return oma.evaluate_equivariance(data, descriptor, views=views, **options)

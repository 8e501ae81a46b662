"""`oma evaluate`: a command for each task, each able to compare several models."""

from collections.abc import Callable
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

import oma_features as oma
from oma_features.cli.options import SHARED, Json, Masks, Pairs, StoreFile, report, with_options
from oma_features.cli.printing import aligned

evaluate = typer.Typer(no_args_is_help=True, help="Score one pipeline against the truth, or compare several.")

REPEATABLE = {
    "preset": Annotated[list[str] | None, Option(metavar="NAME", help="fast, balanced or best. Repeat to compare.")],
    "settings": Annotated[list[Path] | None, Option(metavar="FILE", help="Options in a file. Repeat to compare.")],
    "extractor": Annotated[list[str] | None, Option(metavar="MODEL", help="From `oma models`. Repeat to compare.")],
    "matcher": Annotated[list[str] | None, Option(metavar="MODEL", help="By default nearest. Repeat to compare.")],
}
Out = Annotated[Path | None, Option(metavar="DIR", help="Where the table, the plot and the JSON go.")]
STEREO_DATA = "Scenes with images/ and a COLMAP model, a list of calibrated pairs, or the IMC layout."
Protocol = Annotated[str | None, Option(metavar="NAME", help="exact, calibrated or imc. By default, by the layout.")]
Estimator = Annotated[
    str | None, Option(metavar="NAME", help="poselib, opencv, degensac or degensac-8pt. By default the protocol's.")
]
Subset = Annotated[str, Option(metavar="NAME", help="Of IMC's scenes: all, val or test.")]
Images = Annotated[Path | None, Option(metavar="DIR", help="The images of a list of pairs, if not beside it.")]

if TYPE_CHECKING:  # Typer sees a list, and `task` calls the command with one of its values at a time.
    Models = Path | None
else:
    Models = Annotated[
        list[Path] | None,
        Option(metavar="DIR", help="A COLMAP model to score, in place of a new scan. Repeat to compare."),
    ]


def task(command: Callable[..., dict[str, Any]]) -> Callable[..., dict[str, Any]]:
    """Add `oma evaluate NAME` for a function `NAME(data, ..., **options)` that returns one model's scores.

    The command gets the shared options, `--out` and `--json`. The function is called for each combination of the
    values of list options, with one value of each. If it has a parameter `store`, the calls share one.
    """

    def run(data: Path, out: Path | None, as_json: bool, **options: Any) -> None:
        lists = {name: options.pop(name) for name in list(options) if isinstance(options[name], list | tuple)}
        lists = {name: values for name, values in lists.items() if values}
        models = [dict(zip(lists, values, strict=True)) for values in product(*lists.values())]
        comparison = oma.compare(command, data, models, out=out, **options)
        result = comparison.record() if len(models) > 1 else next(iter(comparison.results.values()))
        report(result, aligned(comparison.rows()), as_json)

    evaluate.command()(with_options(command, {"out": Out, "as_json": Json} | SHARED | REPEATABLE, run))
    return command


@task
def stereo(
    data: Annotated[Path, Argument(help=STEREO_DATA)],
    protocol: Protocol = None,
    estimator: Estimator = None,
    threshold_px: Annotated[float | None, Option(metavar="PX", help="The estimator's inlier threshold.")] = None,
    subset: Subset = "all",
    pairs: Pairs = "exhaustive",
    masks: Masks = None,
    images: Images = None,
    store: StoreFile = None,
    **options: Any,
) -> dict[str, Any]:
    """Score the poses that pairs of images give."""
    options |= {"protocol": protocol, "estimator": estimator, "threshold_px": threshold_px, "subset": subset}
    return oma.evaluate_stereo(data, pairs=pairs, masks=masks, images=images, store=store, **options)


@task
def multiview(
    data: Annotated[Path, Argument(help="Scenes with images/ and a COLMAP model, or in the IMC layout.")],
    subset: Subset = "all",
    bags: Annotated[int | None, Option(metavar="N", help="The most bags of each size in a scene.")] = None,
    masks: Masks = None,
    store: StoreFile = None,
    **options: Any,
) -> dict[str, Any]:
    """Score the poses that COLMAP finds for small bags of images, as IMC 2021 does."""
    return oma.evaluate_multiview(data, subset=subset, bags=bags, masks=masks, store=store, **options)


@task
def homography(
    data: Annotated[Path, Argument(help="A sequence of HPatches or the Oxford set, or a folder of them.")],
    all_sequences: Annotated[bool, Option("--all-sequences", help="Keep HPatches' eight large sequences.")] = False,
    store: StoreFile = None,
    **options: Any,
) -> dict[str, Any]:
    """Score keypoints, descriptors and matches against true homographies."""
    return oma.evaluate_homography(data, all_sequences=all_sequences, store=store, **options)


@task
def object(  # noqa: A001
    data: Annotated[Path, Argument(help="A BOP onboarding sequence, NAVI set or rendered video, or a folder of them.")],
    model: Models = None,
    cloud: Annotated[Path | None, Option(metavar="FILE.ply", help="Points to score in place of the model's.")] = None,
    masks: Annotated[Path | None, Option(metavar="DIR", help="Masks to score, named like the frames.")] = None,
    protocol: Annotated[str | None, Option(metavar="NAME", help="exact or oma. By default, by the layout.")] = None,
    every: Annotated[int, Option(metavar="N", help="Score only every Nth frame.")] = 1,
    scans: Annotated[Path | None, Option(metavar="DIR", help="Keep the new scans here.")] = None,
    **options: Any,
) -> dict[str, Any]:
    """Score the poses, cloud and masks of an object's scan."""
    options |= {"cloud": cloud, "masks": masks, "protocol": protocol, "every": every, "scans": scans}
    return oma.evaluate_object(data, model, **options)

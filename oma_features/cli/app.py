"""The commands. Each calls its Python twin, which is imported only then, so that `oma --help` answers at once."""

import atexit
import gc
import logging
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import oma_features as oma
from oma_features.cli.challenge import challenge
from oma_features.cli.colmap import colmap
from oma_features.cli.ending import explaining_errors, stopping_on_signals
from oma_features.cli.evaluate import evaluate
from oma_features.cli.export import export
from oma_features.cli.options import (
    CameraModel,
    Device,
    Intrinsics,
    Json,
    Masks,
    Pairs,
    Seed,
    SingleCamera,
    Threads,
    Weights,
    report,
    with_shared_options,
)
from oma_features.cli.printing import models_table, scan_text, scene_text
from oma_features.cli.scans import locate, scan_object
from oma_features.cli.tasks import track
from oma_features.cli.tune import tune

app = typer.Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
app.add_typer(evaluate, name="evaluate")
app.command()(tune)
app.add_typer(challenge)
app.add_typer(colmap, name="colmap")
app.add_typer(export, name="export")


def show_version(asked: bool) -> None:
    if asked:
        typer.echo(oma.__version__)
        raise typer.Exit


@app.callback()
def about(_: Annotated[bool, Option("--version", callback=show_version, help="Print the version.")] = False) -> None:
    """Match images, and turn photos into 3D models."""


@app.command()
@with_shared_options
def demo(
    out: Annotated[Path, Option(metavar="DIR", help="Where the views and their model go.")] = Path("oma-demo"),
    as_json: Json = False,
    **options: Any,
) -> None:
    """Render a small scene and reconstruct it. Then film an object in a hand, and scan it."""
    verdict = "The poses are {:.3f}° from the truth (median over pairs)."
    scene, error_deg = oma.demo(out, **options)
    result = scene.summary | {"median_pose_error_deg": error_deg, "object": None}
    lines = [scene_text(scene.folder, scene.summary), verdict.format(error_deg), ""]
    try:
        scan, error_deg = oma.demo_object(out / "object", **options | {"matcher": None, "ratio": None})
    except oma.WeightsError as error:
        lines.append(f"The object scan was left out, since it needs what `oma fetch sam2 dense` gets. {error}")
    else:
        result["object"] = scan.summary | {"median_pose_error_deg": error_deg}
        lines += [scan_text(scan.folder, scan.summary), verdict.format(error_deg)]
    report(result, "\n".join(lines), as_json)


@app.command()
@with_shared_options
def reconstruct(
    images: Annotated[Path, Argument(metavar="IMAGES|VIDEO", help="A folder of photos, or a video.")],
    out: Annotated[Path, Option(metavar="DIR", help="Where the model goes. A rerun reuses the work in it.")],
    intrinsics: Intrinsics = None,
    masks: Masks = None,
    camera_model: CameraModel = None,
    single_camera: SingleCamera = None,
    pairs: Pairs = "auto",
    mapper: Annotated[str, Option(metavar="NAME", help="auto, incremental or global.")] = "auto",
    hloc: Annotated[
        tuple[Path, Path] | None, Option(metavar="FEATURES MATCHES", help="Start from these two files of hloc's.")
    ] = None,
    every: Annotated[
        int | None, Option(metavar="N", help="Take every Nth frame of a video, in place of sharp, distinct ones.")
    ] = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Turn a folder of photos, or a video, into a COLMAP model."""
    cameras: dict[str, Any] = {"intrinsics": intrinsics, "camera_model": camera_model, "single_camera": single_camera}
    options |= {"masks": masks, "pairs": pairs, "mapper": mapper, "hloc": hloc, "every": every}
    scene = oma.reconstruct(images, out, **cameras, **options)
    report(scene.summary, scene_text(scene.folder, scene.summary), as_json)


@app.command()
@with_shared_options
def extract(
    images: Annotated[Path, Argument(help="A folder of images, or one image.")],
    out: Annotated[Path, Option(metavar="FILE.h5", help="Where the features go.")],
    masks: Masks = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Write keypoints and descriptors to an HDF5 file."""
    summary = oma.extract_folder(images, out, masks=masks, **options)
    report(
        summary, f"{sum(summary['keypoints'].values())} keypoints of {summary['images']} images are in {out}", as_json
    )


@app.command()
@with_shared_options
def match(
    first: Annotated[Path, Argument(metavar="A|IMAGES", help="An image, or a folder of images.")],
    second: Annotated[Path | None, Argument(metavar="[B]", help="The image to match A with.")] = None,
    out: Annotated[Path | None, Option(metavar="FILE.h5", help="Where the matches go.")] = None,
    plot: Annotated[Path | None, Option(metavar="FILE", help="A and B: draw the matches into this picture.")] = None,
    mask0: Annotated[Path | None, Option(metavar="FILE", help="A's mask.")] = None,
    mask1: Annotated[Path | None, Option(metavar="FILE", help="B's mask.")] = None,
    threshold_px: Annotated[float | None, Option(metavar="PX", help="A and B: the inlier threshold.")] = None,
    pairs: Pairs = "auto",
    masks: Masks = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Match two images, or pairs of a folder's images."""
    if second is None:
        if out is None or plot or mask0 or mask1 or first.is_file():
            raise oma.InputError("Give two images (with --plot, --mask0 and --mask1 if wanted), or a folder and --out")
        summary = oma.match_folder(first, out, pairs=pairs, masks=masks, **options)
        report(summary, f"{summary['matches']} matches of {summary['pairs']} pairs are in {out}", as_json)
        return
    if masks or pairs != "auto":
        raise oma.InputError("--pairs and --masks go with a folder: two images take --mask0 and --mask1")
    from oma_features.pipelines.matching import match_files

    summary = match_files(
        first, second, out=out, plot=plot, mask0=mask0, mask1=mask1, threshold_px=threshold_px, **options
    )
    fit = f"{summary['inliers']} fit one {summary['geometry']} matrix" if summary["geometry"] else "no geometry fits"
    report(summary, f"{summary['matches']} matches; {fit}", as_json)


app.command("object")(scan_object)
app.command()(locate)
app.command()(track)


@app.command()
def train(
    recipe: Annotated[str, Argument(help="A TOML file, or a shipped recipe such as lanet.oma.")],
    out: Annotated[Path, Option(metavar="DIR", help="Where the weights go. The same command goes on from there.")],
    data: Annotated[Path | None, Option(metavar="DIR", help="A folder of photos, if the recipe reads any.")] = None,
    start_from: Annotated[str | None, Option(metavar="MODEL", help="Weights to fine-tune.")] = None,
    extractor: Annotated[str | None, Option(metavar="MODEL", help="The one that a matcher is trained for.")] = None,
    steps: Annotated[int | None, Option(metavar="N", help="In place of the recipe's.")] = None,
    weights: Weights = None,
    device: Device = None,
    threads: Threads = None,
    seed: Seed = None,
    as_json: Json = False,
) -> None:
    """Train or fine-tune a model."""
    from oma_features.training.team import own_rank

    machine: dict[str, Any] = {"weights": weights, "device": device or "auto", "threads": threads, "seed": seed or 0}
    run = oma.train(recipe, data, out, start_from=start_from, extractor=extractor, steps=steps, **machine)
    text = f"The best weights, of step {run.best_step} with a held-back score of {run.best_score:.4f}, are in {out}"
    if own_rank() == 0:
        report(vars(run) | {"folder": str(out)}, text, as_json)


@app.command()
def models(pattern: Annotated[str, Argument(help="Such as 'lanet*'.")] = "*", as_json: Json = False) -> None:
    """List the models, who trained them and their licences."""
    from oma_features.zoo.registry import describe_models

    if not (rows := describe_models(pattern)):
        raise oma.InputError(f"No model's name fits {pattern!r}: `oma models` lists all")
    report(rows, models_table(rows), as_json)


@app.command()
def fetch(
    names: Annotated[list[str], Argument(metavar="NAME...", help="Names from `oma models`.")],
    to: Annotated[Path, Option(metavar="DIR", help="The folder to give as --weights later.")],
    as_json: Json = False,
) -> None:
    """Download weights into a folder, for use offline."""
    paths = [str(path) for path in oma.fetch(*names, to=to)]
    report(paths, "\n".join(paths) or "These models have no weights to fetch", as_json)


def main() -> None:
    atexit.register(gc.freeze)  # Spares the interpreter its last searches for garbage.
    log = logging.getLogger(oma.__name__)
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    with explaining_errors("".join(sys.argv[1:2])), stopping_on_signals():
        app(prog_name="oma")

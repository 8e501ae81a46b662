"""`oma colmap`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import oma_features as oma
from oma_features.cli.options import (
    CameraModel,
    Intrinsics,
    Json,
    Masks,
    Pairs,
    SingleCamera,
    report,
    with_shared_options,
)
from oma_features.cli.printing import matches_text, scene_text

colmap = typer.Typer(no_args_is_help=True, help="Work on your own COLMAP database or model.")

Model = Annotated[Path, Argument(help="A COLMAP model, or a folder with one in sparse/0.")]
Images = Annotated[Path, Argument(help="The folder that the image names start from.")]
Out = Annotated[Path, Option(metavar="DIR", help="Where the new model goes. A rerun reuses the work in it.")]


@colmap.command()
@with_shared_options
def fill(
    database: Annotated[Path, Argument(help="A COLMAP database with images and cameras.")],
    images: Images,
    out: Annotated[Path | None, Option(metavar="FILE.db", help="Where the filled copy goes.")] = None,
    in_place: Annotated[bool, Option("--in-place", help="Change the database itself.")] = False,
    masks: Masks = None,
    pairs: Pairs = "auto",
    as_json: Json = False,
    **options: Any,
) -> None:
    """Put our keypoints and verified matches into a database. Its cameras and rigs stay."""
    summary = oma.colmap_fill(database, images, out, in_place=in_place, masks=masks, pairs=pairs, **options)
    report(summary, matches_text(summary), as_json)


@colmap.command()
@with_shared_options
def triangulate(
    model: Model,
    images: Images,
    out: Out,
    masks: Masks = None,
    pairs: Pairs = "auto",
    as_json: Json = False,
    **options: Any,
) -> None:
    """Make new points for known poses."""
    scene = oma.colmap_triangulate(model, images, out, masks=masks, pairs=pairs, **options)
    report(scene.summary, scene_text(scene.folder, scene.summary), as_json)


@colmap.command()
@with_shared_options
def extend(
    model: Model,
    images: Images,
    out: Out,
    intrinsics: Intrinsics = None,
    camera_model: CameraModel = None,
    single_camera: SingleCamera = None,
    masks: Masks = None,
    pairs: Pairs = "auto",
    as_json: Json = False,
    **options: Any,
) -> None:
    """Add the images that a model lacks. Its poses, cameras and points stay."""
    options |= {"intrinsics": intrinsics, "camera_model": camera_model, "single_camera": single_camera}
    scene = oma.colmap_extend(model, images, out, masks=masks, pairs=pairs, **options)
    report(scene.summary, scene_text(scene.folder, scene.summary), as_json)

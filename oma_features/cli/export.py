"""`oma export`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import oma_features as oma
from oma_features.cli.onnx import onnx
from oma_features.cli.options import Intrinsics, Json, Masks, Pairs, report, with_shared_options
from oma_features.cli.printing import matches_text

export = typer.Typer(no_args_is_help=True, help="Write files for other tools.")

Source = Annotated[Path, Argument(help="An output folder of oma, or a COLMAP model.")]
Out = Annotated[Path, Option(metavar="DIR", help="Where the export goes. A rerun replaces it.")]
Images = Annotated[Path | None, Option(metavar="DIR", help="The model's images. By default those of its run.")]


@export.command()
@with_shared_options
def hloc(
    images: Annotated[Path, Argument(help="A folder of photos.")],
    out: Out,
    intrinsics: Intrinsics = None,
    masks: Masks = None,
    pairs: Pairs = "auto",
    as_json: Json = False,
    **options: Any,
) -> None:
    """Match photos, and write hloc's features.h5, matches.h5 and pairs.txt."""
    summary = oma.export_hloc(images, out, intrinsics=intrinsics, masks=masks, pairs=pairs, **options)
    report(summary, matches_text(summary), as_json)


@export.command()
def nerfstudio(source: Source, out: Out, images: Images = None, masks: Masks = None, as_json: Json = False) -> None:
    """Write transforms.json, with its images and cloud."""
    show(oma.export_nerfstudio(source, out, images=images, masks=masks), as_json)


@export.command()
def splat(source: Source, out: Out, images: Images = None, masks: Masks = None, as_json: Json = False) -> None:
    """Write the undistorted folder that Gaussian-splatting trainers read."""
    show(oma.export_splat(source, out, images=images, masks=masks), as_json)


@export.command()
def bop(
    source: Source,
    out: Out,
    images: Images = None,
    masks: Masks = None,
    mm_per_unit: Annotated[float, Option(metavar="MM", help="The true length of one unit of the model.")] = 1.0,
    as_json: Json = False,
) -> None:
    """Write a BOP scene: images, object poses and masks."""
    show(oma.export_bop(source, out, images=images, masks=masks, mm_per_unit=mm_per_unit), as_json)


def show(summary: dict[str, Any], as_json: bool) -> None:
    report(summary, f"{summary['images']} images{' with masks' * summary['masks']} are in {summary['out']}", as_json)


export.command()(onnx)

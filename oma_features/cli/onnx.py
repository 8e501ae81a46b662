"""`oma export onnx`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import oma_features as oma
from oma_features.cli.options import Json, Weights, report


def onnx(
    model: Annotated[str, Argument(metavar="MODEL", help="A name from `oma models`, a folder or a Hub id.")],
    out: Annotated[Path, Option(metavar="FILE.onnx", help="Where the model goes.")],
    max_keypoints: Annotated[int, Option(metavar="N", help="The most keypoints that it gives.")] = 2048,
    mask: Annotated[bool, Option("--mask", help="Give it a second input, for a mask.")] = False,
    weights: Weights = None,
    as_json: Json = False,
) -> None:
    """Write a convolutional extractor, or a checkpoint of glue, as one ONNX file that takes any size."""
    summary = oma.export_onnx(model, out, max_keypoints=max_keypoints, mask=mask, weights=weights)
    ends = " to ".join(", ".join(summary[side]) for side in ("inputs", "outputs"))
    report(summary, f"{summary['checkpoint']} is in {out}: {ends}", as_json)

"""`oma export onnx`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import oma_features as oma
from oma_features.cli.options import Json, Weights, report


def onnx(
    extractor: Annotated[str, Argument(metavar="MODEL", help="A name from `oma models`, a folder or a Hub id.")],
    out: Annotated[Path, Option(metavar="FILE.onnx", help="Where the model goes.")],
    max_keypoints: Annotated[int, Option(metavar="N", help="The most keypoints that it gives.")] = 2048,
    mask: Annotated[bool, Option("--mask", help="Give it a second input, for a mask.")] = False,
    weights: Weights = None,
    as_json: Json = False,
) -> None:
    """Write a convolutional extractor as one ONNX file that takes any image size."""
    summary = oma.export_onnx(extractor, out, max_keypoints=max_keypoints, mask=mask, weights=weights)
    ends = " to ".join(", ".join(summary[side]) for side in ("inputs", "outputs"))
    report(summary, f"{summary['checkpoint']} is in {out}: {ends}", as_json)

"""Options that several commands share."""

import functools
import inspect
import json
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Masks = Annotated[
    Path | None,
    Option(metavar="DIR", help="A mask for each image (a.png or a.jpg.png), white where keypoints may lie."),
]
Pairs = Annotated[
    str, Option(metavar="HOW", help="auto, exhaustive, sequential, retrieval, or a file of two names a line.")
]
Intrinsics = Annotated[
    Path | None, Option(metavar="K", help="A 3×3 matrix, a calibration file or a COLMAP model. They stay fixed.")
]
CameraModel = Annotated[str | None, Option(metavar="NAME", help="A COLMAP model. By default SIMPLE_RADIAL.")]
SingleCamera = Annotated[
    bool | None,
    Option("--single-camera/--separate-cameras", help="One camera for all, or one each. By default, by EXIF."),
]
StoreFile = Annotated[Path | None, Option(metavar="FILE", help="Keep features and matches here for later calls.")]
Weights = Annotated[Path | None, Option(metavar="DIR", help="A folder from `oma fetch`. Also OMA_WEIGHTS.")]
Device = Annotated[
    str | None, Option(metavar="NAME", help="cpu, cuda, cuda:N or mps. By default CUDA if there is one.")
]
Threads = Annotated[int | None, Option(metavar="N", help="CPU threads. By default one a core.")]
Seed = Annotated[int | None, Option(metavar="N", help="The seed of all random choices. By default 0.")]

SHARED = {
    "preset": Annotated[str | None, Option(metavar="NAME", help="fast, balanced (the default) or best.")],
    "extractor": Annotated[str | None, Option(metavar="MODEL", help="A name from `oma models`, a folder or a Hub id.")],
    "matcher": Annotated[str | None, Option(metavar="MODEL", help="Likewise. By default nearest.")],
    "max_keypoints": Annotated[int | None, Option(metavar="N", help="The most keypoints in an image.")],
    "max_size": Annotated[int | None, Option(metavar="PX", help="Larger images are shrunk to this long side.")],
    "refine": Annotated[
        bool | None, Option("--refine/--no-refine", help="Filter, align and grow matches (the default).")
    ],
    "ratio": Annotated[float | None, Option(metavar="R", help="The ratio test of nearest; 1 turns it off.")],
    "settings": Annotated[Path | None, Option(metavar="FILE", help="These options in a JSON or TOML file.")],
    "weights": Weights,
    "device": Device,
    "threads": Threads,
    "cluster": Annotated[
        str | None,
        Option(metavar="ADDRESS", help="Work on Ray: local, auto or HOST:PORT. --threads is then a worker's."),
    ],
    "seed": Seed,
}


def with_shared_options(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer the shared options in place of the command's `**options`."""
    return with_options(command, SHARED, command)


def with_scan_options(command: Callable[..., None]) -> Callable[..., None]:
    """Likewise, without those for keypoints."""
    names = "preset", "settings", "weights", "device", "threads", "seed"
    matcher = Annotated[str | None, Option(metavar="MODEL", help="A dense matcher. By default dense.")]
    return with_options(command, {name: SHARED[name] for name in names} | {"matcher": matcher}, command)


def with_options(command: Callable[..., Any], options: dict[str, Any], run: Callable[..., None]) -> Callable[..., None]:
    """`run`, looking to typer like `command` with `options` in place of its `**options`. Its own of a name win."""
    own = [each for each in inspect.signature(command).parameters.values() if each.kind is not each.VAR_KEYWORD]
    added = [
        inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=False if kind is Json else None, annotation=kind
        )
        for name, kind in options.items()
        if name not in {parameter.name for parameter in own}
    ]
    wrapper = functools.wraps(command)(lambda **arguments: run(**arguments))
    wrapper.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *added)}
    return wrapper


def report(result: Any, text: str, as_json: bool) -> None:
    typer.echo(json.dumps(result, indent=2) if as_json else text)

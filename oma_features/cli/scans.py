"""`oma object` and `oma locate`."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import oma_features as oma
from oma_features.cli.options import Intrinsics, Json, report, with_scan_options, with_shared_options
from oma_features.cli.printing import located_text, scan_text

LATER = "Put FRAME: before it for a later frame."


@with_scan_options
def scan_object(
    video: Annotated[Path, Argument(help="A video, a folder of frames, or a BOP onboarding or NAVI folder.")],
    out: Annotated[Path, Option(metavar="DIR", help="Where the scan goes. A rerun reuses the work in it.")],
    mask: Annotated[list[str] | None, Option(metavar="FILE", help=f"The object in the first frame. {LATER}")] = None,
    box: Annotated[list[str] | None, Option(metavar="X0,Y0,X1,Y1", help=f"A box around it. {LATER}")] = None,
    click: Annotated[list[str] | None, Option(metavar="X,Y", help=f"A point on it. {LATER}")] = None,
    avoid: Annotated[list[str] | None, Option(metavar="X,Y", help=f"A point that is not on it. {LATER}")] = None,
    masks: Annotated[Path | None, Option(metavar="DIR", help="Ready masks: a.png for a.jpg, or 000000.png on.")] = None,
    intrinsics: Intrinsics = None,
    segmenter: Annotated[str, Option(metavar="MODEL", help="From `oma models sam2`, or a folder.")] = "sam2",
    keyframe_every: Annotated[int | None, Option(metavar="N", help="In place of choosing keyframes.")] = None,
    mesh: Annotated[bool, Option("--mesh", help="Also write mesh.ply.")] = False,
    length: Annotated[float | None, Option(metavar="L", help="The object's longest side, to scale by.")] = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Turn a video of an object into its cloud, and a pose for every frame."""
    given: dict[int, dict[str, Any]] = {}
    for name, texts in {"mask": mask, "box": box, "clicks": click, "negative_clicks": avoid}.items():
        for text in texts or []:
            before, _, after = text.partition(":")
            frame, text = (int(before), after) if before.isdecimal() and after else (0, text)
            parts = given.setdefault(frame, {})
            if name in parts and name in ("mask", "box"):
                raise oma.InputError(f"Frame {frame} has two of --{name}: a scan is of one object")
            value = text if name == "mask" else text.replace(",", " ").split()
            parts[name] = value if name in ("mask", "box") else [*parts.get(name, []), value]
    prompts = {frame: oma.Prompt(**parts) for frame, parts in given.items()}
    options |= {"segmenter": segmenter, "keyframe_every": keyframe_every, "mesh": mesh, "length": length}
    found = oma.reconstruct_object(video, out, prompts=prompts, masks=masks, intrinsics=intrinsics, **options)
    report(found.summary, scan_text(found.folder, found.summary), as_json)


@with_shared_options
def locate(
    scan: Annotated[Path, Argument(help="The --out of `oma object`.")],
    pictures: Annotated[Path, Argument(metavar="IMAGE|VIDEO", help="An image, a folder of them, or a video.")],
    intrinsics: Intrinsics = None,
    mask: Annotated[Path | None, Option(metavar="FILE", help="Where in the one image to look.")] = None,
    as_json: Json = False,
    **options: Any,
) -> None:
    """Find a scanned object's pose in new pictures. The exit status is 3 if it is in none."""
    from oma_features.pipelines.scan import locate_files

    poses = locate_files(scan, pictures, intrinsics, mask, **options)
    report(poses, located_text(poses), as_json)
    if not any(poses.values()):
        raise typer.Exit(3)

"""How little a descriptor changes with the view: APE and PCDP, on meshes or on posed videos."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import permutations
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import trimesh

from oma_features.core.errors import InputError
from oma_features.core.files import PathLike
from oma_features.core.images import load_picture
from oma_features.core.parallel import run_all
from oma_features.core.video import read_frames
from oma_features.evaluation.posed_videos import LAYOUT, VIDEO, PosedVideo
from oma_features.evaluation.scenes import name_of
from oma_features.evaluation.scores import summarise
from oma_features.geometry.absolute import project, transform
from oma_features.pipelines.settings import Options
from oma_features.pipelines.tasks import Run, describing
from oma_features.synthetic.meshes import MESHES, read_surface, views_around
from oma_features.tasks.search import DescriptorLike, Search
from oma_features.tasks.transfer import STEP_PX

LIMITS = (0.05, 0.1, 0.2)  # Shares of the image's short side.
LEAST_POINTS = 16  # Views that share fewer are no pair.
VIEWS, SIDE, MESH_POINTS = 42, 512, 1000
HIDDEN = 0.01  # A point of a mesh is hidden if it lies this share of the longest side behind its pixel's depth.
STRETCH, GAP, VIDEO_THINNING = 20, 6, 8


@dataclass(frozen=True, eq=False)
class View:
    """A picture of an object, and the truth about points (N,) on its surface."""

    image: np.ndarray
    mask: np.ndarray
    xy: np.ndarray
    shown: np.ndarray


def evaluate_equivariance(
    data: PathLike, descriptor: DescriptorLike | None = None, *, views: int = VIEWS, **options: Unpack[Options]
) -> dict[str, Any]:
    """Match true points by their nearest descriptor on the object in another view, both on black.

    APE is the mean error, and PCDP the share of errors under a limit, in percent; errors are in short sides of the
    image. `data` is a mesh, of which `views` are rendered, or a posed video, or a folder of either. Each of them counts
    the same, and so does each of its pairs.
    """
    if not isinstance(views, int) or views < 2:
        raise InputError(f"views must be a whole number from 2, not {views!r}")
    data = Path(data)
    if folders := [path for path in [data, *sorted(data.glob("[!.]*"))] if (path / VIDEO).exists()]:
        work = {name_of(folder): video_pairs(PosedVideo(folder)) for folder in folders}
        protocol = {"name": "posed videos", "frames_apart": GAP, "every": STRETCH}
    else:
        work = {name: mesh_views(path, views) for name, path in find_meshes(data).items()}
        protocol = {"name": "rendered meshes", "views": views, "size": SIDE}
    names, errors = list[str](), list[np.ndarray]()
    with describing(descriptor, options) as run:
        for name, groups in work.items():
            own = [each for group in groups for each in group_errors(name, group, run, video=bool(folders))]
            if not own:
                raise InputError(
                    f"No two views of {name} share {LEAST_POINTS} points: "
                    + (f"it needs over {GAP} frames, and poses that fit its surface" if folders else "give more views")
                )
            names, errors = names + [name] * len(own), errors + own
    samples = {"ape": [100 * each.mean() for each in errors]}
    samples |= {f"pcdp{limit}": [100 * (each < limit).mean() for each in errors] for limit in LIMITS}
    about = {"protocol": protocol, "pairs": len(errors), "points": sum(map(len, errors))}
    return run.record() | about | summarise(samples, names, seed=run.settings.seed, digits=2)


def group_errors(name: str, views: list[View], run: Run, *, video: bool) -> list[np.ndarray]:
    """The errors of each ordered pair of the views; in a video, only forwards in time."""

    def encode(view: View) -> Search:
        picture = load_picture(view.image * view.mask[..., None], view.mask, run.settings.max_size)
        return Search(run.model, picture, STEP_PX)

    searches, errors = run_all(encode, views, name, run.settings.progress), []
    for first, second in [(0, 1)] if video else permutations(range(len(views)), 2):
        rows = np.flatnonzero(views[first].shown & views[second].shown)[:: VIDEO_THINNING if video else 1]
        if len(rows) >= LEAST_POINTS and len(searches[second].points):
            found = searches[second].find(searches[first].at(views[first].xy[rows]))[0]
            errors.append(np.linalg.norm(found - views[second].xy[rows], axis=1) / min(views[second].mask.shape))
    return errors


def find_meshes(data: Path) -> dict[str, Path]:
    folder, paths = (data.parent, [data]) if data.is_file() else (data, sorted(data.rglob("[!.]*")))
    if not (meshes := {path.relative_to(folder).as_posix(): path for path in paths if path.suffix.lower() in MESHES}):
        raise InputError(f"Expected in {data} meshes ({', '.join(MESHES)}), or posed videos ({', '.join(LAYOUT)})")
    return meshes


def mesh_views(path: Path, count: int) -> Iterator[list[View]]:
    """One group: all the views."""
    surface, views = read_surface(path), []
    points = trimesh.sample.sample_surface(surface.mesh, MESH_POINTS, seed=0)[0]
    for image, depth, K, pose in views_around(surface, count, SIDE):
        xy = project(points, K, pose)
        x, y = np.rint(xy).astype(int).T
        shown = np.abs(transform(points, pose)[:, 2] - depth[y, x]) < HIDDEN * surface.mesh.extents.max()
        views.append(View(image, np.isfinite(depth), xy, shown))
    yield views


def video_pairs(video: PosedVideo) -> Iterator[list[View]]:
    """The first frame of each whole stretch of the video, or of a short video, with the one `GAP` frames later."""
    frames = []
    for number, (picture, _) in enumerate(read_frames(video.folder / VIDEO, None)):
        if number % STRETCH in (0, GAP):
            frames.append((number, picture))
        if number == GAP or (number > STRETCH and (number + 1) % STRETCH == 0):
            yield [View(picture.pixels, *video.truth(kept, picture.size)) for kept, picture in frames]
            frames = []

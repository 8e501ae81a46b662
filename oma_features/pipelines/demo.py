"""The demos: render a scene or a video, work from the pictures alone, and compare with the cameras that drew them."""

from collections.abc import Mapping
from itertools import combinations
from pathlib import Path
from typing import Unpack

import numpy as np
from PIL import Image

from oma_features.colmap.native import quiet_colmap
from oma_features.colmap.reading import read_poses
from oma_features.core.errors import InputError
from oma_features.core.files import PathLike, atomic
from oma_features.core.progress import progress_bar
from oma_features.geometry.poses import pose_error_deg, relative_pose
from oma_features.objects.masks import MaskTracker
from oma_features.pipelines.outputs import check_output
from oma_features.pipelines.reconstruction import Scene, reconstruct
from oma_features.pipelines.scan import Scan
from oma_features.pipelines.scanning import reconstruct_object
from oma_features.pipelines.settings import Options, Settings
from oma_features.synthetic.renderer import Renderer
from oma_features.synthetic.scenes import orbit, still_life
from oma_features.synthetic.videos import painted_object, render_video

VIEWS, FRAMES, SIZE = 18, 48, (640, 480)
K = np.array([[700, 0, 319.5], [0, 700, 239.5], [0, 0, 1]])


def demo(out: PathLike = "oma-demo", **options: Unpack[Options]) -> tuple[Scene, float]:
    """Reconstruct rendered views, which go to `out/images`. Returns the scene and its median pose error in degrees."""
    out, settings, rng = Path(out), Settings.resolve(options), np.random.default_rng(0)
    names = [f"demo{number:02}.jpg" for number in range(VIEWS)]
    check_output(out)
    if others := sorted(path.name for path in (out / "images").glob("[!.]*") if path.name not in names):
        raise InputError(
            f"{out / 'images'} holds files that the demo did not make, such as {others[0]}: give another --out"
        )
    if (out / "summary.json").exists() and not (out / "images" / names[0]).exists():
        raise InputError(f"{out} holds the model of other photos: give another --out")

    renderer, truth = Renderer(still_life(rng)), dict(zip(names, orbit(VIEWS, 360, rng), strict=True))
    with progress_bar("Rendering", VIEWS, settings.progress) as advance:
        for name, pose in truth.items():
            with atomic(out / "images" / name) as scratch:
                Image.fromarray(renderer.render(K, pose, SIZE)).save(scratch, quality=95)
            advance()
    scene = reconstruct(out / "images", out, **options)
    found = {name: pose.cam_from_world for name, pose in scene.poses.items() if pose.model == 0}
    return scene, median_error_deg(found, truth)


def demo_object(out: PathLike = "oma-demo/object", **options: Unpack[Options]) -> tuple[Scan, float]:
    """Scan a rendered video of a jug in a hand, which goes to `out/video`. Returns the scan and its median pose error.

    Its two models are downloaded first, so that without them `WeightsError` comes at once.
    """
    settings, film = Settings.resolve(options), Path(out, "video")
    matcher, segmenter = settings.dense_matcher(), MaskTracker("sam2", settings.device, settings.weights).model
    if not (film / "truth").exists():
        if Path(out, "summary.json").exists():
            raise InputError(f"{out} holds the scan of another object: give another --out")
        render_video(painted_object(), film, "dynamic", FRAMES, SIZE, progress=settings.progress)
    options["matcher"] = matcher
    video, mask, intrinsics = (film / name for name in ("video.mp4", "mask.png", "intrinsics.txt"))
    scan = reconstruct_object(video, out, mask=mask, intrinsics=intrinsics, segmenter=segmenter, **options)
    with quiet_colmap():
        return scan, median_error_deg(scan.poses, read_poses(film / "truth", list(scan.poses)))


def median_error_deg(found: Mapping[str, np.ndarray], truth: Mapping[str, np.ndarray]) -> float:
    errors = [
        pose_error_deg(relative_pose(found[a], found[b]), relative_pose(truth[a], truth[b]))
        for a, b in combinations(found, 2)
    ]
    return float(np.median(errors))

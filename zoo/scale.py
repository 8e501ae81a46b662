"""Time and memory on large, unordered sets: rendered towns, 25 views to a house. Each run is a process of its own."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pycolmap
from PIL import Image

SIZE, FOCAL = (640, 480), 600.0
PLOTS = {100: (2, 2), 1000: (8, 5)}
WORDS, RETRIEVED = 8192, 20


def render(count: int, folder: Path) -> None:
    from oma_features.synthetic.renderer import Renderer
    from oma_features.synthetic.scenes import random_texture
    from oma_features.synthetic.towns import snapshots, town

    rng, truth = np.random.default_rng(count), pycolmap.Reconstruction()
    renderer = Renderer(town(PLOTS[count], partial(random_texture, 320, rng), rng))
    camera = pycolmap.Camera.create_from_model_name(1, "PINHOLE", FOCAL, *SIZE)
    truth.add_camera_with_trivial_rig(camera)
    K = camera.calibration_matrix() - [[0, 0, 0.5], [0, 0, 0.5], [0, 0, 0]]
    (folder / "images").mkdir(parents=True, exist_ok=True)
    for number, pose in enumerate(snapshots(PLOTS[count], count, rng), 1):
        pixels = renderer.render(K, pose, SIZE) + rng.normal(0, 2, (*SIZE[::-1], 1))
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(folder / f"images/{number:04}.jpg", quality=92)
        image = pycolmap.Image(image_id=number, name=f"{number:04}.jpg", camera_id=1)
        truth.add_image_with_trivial_frame(image, pycolmap.Rigid3d(pose))
    (folder / "truth").mkdir()
    truth.write(folder / "truth")


def ours(folder: Path, out: Path, threads: int) -> dict[str, float]:
    import oma_features as oma

    scene = oma.reconstruct(folder / "images", out, intrinsics=folder / "truth", threads=threads, progress=False)
    seconds = scene.summary["seconds"]
    return {"matched": seconds["extract"] + seconds["match"], "total": seconds["total"]}


def colmap(folder: Path, out: Path, threads: int) -> dict[str, float]:
    """What COLMAP's manual advises for this size: a vocabulary tree, and the global mapper.

    SIFT skips its enlarged first octave, which is several times as fast and poses as many.
    Building the tree is not timed, since users would download one.
    """
    database, start = out / "database.db", time.perf_counter()
    reader = pycolmap.ImageReaderOptions(
        camera_model="PINHOLE", camera_params=f"{FOCAL},{FOCAL},{SIZE[0] / 2},{SIZE[1] / 2}"
    )
    sift = pycolmap.FeatureExtractionOptions(num_threads=threads)
    sift.sift.first_octave, sift.sift.max_num_features = 0, 2048
    pycolmap.extract_features(database, folder / "images", [], pycolmap.CameraMode.SINGLE, reader, sift)
    extracted = time.perf_counter() - start
    with pycolmap.Database.open(database) as opened:
        every = [opened.read_descriptors(image.image_id).to_float() for image in opened.read_all_images()[::10]]
    sample = pycolmap.FeatureDescriptorsFloat(every[0].type, np.concatenate([each.data for each in every]))
    tree = pycolmap.VisualIndex.create(128, 64)
    words = min(WORDS, len(sample.data) // 40)
    tree.build(pycolmap.VisualIndex.BuildOptions(num_visual_words=words, num_iterations=8, num_rounds=1), sample)
    tree.write(out / "tree.bin")

    start = time.perf_counter() - extracted
    pairing = pycolmap.VocabTreePairingOptions(
        vocab_tree_path=out / "tree.bin", num_images=RETRIEVED, num_threads=threads
    )
    pycolmap.match_vocabtree(database, pycolmap.FeatureMatchingOptions(num_threads=threads), pairing)
    matched = time.perf_counter() - start
    print(f"COLMAP: extracted after {extracted:.0f} s, matched after {matched:.0f} s", file=sys.stderr, flush=True)
    options = pycolmap.GlobalPipelineOptions(num_threads=threads, random_seed=0)
    options.mapper.bundle_adjustment.refine_focal_length = options.mapper.bundle_adjustment.refine_extra_params = False
    options.mapper.track_required_tracks_per_view = 200  # Its own thinning.
    pycolmap.global_mapping(database, folder / "images", out / "sparse", options)
    return {"matched": matched, "total": time.perf_counter() - start}


@dataclass
class Scale:
    towns: Path  # Rendered sets are kept here.
    threads: int

    def tables(self) -> dict[str, dict[str, Callable[[], dict[str, object]]]]:
        peers = {"`oma reconstruct`": "ours", "COLMAP": "colmap"}
        return {
            "scale": {
                f"{label}, {count} images": partial(self.measure, job, count)
                for count in PLOTS
                for label, job in peers.items()
            }
        }

    def folder(self, count: int) -> Path:
        if not (self.towns / f"{count}/truth").exists():
            render(count, self.towns / str(count))
        return self.towns / str(count)

    def measure(self, job: str, count: int) -> dict[str, object]:
        import score

        with tempfile.TemporaryDirectory() as out:
            command = [sys.executable, __file__, job, self.folder(count), out, str(self.threads)]
            with subprocess.Popen(command, stdout=subprocess.PIPE) as run:
                seconds, usage = json.load(run.stdout), os.wait4(run.pid, 0)[2]
            scores = score.score(Path(out, "sparse/0"), self.folder(count) / "truth")
        return {
            "Posed": scores["posed"],
            "AUC@5": f"{scores['auc5']:.1f}",
            "Extracting and matching, s": f"{seconds['matched']:.0f}",
            "In all, s": f"{seconds['total']:.0f}",
            "Peak memory, GB": f"{usage.ru_maxrss / 1e6:.2f}",
        }


if __name__ == "__main__":
    pycolmap.logging.minloglevel = 3
    print(json.dumps({"ours": ours, "colmap": colmap}[sys.argv[1]](*map(Path, sys.argv[2:4]), int(sys.argv[4]))))

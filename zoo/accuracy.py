"""Pose accuracy and time on real photos. The product gets the true intrinsics, and no masks."""

import shutil
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import peers
import pycolmap
import score
from PIL import Image
from speed import Speed

import oma_features as oma
from oma_features.zoo.registry import describe_models, find_checkpoint

FOUNTAIN, CASTLE, OFFICE = "scenes/fountain-P11", "scenes/castle-P19", "scenes/tum-office"
REICHSTAG, APPLE, TEMPLE = "scenes/reichstag", "objects/co3d-apple", "objects/temple-ring"
STEREO = [FOUNTAIN, CASTLE, OFFICE, REICHSTAG, APPLE]
KINDS = {"Outdoor": [FOUNTAIN, CASTLE, REICHSTAG], "Indoor": [OFFICE], "Object": [APPLE]}
MAPPING = [*STEREO, TEMPLE]
SPARSE = [CASTLE, OFFICE, APPLE, TEMPLE, "objects/vgg-dinosaur"]
OWN = [row["name"] for row in describe_models("*.oma*") if row["kind"] == "extractor"]
EXTRACTORS = ["sift", "xfeat", "aliked", "disk", *OWN]
MIXES = ["lanet+sift", "sift+lanet", "lanet+xfeat", "xfeat+lanet", "lanet+aliked", "aliked+lanet"]

Row = dict[str, object]
Job = Callable[[Path, Path], tuple[float, float]]  # A data set and a scratch folder in; AUC@5 and seconds out.


@dataclass
class Accuracy:
    data: Path
    weights: Path
    threads: int

    def tables(self) -> dict[str, dict[str, Callable[[], Row]]]:
        def rows(sets: list[str], jobs: dict[str, Job], timed: bool = True) -> dict[str, Callable[[], Row]]:
            return {label: partial(self.over, sets, job, timed) for label, job in jobs.items()}

        presets: dict[str, Job] = {
            "`oma reconstruct`": self.mapping,
            "`--preset fast`": partial(self.mapping, preset="fast"),
            "`--preset best`": partial(self.mapping, preset="best"),
        }
        rivals = {"COLMAP": partial(self.peer, "colmap"), "ALIKED + LightGlue": partial(self.peer, "aliked-lg")}
        shifted = {f"`oma reconstruct`, from image {n + 1}": partial(self.mapping, first=n) for n in (1, 2)}
        sparse = presets | rivals | shifted
        float32 = oma.LANet(precision="float32")
        return {
            "mapping": rows(MAPPING, presets | rivals),
            "sparse": rows(SPARSE, {label: partial(job, every=3) for label, job in sparse.items()}),
            "uncalibrated": rows(
                MAPPING, {"`oma reconstruct`": partial(self.mapping, calibrated=False), "COLMAP": self.plain_colmap}
            ),
            "glue": {
                f"`{extractor}`, `{name}`": partial(self.matcher, name, extractor)
                for extractor in ("lanet.oma-small", "lanet.oma", "kp2d.oma")
                for name in ("nearest", "glue")
            }
            | {"`aliked`, `lightglue`": partial(self.matcher, "lightglue", "aliked", scored=False)},
            "leaderboard": {f"`{name}`": partial(self.ranked, name) for name in EXTRACTORS},
            "mixes": rows(STEREO, {f"`{n}`": partial(self.stereo, extractor=n, refine=False) for n in MIXES}, False),
            "stereo": rows(
                STEREO,
                {
                    "default pipeline": self.stereo,
                    "`--preset fast`": partial(self.stereo, preset="fast"),
                    "`--preset best`": partial(self.stereo, preset="best"),
                    "default pipeline, pictures turned": lambda folder, work: self.stereo(turned(folder, work), work),
                    "`lanet.oma` unrefined, float32": partial(self.stereo, extractor=float32, refine=False),
                    "COLMAP": partial(self.peer, "colmap", stereo=True),
                },
            ),
        }

    def over(self, sets: Sequence[str], job: Job, timed: bool) -> Row:
        results = {}
        for name in sets:
            with tempfile.TemporaryDirectory() as work:
                results[Path(name).name] = job(self.data / name, Path(work))
        areas, seconds = np.array(list(results.values())).T
        each = {name: f"{area:.1f}" for name, area in zip(results, areas, strict=True)}
        return each | {"Mean": f"**{areas.mean():.1f}**"} | ({"Seconds": f"{seconds.sum():.1f}"} if timed else {})

    def options(self, folder: Path, **options: Any) -> dict[str, Any]:
        """The options of a run, after a first use that loads the models and compiles the loops."""
        options |= {"weights": self.weights, "threads": self.threads, "progress": False}
        oma.match(*sorted((folder / "images").iterdir())[:2], **options | {"max_size": 256})
        return options

    def mapping(
        self, folder: Path, work: Path, first: int = 0, every: int = 1, calibrated: bool = True, **options: Any
    ) -> tuple[float, float]:
        (work / "images").mkdir()
        for path in (paths := sorted((folder / "images").iterdir())[first::every]):
            shutil.copy(path, work / "images")
        options, start = self.options(folder, **options), time.perf_counter()
        try:
            oma.reconstruct(
                work / "images", work / "out", intrinsics=folder / "truth" if calibrated else None, **options
            )
        except oma.ReconstructionError:
            return 0, time.perf_counter() - start
        seconds, truth = time.perf_counter() - start, pycolmap.Reconstruction(folder / "truth")
        for image in list(truth.images.values()):
            if folder / "images" / image.name not in paths:
                truth.deregister_frame(image.frame_id)
        truth.write(work)
        return score.score(work / "out/sparse/0", work)["auc5"], seconds

    def plain_colmap(self, folder: Path, work: Path) -> tuple[float, float]:
        """The peer's run without intrinsics. It is told when one camera took all photos, which we have to find out."""
        pairs, database = peers.stage(folder, work)[1], work / "db"
        (work / "pairs.txt").write_text("".join(f"{a} {b}\n" for a, b in pairs))
        mode = pycolmap.CameraMode.PER_IMAGE if folder.match(REICHSTAG) else pycolmap.CameraMode.SINGLE
        start, threads = time.perf_counter(), {"num_threads": self.threads}
        reader = pycolmap.ImageReaderOptions(mask_path=work / "masks")
        pycolmap.extract_features(database, work / "images", [], mode, reader, threads)
        pycolmap.match_image_pairs(database, threads, {"match_list_path": work / "pairs.txt"})
        models = pycolmap.incremental_mapping(database, work / "images", work, threads | {"random_seed": 0})
        seconds, largest = time.perf_counter() - start, max(models, key=lambda n: models[n].num_reg_images())
        return score.score(work / str(largest), folder / "truth")["auc5"], seconds

    def stereo(self, folder: Path, work: Path, **options: Any) -> tuple[float, float]:
        scores = oma.evaluate_stereo(folder, store=work / "store.sqlite", **self.options(folder, **options))
        return scores["auc5"], scores["seconds"]

    def matcher(self, name: str, extractor: str, scored: bool = True) -> Row:
        matcher, describe = (oma.load(each, weights=self.weights) for each in (name, extractor))
        features = [describe.extract(path) for path in sorted((self.data / CASTLE / "images").iterdir())[:6]]
        matcher.match(*features[:2])
        start = time.perf_counter()
        for pair in pairwise(features):
            matcher.match(*pair)
        timing = {"ms a pair": f"{1000 * (time.perf_counter() - start) / (len(features) - 1):.0f}"}
        job = partial(self.stereo, extractor=extractor, matcher=name, effort=0)
        return (self.over(STEREO, job, timed=False) if scored else {}) | timing

    def ranked(self, name: str) -> Row:
        plain, refined = {}, []
        for scene in STEREO:
            with tempfile.TemporaryDirectory() as work:
                plain[scene] = self.stereo(self.data / scene, Path(work), extractor=name, refine=False)[0]
                refined.append(
                    self.stereo(self.data / scene, Path(work), extractor=name, effort=0)[0]
                )  # Stored features.
        options = self.options(self.data / FOUNTAIN, extractor=name, refine=False)
        planar, record = oma.evaluate_homography(self.data / "homography", **options), find_checkpoint(name)
        return {kind: f"{np.mean([plain[scene] for scene in scenes]):.1f}" for kind, scenes in KINDS.items()} | {
            "Mean": f"**{np.mean(list(plain.values())):.1f}**",
            "Refined": f"**{np.mean(refined):.1f}**",
            "Homography": f"{planar['auc5']:.1f}",
            "ms an image": f"{Speed(self.data).milliseconds(oma.load(name, weights=self.weights)):.0f}",
            "Trained by": record.trained_by,
            "Licence": record.licence,
        }

    def peer(
        self, name: str, folder: Path, work: Path, every: int = 1, stereo: bool = False, metric: str = "auc5"
    ) -> tuple[float, float]:
        (flat := work / "weights").mkdir()
        for checkpoint, file in {"aliked": "aliked-n16.pth", "lightglue.aliked": "aliked_lightglue.pth"}.items():
            (flat / file).symlink_to(oma.fetch(checkpoint, to=self.weights)[0].resolve())
        settings = Namespace(peer=name, folder=folder, weights=flat, threads=self.threads, every=every, stereo=stereo)
        result = peers.run(settings, work)
        return result[metric], result["wall_s"]


def turned(folder: Path, work: Path) -> Path:
    """A copy of a data set with a random quarter turn on each picture and its true camera."""
    truth, copy, rng = pycolmap.Reconstruction(folder / "truth"), pycolmap.Reconstruction(), np.random.default_rng(0)
    for name in ("images", "truth"):
        (work / name).mkdir()
    for number, image in enumerate(sorted(truth.images.values(), key=lambda image: image.name), 1):
        pixels, pose = np.array(Image.open(folder / "images" / image.name)), image.cam_from_world().matrix()
        fx, fy, cx, cy = image.camera.params
        for _ in range(rng.integers(4)):
            fx, fy, cx, cy = fy, fx, cy, pixels.shape[1] - cx
            pixels, pose = np.rot90(pixels), np.array([[0, 1, 0], [-1, 0, 0], [0, 0, 1]]) @ pose
        name, (height, width) = str(Path(image.name).with_suffix(".png")), pixels.shape[:2]
        Image.fromarray(pixels).save(work / "images" / name, compress_level=1)
        camera = pycolmap.Camera(camera_id=number, model="PINHOLE", width=width, height=height, params=[fx, fy, cx, cy])
        copy.add_camera_with_trivial_rig(camera)
        placed = pycolmap.Image(image_id=number, name=name, camera_id=number)
        copy.add_image_with_trivial_frame(placed, pycolmap.Rigid3d(pose))
    copy.write(work / "truth")
    return work

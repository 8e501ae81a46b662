"""The dense matcher and object scans, on the rendered test videos and on real photos."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import av
import numpy as np
import peers
import poselib
import pycolmap
import score
import torch
from accuracy import FOUNTAIN, TEMPLE, Accuracy, Row
from commands import measured
from equivariance import on_line, pairs_of

import oma_features as oma
from oma_features.core.video import read_frames
from oma_features.evaluation.truth import read_scenes
from oma_features.pipelines.settings import OBJECT_MATCHERS

CAPTURED = {"check": True, "capture_output": True, "text": True}


class Unmasked(oma.MaskedDenseMatcher):
    """Sees the background of its crop too. Its matches are still kept inside the masks."""

    def encode(self, images: torch.Tensor, masks: torch.Tensor) -> Any:
        return super().encode(images, torch.ones_like(masks))


@dataclass
class Objects:
    accuracy: Accuracy
    work: Path  # Keeps the scans, whose masks the variants share.
    before: Path | None  # A run of the recipe `dense.photos`.

    def tables(self) -> dict[str, dict[str, Callable[[], Row]]]:
        matchers: dict[str, Any] = {"`dense.oma`": "dense"}
        sizes = OBJECT_MATCHERS["balanced"]
        variants = {
            "default": {},
            "matcher sees the background": {"matcher": partial(Unmasked.from_pretrained, "dense", **sizes)},
            "every third frame a keyframe": {"keyframe_every": 3},
        }
        if self.before:
            matchers = {"before: photos only": self.before} | matchers
            variants["matcher trained on photos only"] = {"matcher": partial(oma.load, self.before, **sizes)}
        return {
            "dense": {label: partial(self.flow, name) for label, name in matchers.items()},
            "dense-stereo": {
                "`dense`": partial(self.stereo, self.dense_stereo),
                "`dense`, `min_side=256`": partial(self.stereo, partial(self.dense_stereo, min_side=256)),
                "ALIKED + LightGlue": partial(self.stereo, self.peer_stereo),
            },
            "scans": {folder.name: partial(self.scan, folder) for folder in self.videos},
            "scan-time": {
                "stock SAM 2.1 tiny, tracking only": self.stock_sam,
                "`oma object`": partial(self.command, 1),
                "`oma object`, ten times as long": partial(self.command, 10),
            },
            "dense-mapping": {"`--matcher dense`": partial(self.accuracy.over, [FOUNTAIN, TEMPLE], self.mapping, True)},
            "scan-variants": {label: partial(self.variant, options) for label, options in variants.items()},
        }

    @property
    def videos(self) -> list[Path]:
        return sorted(path.parent for path in self.accuracy.data.glob("rendered/*/video.mp4"))

    def tool(self, name: str, *arguments: object) -> str:
        command = [sys.executable, self.accuracy.data.parent / "tools" / name, *map(str, arguments)]
        return subprocess.run(command, **CAPTURED).stdout

    def true_matches(self) -> Iterator[Any]:
        for video in self.videos:
            if not (folder := self.work / "true" / video.name).exists():
                folder.mkdir(parents=True)
                self.tool("true_matches.py", video, folder)
            yield from map(np.load, sorted(folder.iterdir()))

    def flow(self, name: Any) -> Row:
        matcher, shares, lined = oma.load(name), [], []
        for pair in self.true_matches():
            images = pair["image0"], pair["image1"]
            flow = matcher.flow(*images, *(image.any(2) for image in images))
            x, y = pair["xy0"].round().astype(int).T
            close = np.linalg.norm(pair["xy0"] + flow.forward[:, y, x].T.numpy() - pair["xy1"], axis=1) < 2
            certain = flow.certainty0[y, x].numpy() > matcher.threshold
            shares.append([close.mean(), (close & certain).mean(), certain.mean()])
        for folder in sorted(self.accuracy.data.glob("objects/*/")):
            (scene,) = read_scenes(folder, "all", masks=folder / "masks" if (folder / "masks").is_dir() else None)
            for pair in pairs_of(scene):
                photos = [scene.photos[index] for index in pair]
                matches = matcher.match(*(photo.picture(1024) for photo in photos))
                right = on_line(matches, scene, [photo.name for photo in photos])
                lined.append([right.sum() / max(1, len(right)), right.sum()])
        (close, both, certain), (share, count) = np.mean(shares, 0), np.mean(lined, 0)
        return {
            "Within 2 px": f"{close:.1%}",
            "And certain": f"{both:.1%}",
            "Of the certain": f"{both / certain:.1%}",
            "Real: on the line": f"{share:.1%} ({count:.0f} a pair)",
        }

    def stereo(self, job: Callable[[Path], tuple[float, float]]) -> Row:
        areas, seconds = np.array([job(video) for video in self.videos]).T
        objects = {video.name.rpartition("_")[0] for video in self.videos}
        each = {name: f"{b:.1f} / {a:.1f}" for name, (a, b) in zip(sorted(objects), areas.reshape(-1, 2), strict=True)}
        return each | {"Mean": f"**{areas.mean():.1f}**", "Seconds a video": f"{seconds.mean():.1f}"}

    def dense_stereo(self, video: Path, **options: Any) -> tuple[float, float]:
        """The pairs, the estimator and the timed steps of `peers.py --stereo`."""
        matcher, truth = oma.load("dense", **options), pycolmap.Reconstruction(video / "truth")
        poses, camera = score.read_poses(truth), truth.cameras[1]
        pinhole = {"model": "PINHOLE", "width": camera.width, "height": camera.height, "params": camera.params}
        with tempfile.TemporaryDirectory() as work:
            names, pairs = peers.stage(video, Path(work))
            start, errors = time.perf_counter(), []
            encoded = {n: matcher.prepare(Path(work, "images", n), Path(work, "masks", f"{n}.png")) for n in names}
        for pair in pairs:
            matches = matcher.match(*map(encoded.get, pair))
            ends = (xy.double().numpy() + 0.5 for xy in (matches.keypoints0, matches.keypoints1))
            ransac, true = {"max_epipolar_error": 1.0, "max_iterations": 5000}, [poses[name[:6]] for name in pair]
            pose = poselib.estimate_relative_pose(*ends, pinhole, pinhole, ransac)[0] if len(matches) >= 5 else None
            errors.append(score.pose_error((pose.R, pose.t), score.relative(*true)) if pose else 180)
        return score.auc(errors, 10), time.perf_counter() - start

    def peer_stereo(self, video: Path) -> tuple[float, float]:
        with tempfile.TemporaryDirectory() as work:
            return self.accuracy.peer("aliked-lg", video, Path(work), stereo=True, metric="auc10")

    def scanned(self, video: Path, out: Path, **options: Any) -> dict[str, float]:
        options |= {"intrinsics": video / "intrinsics.txt", "threads": self.accuracy.threads, "progress": False}
        start = time.perf_counter()
        try:
            scan = oma.reconstruct_object(video / "video.mp4", out, **options)
        except oma.ReconstructionError:
            return {"auc5": 0, "f5": 0, "f2": 0, "keyframes": 0, "seconds": time.perf_counter() - start}
        spent = {"keyframes": len(scan.summary["keyframes"]), "seconds": time.perf_counter() - start}
        return score.score(out / "sparse/0", video / "truth", out / "points.ply") | spent

    def scan(self, video: Path) -> Row:
        found = self.scanned(video, self.work / video.name, mask=video / "mask.png")
        masks = oma.evaluate_object(video, model=self.work / video.name)
        return shown(found) | {"Mask IoU": f"{masks['mask_iou']:.3f}", "Worst frame": f"{masks['worst_iou']:.2f}"}

    def mapping(self, folder: Path, work: Path) -> tuple[float, float]:
        masks = folder / "masks" if (folder / "masks").is_dir() else None
        options = {"intrinsics": folder / "truth", "matcher": "dense", "pairs": "sequential", "progress": False}
        scene = oma.reconstruct(folder / "images", work, masks=masks, **options)
        assert not scene.left_out, scene.left_out
        return score.score(work / "sparse/0", folder / "truth")["auc5"], scene.summary["seconds"]["total"]

    def stock_sam(self) -> Row:
        return {"Seconds": f"{json.loads(self.tool('stock_sam.py', self.videos[-1]))['seconds']:.0f}"}

    def command(self, times: int) -> Row:
        """The last video, played forwards and backwards in turn, through the command line."""
        folder, frames = self.videos[-1], [f.picture.pixels for f in read_frames(self.videos[-1] / "video.mp4")]
        with tempfile.TemporaryDirectory() as work:
            with av.open(f"{work}/video.mp4", "w") as file:
                stream = file.add_stream("libx264", 15, {"crf": "16", "preset": "ultrafast"})
                stream.height, stream.width = frames[0].shape[:2]
                for pixels in (pixels for turn in range(times) for pixels in frames[:: (-1) ** turn]):
                    file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
                file.mux(stream.encode())
            given = ["--mask", folder / "mask.png", "--intrinsics", folder / "intrinsics.txt", "--out", f"{work}/out"]
            seconds, peak_gb = measured("object", f"{work}/video.mp4", *given)
            scan = oma.Scan.load(f"{work}/out")
        counts = {"Posed": len(scan.poses), "Keyframes": len(scan.summary["keyframes"])}
        return {"Seconds": f"{seconds:.0f}", "Peak memory, GB": f"{peak_gb:.2f}"} | counts

    def variant(self, options: dict[str, Any]) -> Row:
        """On the masks that the table of scans tracked, for the hand-held videos."""
        options, rows = {name: value() if callable(value) else value for name, value in options.items()}, []
        for video in self.videos[::2]:
            if not (masks := self.work / video.name / "masks").exists():
                self.scan(video)
            with tempfile.TemporaryDirectory() as out:
                rows.append(self.scanned(video, Path(out), masks=masks, **options))
        return shown({name: np.mean([row.get(name, 0) for row in rows]) for name in rows[0]})


def shown(found: dict[str, float]) -> Row:
    formats = {
        "auc5": ("AUC@5", 1),
        "f5": ("F@5", 2),
        "f2": ("F@2", 2),
        "keyframes": ("Keyframes", 0),
        "seconds": ("Seconds", 1),
    }
    return {title: f"{found[name]:.{digits}f}" for name, (title, digits) in formats.items()}

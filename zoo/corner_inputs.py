"""Tiny and huge inputs for `corners.py`, made from photos and a video that nothing was tuned on."""

import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import av
import cv2
import numpy as np
import pycolmap
import torch

import oma_features as oma
from oma_features.formats.ply import write_cloud
from oma_features.synthetic.renderer import look_at

TINY, HUGE = (160, 120), (6000, 4000)


def kept(make: Callable[..., None]) -> Callable[..., Path]:
    """A method that fills a new folder becomes one that gives that folder, and fills it only once."""

    @wraps(make)
    def folder(self: "Inputs", *arguments: Any) -> Path:
        path = self.work / "-".join(map(str, [make.__name__, *arguments]))
        if not (done := path.with_name(f"{path.name}.done")).exists():
            shutil.rmtree(path, ignore_errors=True)
            path.mkdir(parents=True)
            make(self, path, *arguments)
            done.touch()
        return path

    return folder


@dataclass
class Inputs:
    data: Path
    work: Path
    weights: Path

    @kept
    def photos(self, folder: Path, count: int, width: int, height: int) -> None:
        """Views of the fox, in order. Past the last they come again, a little darker."""
        paths = sorted((self.data / "scenes/fox/images").iterdir())
        for number, path in enumerate(islice(cycle(paths), count)):
            pixels = cv2.resize(cv2.imread(path)[220:544], (width, height), interpolation=cv2.INTER_CUBIC)
            cv2.imwrite(folder / f"{number:03}.jpg", cv2.subtract(pixels, (number // len(paths),) * 3))

    @kept
    def views(self, folder: Path, width: int, height: int) -> None:
        """Two of the DTU skull."""
        for number, path in enumerate(sorted((self.data / "objects/dtu-scan65/images").iterdir())[:2]):
            cv2.imwrite(folder / f"{number}.jpg", cv2.resize(cv2.imread(path), (width, height)))

    def pair(self, large: bool) -> list[Path]:
        return sorted(self.views(*HUGE if large else TINY).iterdir())

    @kept
    def extracted(self, folder: Path, name: str, count: int) -> None:
        model = oma.load(name, weights=self.weights)
        torch.save([model.extract(path, None, count, 2048) for path in self.pair(True)], folder / "features.pt")

    def features(self, name: str, count: int) -> list[oma.Features]:
        return torch.load(self.extracted(name, count) / "features.pt", weights_only=False)

    @kept
    def filmed(self, folder: Path, count: int, width: int, height: int) -> None:
        with (
            av.open(self.data / "videos/objectron-shoe/video.mp4") as source,
            av.open(folder / "video.mp4", "w") as file,
        ):
            stream = file.add_stream("libx264", 30, {"preset": "ultrafast"}, width=width, height=height)
            for frame in islice(source.decode(video=0), count):
                pixels = cv2.resize(frame.to_ndarray(format="rgb24")[200:650], (width, height))
                file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
            file.mux(stream.encode())

    def video(self, frames: int, large: bool) -> Path:
        return self.filmed(frames, *(3840, 2160) if large else (640, 480)) / "video.mp4"

    @kept
    def orbit(self, folder: Path, frames: int, points: int) -> None:
        """A truth, and a slightly wrong model of it."""
        rng = np.random.default_rng(0)
        places, surface = rng.normal(size=(frames, 3)), rng.normal(size=(points, 3))
        surface *= 0.1 / np.linalg.norm(surface, axis=1, keepdims=True)
        for name, noise in {"truth": 0, "model": 0.001}.items():
            model = pycolmap.Reconstruction()
            model.add_camera_with_trivial_rig(pycolmap.Camera.create_from_model_name(1, "PINHOLE", 500, 640, 480))
            for number, place in enumerate(places + rng.normal(0, noise, places.shape), 1):
                image = pycolmap.Image(name=f"{number:06}.jpg", camera_id=1, image_id=number)
                model.add_image_with_trivial_frame(image, pycolmap.Rigid3d(look_at(place, np.zeros(3))))
            (folder / name).mkdir()
            model.write(folder / name)
            cloud = surface + rng.normal(0, noise, surface.shape)
            write_cloud(folder / name / "surface.ply", cloud, np.zeros((points, 3), np.uint8))
        (folder / "video.mp4").touch()

    @kept
    def reconstructed(self, folder: Path, *shape: int) -> None:
        oma.reconstruct(self.photos(*shape), folder, progress=False)

    def scene(self, large: bool) -> tuple[Path, Path]:
        """A model with a distorted camera, and its photos."""
        shape = (4, *HUGE) if large else (8, 432, 324)
        return self.reconstructed(*shape), self.photos(*shape)

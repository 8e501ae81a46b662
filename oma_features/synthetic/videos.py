"""Phone-like videos of an object, with exact poses, masks and surface."""

import tempfile
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import Literal

import av
import cv2
import numpy as np
import trimesh
from numpy.random import Generator
from PIL import Image
from scipy.spatial.transform import Rotation

from oma_features.core.errors import InputError
from oma_features.core.files import PathLike
from oma_features.core.progress import progress_bar
from oma_features.core.types import Size
from oma_features.geometry.poses import camera_centre
from oma_features.synthetic.grips import hand_joints, hand_mesh
from oma_features.synthetic.lighting import Lighting, unit
from oma_features.synthetic.objects import projected
from oma_features.synthetic.paints import Paint
from oma_features.synthetic.renderer import Surface, look_at
from oma_features.synthetic.rooms import Room
from oma_features.synthetic.scenes import painted
from oma_features.synthetic.solids import Hits, Solid

Kind = Literal["static", "dynamic"]

SECONDS = 6
FILL = 0.58  # The object's usual extent, in short sides of the frame.
SURFACE_POINTS, MIN_SIGHTINGS = 60_000, 3
SAMPLES = 2  # Rays along each side of a pixel of the object.


def render_video(
    surface: Surface,
    out: PathLike,
    kind: Kind = "dynamic",
    frames: int = 90,
    size: Size = (640, 480),
    seed: int = 0,
    progress: bool = False,
) -> Path:
    """Film one turn in six seconds: the camera circles the object (`static`), or a hand turns it (`dynamic`).

    The new folder `out` appears once it is whole. It holds `video.mp4`, `mask.png` of the first frame,
    `intrinsics.txt`, `masks/` and `truth/`: a COLMAP model and `surface.ply`, both in the frame of the mesh.
    """
    out = Path(out)
    if kind not in ("static", "dynamic"):
        raise InputError(f"The kind of video is {kind!r}: give static or dynamic")
    if frames < MIN_SIGHTINGS or min(size) < 32 or size[0] % 2 or size[1] % 2:
        raise InputError(f"Cannot film {frames} frames of {size}: give 3 or more, with even sides of 32 px or more")
    if out.exists():
        raise InputError(f"{out} exists: give a new folder for the video")
    shot, rng = Shot(surface, kind, frames, size, np.random.default_rng(seed)), np.random.default_rng([seed, 1])
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=out.parent) as scratch:
        folder, sightings = Path(scratch, "video"), np.zeros(len(shot.points), int)
        (folder / "masks").mkdir(parents=True)
        with av.open(f"file:{folder}/video.mp4", "w") as file, progress_bar("Rendering", frames, progress) as advance:
            stream = file.add_stream("libx264", Fraction(frames, SECONDS), {"crf": "21", "preset": "veryfast"})
            stream.codec_context.width, stream.codec_context.height = size
            for number, (image, mask) in enumerate(shot.frames(rng)):
                file.mux(stream.encode(av.VideoFrame.from_ndarray(image, "rgb24")))
                for name in [f"masks/{number:06}.png", "mask.png"][: 1 if number else 2]:
                    Image.fromarray(mask * np.uint8(255)).save(folder / name)
                doubtful = np.flatnonzero(sightings < MIN_SIGHTINGS)
                sightings[doubtful] += shot.sees(shot.points[doubtful], number, mask)
                advance()
            file.mux(stream.encode())
        write_truth(folder, shot, surface.mesh, shot.points[sightings >= MIN_SIGHTINGS][:SURFACE_POINTS])
        folder.rename(out)
    return out


def painted_object(seed: int = 0) -> Surface:
    """A jug about 0.2 units tall, for videos that need no mesh file."""
    rng, shapes = np.random.default_rng(seed), trimesh.creation
    body = shapes.icosphere(4)
    body.vertices *= [0.065, 0.05, 0.08] / np.linalg.norm(body.vertices, ord=5, axis=1, keepdims=True)
    neck = shapes.cylinder(0.028, 0.05, sections=48).apply_translation([-0.015, 0, 0.095])
    handle = shapes.torus(0.04, 0.012).apply_transform(trimesh.transformations.rotation_matrix(np.pi / 2, [1, 0, 0]))
    surface = painted(body + neck + handle.apply_translation([0.065, 0, 0.01]), 0.35, 512, rng)
    mean = surface.texture.mean((0, 1))
    return Surface(surface.mesh, surface.uv, (mean + 1.5 * (surface.texture - mean)).clip(0, 1))


class Shot:
    """The object, the room, the lamps and how all moves. Lengths are in the object's longest sides."""

    def __init__(self, surface: Surface, kind: Kind, frames: int, size: Size, rng: Generator) -> None:
        mesh, self.size, self.solid = surface.mesh, size, Solid(surface.mesh, surface.uv)
        self.paint = Paint(np.rint(255 * surface.texture).astype(np.uint8), np.eye(3, 4), span=2.5)
        points = trimesh.sample.sample_surface(mesh, 2 * SURFACE_POINTS, seed=int(rng.integers(2**31)))[0]
        self.points = ((points - mesh.bounds.mean(0)) / mesh.extents.max()).astype(np.float32)
        focal, centre = max(size) * rng.uniform(0.9, 1.05), np.array(size) * rng.normal(0.5, 0.005, 2)
        self.K = np.array([[focal, 0, centre[0]], [0, focal, centre[1]], [0, 0, 1]]).round(3)

        held, few = kind == "dynamic", self.points[:4000]
        self.cameras, self.poses = motion(held, frames, rng)
        for _ in range(3):  # Perspective makes the extent only roughly inverse to the distance.
            extents = [np.ptp(projected(few[None], self.K @ pose)[0], axis=0).max() for pose in self.poses]
            further = (np.median(extents) + max(extents)) / 2 / (FILL * min(size))
            self.cameras[..., 3] *= further
            self.poses[..., 3] *= further
        radius, level = 1.8 * float(self.poses[:, 2, 3].max()), -0.9 if held else float(self.points[:, 2].min())
        self.room = Room(radius, level, self.points[:0] if held else self.points, 2 * max(size), rng)
        self.joints = hand_joints(few, self.poses, SECONDS, rng) if held else None
        self.skin = (rng.uniform(0.5, 0.85) * np.array([1, 0.66, 0.52])).astype(np.float32)
        towards = self.cameras[0, 2, :3] * [-1, -1, 0] + [0, 0, 1]
        lamps = unit(towards + rng.normal(0, [[0.4], [0.7], [1.0]], (3, 3)))
        powers = np.outer([0.35, 0.2, 0.15], np.ones(3)).astype(np.float32)
        self.lighting = Lighting(lamps, powers, 0.52, rng.uniform(0.1, 0.22), rng.uniform(40, 120), shadows=False)

    def frames(self, rng: Generator) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each frame (H, W, 3) of uint8 as the sensor gives it, and the mask of the object's visible part."""
        count = len(self.poses)
        for number, gain in enumerate(np.exp(0.08 * wander(count, 1, 3, rng) + 0.01 * wander(count, 3, 2, rng))):
            image, mask = self.frame(number)
            image = cv2.transform(cv2.GaussianBlur(image, (3, 3), 0.5), np.diag(255 * gain))
            image = image + 2.5 * rng.standard_normal(image.shape, np.float32)
            yield np.rint(image.clip(0, 255)).astype(np.uint8), mask

    def frame(self, number: int) -> tuple[np.ndarray, np.ndarray]:
        camera, pose = self.cameras[number], self.poses[number]
        image, lighting = self.room.draw(self.K, camera, self.size), self.lighting.turned(camera[:, :3])
        across = SAMPLES * self.K[0, 0] / pose[2, 3]
        layer, nearness = self.layer(self.solid, pose, lighting, lambda hits: self.paint.colours(hits, across), SAMPLES)
        image, mask = over(layer, image), layer[..., 3] >= 0.5
        if self.joints is not None:
            mesh = hand_mesh(self.joints[number])
            pose = np.column_stack([mesh.extents.max() * np.eye(3), mesh.bounds.mean(0)])
            hand, hand_nearness = self.layer(Solid(mesh), pose, lighting, lambda _: self.skin, 1)
            before = hand_nearness * layer[..., 3] >= nearness
            shadow = cv2.blur(np.roll(hand[..., 3], len(mask) // 60, 0), (len(mask) // 25 + 1,) * 2) * layer[..., 3]
            image *= (1 - 0.3 * shadow)[..., None]
            image, mask = over(cv2.GaussianBlur(hand * before[..., None], (3, 3), 0.5), image), mask & ~before
        return image, mask

    def layer(
        self, solid: Solid, pose: np.ndarray, lighting: Lighting, colours: Callable[[Hits], np.ndarray], samples: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """RGBA (H, W, 4) and inverse depth (H, W), both times the opacity. Rays are cast only around the solid."""
        xy = projected(solid.outline[None], self.K @ pose)[0]
        margin = 2 + 0.04 * np.ptp(xy, axis=0).max()  # The outline is only a sample of the vertices.
        left, top = (xy.min(0) - margin).clip(0, np.subtract(self.size, 1)).astype(int)
        right, bottom = (xy.max(0) + margin).clip([left + 1, top + 1], self.size).astype(int)
        box = np.array([[1, 0, 0.5 - left - 0.5 / samples], [0, 1, 0.5 - top - 0.5 / samples], [0, 0, 1 / samples]])
        width, height = right - left, bottom - top
        hits = solid.cast(samples * box @ self.K, pose, (samples * width, samples * height))
        fine = np.zeros((samples**2 * width * height, 5), np.float32)
        if len(hits.pixels):
            shaded, depth = lighting.shade(solid, hits, colours(hits), pose), hits.points @ pose[2, :3] + pose[2, 3]
            fine[hits.pixels] = np.column_stack([shaded, np.ones_like(depth), 1 / depth])
        fine, whole = fine.reshape(samples * height, -1, 5), np.zeros((*self.size[::-1], 5), np.float32)
        whole[top:bottom, left:right] = cv2.resize(fine, (width, height), interpolation=cv2.INTER_AREA)
        return whole[..., :4], whole[..., 4]

    def sees(self, points: np.ndarray, number: int, mask: np.ndarray) -> np.ndarray:
        """Which of the surface's points the frame shows."""
        pose = self.poses[number]
        origin = camera_centre(pose).astype(np.float32)
        first = self.solid.scene.run(np.broadcast_to(origin, points.shape), points - origin, query="DISTANCE")
        rays = (points - origin) @ (self.K @ pose[:, :3]).T
        x, y = np.rint(rays[:, :2] / rays[:, 2:] + 1).clip(0, np.add(self.size, 1)).astype(int).T
        return (first > 0.999) & np.pad(mask, 1)[y, x]


def motion(held: bool, count: int, rng: Generator) -> tuple[np.ndarray, np.ndarray]:
    """`cam_from_world` and `cam_from_object`, each (T, 3, 4), for a camera about two units away."""
    speed = np.exp(0.25 * wander(count, 1, 5, rng)[:, 0])
    turn = rng.uniform(0, 2 * np.pi) + rng.choice([-2, 2]) * np.pi * speed.cumsum() / speed.sum()
    drift = wander(count, 3, 2, rng)
    if held:
        azimuth, elevation = 0.015 * drift[:, 0], 0.35 + 0.015 * drift[:, 1]
    else:
        azimuth, elevation = turn, (0.6 + 0.2 * drift[:, 1]).clip(0.15)
    places = np.column_stack([np.cos(azimuth), np.sin(azimuth), np.tan(elevation)]) * np.cos(elevation)[:, None]
    cameras = np.array([look_at(place, np.zeros(3)) for place in places * (2 + 0.06 * drift[:, 2:])])
    shake = 0.003 * wander(count, 3, 25, rng) + wander(count, 3, 3, rng) * (0.008 if held else [0.015, 0.025, 0.05])
    cameras = Rotation.from_rotvec(shake).as_matrix() @ cameras
    if not held:
        return cameras, cameras.copy()
    tilt = Rotation.from_rotvec(wander(count, 3, 2, rng) * [0.25, 0.45, 0] + 0.008 * wander(count, 3, 20, rng))
    world_from_object = np.tile(np.eye(4), (count, 1, 1))
    world_from_object[:, :3, :3] = (tilt * Rotation.from_rotvec(turn[:, None] * [0, 0, 1])).as_matrix()
    world_from_object[:, :3, 3] = 0.05 * wander(count, 3, 4, rng)
    return cameras, cameras @ world_from_object


def wander(count: int, channels: int, cycles: float, rng: Generator) -> np.ndarray:
    """(count, channels): smooth noise of about unit deviation, with up to `cycles` waves in the video."""
    rates, phases = rng.uniform(0.3, 1, (3, 1, channels)) * cycles, rng.random((3, 1, channels))
    return np.sin(2 * np.pi * (rates * np.arange(count)[:, None] / count + phases)).sum(0) / 1.5**0.5


def over(layer: np.ndarray, image: np.ndarray) -> np.ndarray:
    clear = cv2.cvtColor(1 - layer[..., 3], cv2.COLOR_GRAY2RGB)
    return image * clear + cv2.cvtColor(layer, cv2.COLOR_RGBA2RGB)


def write_truth(folder: Path, shot: Shot, mesh: trimesh.Trimesh, seen: np.ndarray) -> None:
    scale, centre, K, truth = mesh.extents.max(), mesh.bounds.mean(0), shot.K, folder / "truth"
    truth.mkdir()
    np.savetxt(folder / "intrinsics.txt", K, "%.3f")
    camera = " ".join(f"{value:.3f}" for value in (K[0, 0], K[1, 1], *(K[:2, 2] + 0.5)))  # COLMAP's pixel centres.
    (truth / "cameras.txt").write_text(f"1 PINHOLE {shot.size[0]} {shot.size[1]} {camera}\n")
    with (truth / "images.txt").open("w") as file:
        for number, pose in enumerate(shot.poses):
            quaternion = Rotation.from_matrix(pose[:, :3]).as_quat(scalar_first=True)
            values = " ".join(f"{value:.9f}" for value in (*quaternion, *(scale * pose[:, 3] - pose[:, :3] @ centre)))
            file.write(f"{number + 1} {values} 1 {number:06}.jpg\n\n")
    (truth / "points3D.txt").touch()
    trimesh.PointCloud(scale * seen + centre).export(truth / "surface.ply")

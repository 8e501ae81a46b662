"""Pairs of views of an object, with exact correspondences and covisibility."""

from dataclasses import dataclass, replace

import cv2
import numpy as np
from numpy.random import Generator
from scipy.spatial.transform import Rotation

from oma_features.synthetic.hands import hand, ragged, skin
from oma_features.synthetic.lighting import Lighting
from oma_features.synthetic.paints import Paint
from oma_features.synthetic.solids import Solid
from oma_features.synthetic.warps import ViewPair, relight

SAME_POINT = 0.01  # Two surface points this close, in lengths of the object, are one.
NOWHERE = 9.0  # Every coordinate of a pixel that does not show the object.


@dataclass(frozen=True)
class ObjectView:
    image: np.ndarray  # (H, W, 3) float32 in [0, 1]
    points: np.ndarray  # (H, W, 3) float32 in the object's frame, where its longest side is 1; or `NOWHERE`
    projection: np.ndarray  # (3, 4), from that frame to pixels

    @property
    def mask(self) -> np.ndarray:
        return self.points[..., 0] != NOWHERE


@dataclass(frozen=True)
class ObjectPair(ViewPair):
    points: np.ndarray  # (2, H, W, 3), as in `ObjectView`
    known: np.ndarray  # (2, H, W): false where `visible` says nothing, since the truth is not known


@dataclass(frozen=True)
class ObjectRanges:
    """How the views of a pair differ, and the shares of pairs that get each kind of trouble."""

    max_angle_deg: float = 70.0
    roll_deg: float = 15.0  # Standard deviation. One pair in six gets three times as much.
    hands: float = 0.4
    ragged: float = 0.5
    unmasked: float = 0.1  # These keep their background, which is then to be matched too.


def rendered_views(solid: Solid, paint: Paint, size: int, ranges: ObjectRanges, rng: Generator) -> list[ObjectView]:
    """Two views on black. Either the camera moves under fixed lights, or the object turns before it."""
    upright = Rotation.from_euler("zx", [rng.uniform(0, 360), rng.uniform(80, 150)], degrees=True)
    first = upright if rng.random() < 0.5 else Rotation.random(rng=rng)
    heading = rng.normal(np.pi / 2, 0.4) + np.pi * rng.integers(2) if rng.random() < 0.5 else rng.uniform(0, 2 * np.pi)
    angle = np.radians(ranges.max_angle_deg) * rng.triangular(0, 0.35, 1)
    turn = Rotation.from_rotvec(angle * np.array([np.cos(heading), np.sin(heading), 0]))
    roll = Rotation.from_euler("z", rng.normal(0, ranges.roll_deg) * (3 if rng.random() < 1 / 6 else 1), degrees=True)
    stretch = np.diag(np.exp(rng.normal(0, 0.17, 3)) * [rng.choice([-1, 1]), 1, 1])
    lighting, distance = Lighting.random(rng), rng.uniform(1.5, 4)
    lightings = lighting, lighting.turned((roll * turn).as_matrix()) if rng.random() < 0.5 else lighting
    aim, zoom = 0.3 * solid.outline[rng.integers(len(solid.outline))], rng.uniform(0.75, 1.1)
    views = []
    for rotation, light in zip((first, roll * turn * first), lightings, strict=True):
        pose = np.column_stack([rotation.as_matrix() @ stretch, rng.normal([0, 0, 1], 0.08) * distance])
        K = framing(solid, pose, aim, size, zoom * np.exp(rng.normal(0, 0.08)), rng)
        views.append(rendered(solid, paint, light, K, pose, size))
    return views


def framing(solid: Solid, pose: np.ndarray, aim: np.ndarray, size: int, zoom: float, rng: Generator) -> np.ndarray:
    """Intrinsics with which the object about fills the view. A long one is cut off, around `aim`."""
    xy = projected(np.vstack([solid.outline, aim])[None], pose)[0]
    low, high = xy.min(0), xy.max(0)
    focal = zoom * size / ((high - low).max() ** 0.6 * (high - low).min() ** 0.4)
    spare = np.maximum(0, (high - low - size / focal) / 2)
    middle = xy[-1].clip((low + high) / 2 - spare, (low + high) / 2 + spare)
    centre = (size - 1) / 2 - focal * middle + rng.normal(0, size / 30, 2)
    return np.array([[focal, 0, centre[0]], [0, focal, centre[1]], [0, 0, 1]])


def rendered(solid: Solid, paint: Paint, lighting: Lighting, K: np.ndarray, pose: np.ndarray, size: int) -> ObjectView:
    hits = solid.cast(K, pose, (size, size))
    image, points = np.zeros((size * size, 3), np.float32), np.full((size * size, 3), NOWHERE, np.float32)
    if len(hits.pixels):
        image[hits.pixels] = lighting.shade(solid, hits, paint.colours(hits, K[0, 0] / pose[2, 3]), pose)
        points[hits.pixels] = hits.points
    return ObjectView(image.reshape(size, size, 3), points.reshape(size, size, 3), K @ pose)


def projected(points: np.ndarray, projection: np.ndarray) -> np.ndarray:
    return cv2.perspectiveTransform(points.astype(np.float32, copy=False), projection)


def correspondences(views: list[ObjectView]) -> tuple[np.ndarray, np.ndarray]:
    """`warps` and `visible`, as a `ViewPair` holds them."""
    warps, visible = [], []
    for view, other in zip(views, views[::-1], strict=True):
        warps.append(warp := projected(view.points, other.projection) * view.mask[..., None])
        gap = cv2.remap(other.points, warp, None, cv2.INTER_LINEAR, borderValue=(-NOWHERE,) * 3) - view.points
        visible.append(view.mask & (np.einsum("ijk,ijk->ij", gap, gap) < SAME_POINT**2))
    return np.stack(warps), np.stack(visible)


def photographed(views: list[ObjectView], backdrop: ViewPair, ranges: ObjectRanges, rng: Generator) -> ObjectPair:
    """Put hands before the views and the backdrop behind them, add a camera's faults, and cut out the object."""
    held, rough, whole = rng.random(3) < [ranges.hands, ranges.ragged, ranges.unmasked]
    size, images, covered = len(views[0].image), [], []
    grip = rng.integers(2**31)
    for i, view in enumerate(views):
        image, cover = view.image.copy(), view.mask
        cv2.copyTo(backdrop.images[i], (~cover).view(np.uint8), image)
        if held:
            fingers = hand(size, np.random.default_rng(grip + i * (grip % 2)), rng)  # Half keep their grip.
            image = skin(image, fingers, np.random.default_rng(grip))
            views[i], cover = replace(view, points=np.where(fingers[..., None], NOWHERE, view.points)), cover | fingers
        images.append(recorded(image, rng))
        covered.append(cover)
    warps, visible = correspondences(views)
    masks = np.stack([view.mask for view in views])
    if whole:
        free = backdrop.visible & ~np.stack(covered) & ~at_partner(np.stack(covered), backdrop.warps)
        warps, visible = np.where(masks[..., None], warps, backdrop.warps), visible | free
        masks = np.ones_like(masks)
    elif rough:
        masks = np.stack([ragged(mask, rng) for mask in masks])
        visible &= masks & at_partner(masks, warps)
    points = np.stack([view.points for view in views])
    return ObjectPair(np.stack(images) * masks[..., None], warps, visible, masks, points, np.ones_like(masks))


def at_partner(flags: np.ndarray, warps: np.ndarray) -> np.ndarray:
    return np.stack([cv2.remap(flags[1 - i].view(np.uint8), warps[i], None, cv2.INTER_NEAREST) > 0 for i in range(2)])


def recorded(image: np.ndarray, rng: Generator) -> np.ndarray:
    """As a camera would give it: softened, exposed differently, noisy and compressed."""
    image = relight(cv2.GaussianBlur(image, (5, 5), rng.uniform(0.4, 0.9)), rng, most=0.5)
    _, file = cv2.imencode(
        ".jpg", cv2.convertScaleAbs(image, alpha=255), [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(55, 98))]
    )
    return np.multiply(np.asarray(cv2.imdecode(file, cv2.IMREAD_COLOR)), 1 / 255, dtype=np.float32)

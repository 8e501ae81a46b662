"""Pairs of views made from single photos: random warps, a foreground layer with parallax, and changes of light."""

from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator


@dataclass(frozen=True)
class ViewPair:
    """Two views of one scene. The first axis is the view."""

    images: np.ndarray  # (2, H, W, 3) float32 in [0, 1]
    warps: np.ndarray  # (2, H, W, 2): where each pixel lies in the other view
    visible: np.ndarray  # (2, H, W): whether the other view shows it
    masks: np.ndarray  # (2, H, W): what is to be matched


@dataclass(frozen=True)
class WarpedPair(ViewPair):
    photo: int  # Which photo lies behind any foreground layer.
    view_from_photo: np.ndarray  # (2, 3, 3) for that photo, which is mirrored beyond its edges


@dataclass(frozen=True)
class WarpRanges:
    """How far the two views of a pair differ. Scale and tilt are the largest ratios between them."""

    rotation_deg: float = 15.0  # Standard deviation, for each view.
    scale: float = 2.0
    tilt: float = 3.2
    perspective: float = 0.15
    foreground: float = 0.25  # The share of pairs with a second, occluding layer.


def warped_pair(photos: Sequence[np.ndarray], size: int, ranges: WarpRanges, rng: Generator) -> WarpedPair:
    """Two `size`×`size` views of a random place in one of the photos (uint8 RGB)."""
    view_from_plane = random_views(size, ranges, rng)
    images, photo, view_from_photo = render_plane(photos, view_from_plane, size, rng)
    warps = plane_warps(view_from_plane, size)
    front = np.zeros((2, size, size), np.float32)
    if rng.random() < ranges.foreground:
        view_from_front = np.stack([translation(*rng.normal(0, size / 24, 2)) @ view for view in view_from_plane])
        outline = random_outline(size, rng)
        for view in range(2):
            corners = cv2.perspectiveTransform(outline[None], view_from_front[view])
            cv2.fillPoly(front[view], [np.round(corners * 16).astype(np.int32)], 1.0, shift=4)
        alpha = np.stack([cv2.GaussianBlur(layer, (3, 3), 0.6) for layer in front])[..., None]
        images += alpha * (render_plane(photos, view_from_front, size, rng)[0] - images)
        warps = np.where(front[..., None] > 0, plane_warps(view_from_front, size), warps)

    visible = np.empty((2, size, size), bool)
    for view in range(2):
        there = cv2.remap(front[1 - view], warps[view], None, cv2.INTER_NEAREST, borderValue=-1)
        visible[view] = (there == front[view]) & (cv2.blur(front[view], (2, 2)) == front[view])
    images = images[..., rng.permutation(3)] if rng.random() < 0.5 else images
    images = np.stack([relight(np.ascontiguousarray(image), rng) for image in images])
    if rng.random() < 0.2:
        images[:] = images @ np.full((3, 3), 1 / 3, np.float32)
    return WarpedPair(images, warps, visible, np.ones_like(visible), photo, view_from_photo)


def translation(x: float, y: float) -> np.ndarray:
    return np.array([[1, 0, x], [0, 1, y], [0, 0, 1.0]])


def rotation(radians: float) -> np.ndarray:
    cos, sin = np.cos(radians), np.sin(radians)
    return np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])


def random_views(size: int, ranges: WarpRanges, rng: Generator) -> np.ndarray:
    """Two homographies (2, 3, 3) from a plane, whose origin both views look at, to the views' pixels."""
    zoom, tilt = ranges.scale ** (rng.triangular(-1, 0, 1) / 2), ranges.tilt ** (rng.random() ** 1.5 / 4)
    # Cameras mostly move sideways, which squeezes the picture along x.
    axis = rotation(rng.uniform(0, np.pi) if rng.random() < 0.6 else rng.normal(0, 0.25))
    views = []
    for scale, sign in zip((1 / zoom, zoom), rng.permutation([-1, 1]), strict=True):
        stretch = axis @ np.diag([tilt**sign, tilt**-sign, 1]) @ axis.T
        lean = np.diag([scale, scale, 1])
        lean[2, :2] = rng.uniform(-1, 1, 2) * ranges.perspective / size
        turn = rotation(np.radians(ranges.rotation_deg) * rng.normal() * rng.choice([0.3, 1]))
        views.append(translation(*(size - 1) / 2 + rng.uniform(-6, 6, 2)) @ turn @ lean @ stretch)
    return np.stack(views)


def random_outline(size: int, rng: Generator) -> np.ndarray:
    """A polygon on the plane that covers part of the views."""
    angles = np.sort(rng.uniform(0, 2 * np.pi, rng.integers(4, 16)))
    radii = size * rng.uniform(0.3, 0.6) * rng.uniform(0.7, 1.0, len(angles))
    return np.stack([np.cos(angles), np.sin(angles)], 1) * radii[:, None] + rng.uniform(-0.4, 0.4, 2) * size


def plane_warps(view_from_plane: np.ndarray, size: int) -> np.ndarray:
    pixels = np.stack(np.meshgrid(*[np.arange(size, dtype=np.float32)] * 2), -1)
    view1_from_view0 = view_from_plane[1] @ np.linalg.inv(view_from_plane[0])
    return np.stack([cv2.perspectiveTransform(pixels, h) for h in (view1_from_view0, np.linalg.inv(view1_from_view0))])


def render_plane(
    photos: Sequence[np.ndarray], view_from_plane: np.ndarray, size: int, rng: Generator
) -> tuple[np.ndarray, int, np.ndarray]:
    """Lay a photo on the plane, at a random place, scale and turn: both views, its index, and `view_from_photo`."""
    turn = rng.integers(4) * np.pi / 2 if rng.random() < 0.5 else 0.0
    scale = 2 ** rng.uniform(-0.9, 0.3)
    index, centre = textured_place(photos, size / scale, rng)
    photo = photos[index]
    plane_from_photo = np.diag([scale * rng.choice([-1, 1]), scale, 1]) @ rotation(turn) @ translation(*-centre)
    twice = np.array([[2, 0, 0.5], [0, 2, 0.5], [0, 0, 1]])  # Drawn at twice the size and halved, against aliasing.
    views = [
        cv2.warpPerspective(photo, twice @ view @ plane_from_photo, (2 * size,) * 2, borderMode=cv2.BORDER_REFLECT_101)
        for view in view_from_plane
    ]
    halved = np.stack([cv2.resize(view, (size, size), interpolation=cv2.INTER_AREA) for view in views])
    return halved.astype(np.float32) / 255, index, view_from_plane @ plane_from_photo


def textured_place(photos: Sequence[np.ndarray], extent: float, rng: Generator) -> tuple[int, np.ndarray]:
    """The photo's index and the centre (x, y) of the most detailed of three random windows."""
    places, details = [], []
    for index in rng.integers(len(photos), size=3):
        photo = photos[index]
        shape = np.array(photo.shape[1::-1])
        half = np.minimum(extent / 2, shape / 2 - 1).astype(int)
        x, y = centre = rng.integers(half, shape - half)
        window = photo[y - half[1] : y + half[1] + 1 : 4, x - half[0] : x + half[0] + 1 : 4, 1]
        places.append((int(index), centre))
        details.append(np.abs(cv2.Laplacian(window, cv2.CV_32F)).clip(max=20).mean())
    return places[np.argmax(details)]


def relight(image: np.ndarray, rng: Generator, most: float = 1.0) -> np.ndarray:
    """Change one view's gamma, shading, contrast, colour balance, focus and noise."""
    size = image.shape[1::-1]
    strength = most * rng.uniform(0.2, 1.0)
    image = cv2.pow(image.clip(min=1e-4), float(np.exp(rng.normal(0, 0.35 * strength))))
    shading = cv2.resize(rng.normal(0, 0.3 * strength, (4, 4)).astype(np.float32), size, interpolation=cv2.INTER_CUBIC)
    if rng.random() < 0.15 * most:  # The edge of a cast shadow.
        shading = shading - rng.uniform(0.2, 0.8) * cv2.GaussianBlur(
            (shading < 0).astype(np.float32), (0, 0), rng.uniform(1, 3)
        )
    gain = np.exp(rng.normal(-0.1, 0.35) * strength + rng.normal(0, 0.07 * strength, 3))
    colour = np.column_stack([np.diag(gain), np.full(3, rng.normal(0.02, 0.07) * strength)])
    image = cv2.transform(image * np.exp(shading)[..., None], colour)
    if rng.random() < 0.35 * most:
        image = cv2.GaussianBlur(image, (0, 0), rng.uniform(0.3, 1.4), sigmaY=rng.uniform(0.3, 1.4))
    elif rng.random() < 0.4:  # Warping softens; cameras sharpen.
        image = image + rng.uniform(0.3, 1.2) * (image - cv2.GaussianBlur(image, (0, 0), 1.0))
    noise = rng.standard_normal((*image.shape[:2], 1), np.float32) * (0.025 * rng.random() ** 2)
    return (image + noise).clip(0, 1)

"""The dense cloud: each keyframe's depth from its flows, checked against the other keyframes and the masks."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import cv2
import numpy as np
from scipy.spatial import cKDTree

from oma_features.geometry.absolute import transform
from oma_features.geometry.bundle import Bundle
from oma_features.geometry.poses import camera_centre
from oma_features.objects.cutouts import Cutout
from oma_features.objects.keyframes import KeyframeGraph
from oma_features.objects.poses import Solution
from oma_features.zoo.sampling import expected_error

MIN_POINTS = 100
MIN_CERTAINTY = 0.03  # Low, since other keyframes check each depth.
CHECKERS = 8  # The keyframes that do.
NEIGHBOURS = 24  # The points that give a plane.
MAX_EXTRA_MISSES = 0.1  # Of the masks, as a share.
# In the widths of a cutout's pixel on the object.
MAX_ERROR_PX = 20.0
TOLERANCE_PX = 3.0
CELL_PX = 2.0
MASK_MARGIN_PX = 2


@dataclass(frozen=True, eq=False)
class Cloud:
    points: np.ndarray  # (N, 3)
    colours: np.ndarray  # (N, 3) uint8
    normals: np.ndarray  # (N, 3), outwards
    spacing: float


@dataclass(frozen=True, eq=False)
class Depths:
    """The points along the rays of one keyframe's grid."""

    grid: np.ndarray
    points: np.ndarray
    weights: np.ndarray  # One over the squared error of each depth, in pixels' widths.
    eye: np.ndarray


def dense_cloud(graph: KeyframeGraph, solution: Solution) -> Cloud | None:
    keyframes = {frame: graph.keyframes[frame] for frame in solution.points}
    pixel = pixel_width(keyframes, solution)
    depths = {frame: depths_of(frame, graph, solution, pixel) for frame in keyframes}
    parts = [fused(frame, depths, keyframes, solution, pixel) for frame in keyframes]
    points, weights, colours, eyes = (np.concatenate(column) for column in zip(*parts, strict=True))
    if len(points) < MIN_POINTS:
        return None

    # A hand hides part of the object, so a true point too falls outside some masks: as often as the anchors do.
    anchors = np.concatenate(list(solution.points.values()))
    anchors = anchors[np.isfinite(anchors[:, 0])]
    usual = np.percentile(outside_masks(anchors[:: len(anchors) // 2000 + 1], keyframes, solution), 97)
    cells = np.unique(np.floor(points / (CELL_PX * pixel)).astype(np.int64) @ [1, 2**20, 2**40], return_inverse=True)[1]
    total = np.bincount(cells, weights)
    columns = np.column_stack([points, colours, eyes - points]) * weights[:, None]
    points, colours, sight = np.split(np.stack([np.bincount(cells, each) / total for each in columns.T], 1), 3, 1)
    points, normals = smoothed(points, total, sight)
    kept = outside_masks(points, keyframes, solution) <= usual + MAX_EXTRA_MISSES
    cloud = Cloud(points[kept], colours[kept].round().astype(np.uint8), normals[kept], CELL_PX * pixel)
    return cloud if kept.sum() >= MIN_POINTS else None


def pixel_width(keyframes: Mapping[int, Cutout], solution: Solution) -> float:
    """The length on the object that a cutout's pixel typically covers."""
    widths = [
        transform(solution.points[frame], solution.poses[frame])[:, 2]
        * cutout.crop.zoom[0]
        / solution.views[frame].K[0, 0]
        for frame, cutout in keyframes.items()
    ]
    return float(np.nanmedian(np.concatenate(widths)))


def depths_of(frame: int, graph: KeyframeGraph, solution: Solution, pixel: float) -> Depths:
    host, grid = graph.keyframes[frame], graph.keyframes[frame].grid
    partners = [seen.frame for seen in solution.sightings if seen.host == frame and seen.frame in solution.points]
    columns = [(np.empty(0, int), np.empty(0, int), np.empty((0, 2)), np.empty(0))]
    for camera, partner in enumerate(partners, 1):
        other, view = graph.keyframes[partner], solution.views[partner]
        record = graph.matched(host, other)
        rows = np.flatnonzero((record["certainty"] > MIN_CERTAINTY) & other.picture.allows(record["flow"]))
        errors = expected_error(record["certainty"][rows]) * other.crop.zoom[0]
        seen = view.rays(other.crop.to_image(record["flow"][rows]))
        columns.append((rows, np.full(len(rows), camera), seen, view.K[0, 0] / errors))
    poses = np.stack([solution.poses[each] for each in (frame, *partners)])
    rays, sightings = (
        solution.views[frame].rays(host.crop.to_image(grid)),
        map(np.concatenate, zip(*columns, strict=True)),
    )
    bundle, information = Bundle(poses, np.zeros(len(grid), int), rays, np.ones(len(grid)), *sightings).triangulated()
    weights = information * (bundle.inverse_depths * pixel) ** 2
    kept = weights > 1 / MAX_ERROR_PX**2
    return Depths(grid[kept], bundle.positions()[kept], weights[kept], camera_centre(poses[0]))


def fused(
    frame: int, depths: Mapping[int, Depths], keyframes: Mapping[int, Cutout], solution: Solution, pixel: float
) -> tuple[np.ndarray, ...]:
    """A keyframe's points that its neighbours see too, moved to where they agree: with weights, colours and eyes."""
    own, axes = depths[frame], {each: solution.poses[each][2, :3] for each in depths}
    neighbours = sorted(depths.keys() - {frame}, key=lambda other: -axes[other] @ axes[frame])[:CHECKERS]
    sums, total = own.points * own.weights[:, None], own.weights.copy()
    support, against = np.zeros((2, len(total)))
    for other in (each for each in neighbours if len(depths[each].grid) and len(total)):
        theirs, cutout = depths[other], keyframes[other]
        xy, z = seen_from(own.points, cutout, solution)
        rows = nearest_rows(theirs.grid, xy, cutout)
        gaps = (transform(theirs.points, solution.poses[other])[rows, 2] - z) / pixel
        tolerance = TOLERANCE_PX + 0.5 * np.sqrt(1 / own.weights + 1 / theirs.weights[rows])
        agrees = (rows >= 0) & (np.abs(gaps) < tolerance)
        weights = agrees * theirs.weights[rows]
        sums += weights[:, None] * (own.points + (own.points - theirs.eye) * (gaps * pixel / z)[:, None])
        total, support = total + weights, support + agrees
        against += (rows >= 0) & (gaps > 2 * tolerance)  # It would hide what the other keyframe sees.
    kept = support > against
    eyes = np.tile(own.eye, (kept.sum(), 1))
    return sums[kept] / total[kept, None], total[kept], keyframes[frame].colours_at(own.grid[kept]), eyes


def seen_from(points: np.ndarray, cutout: Cutout, solution: Solution) -> tuple[np.ndarray, np.ndarray]:
    """Pixels of the cutout, and depths."""
    local = transform(points, solution.poses[cutout.frame])
    return np.nan_to_num(cutout.crop.from_image(solution.views[cutout.frame].pixels(local)), nan=-1e3), local[:, 2]


def nearest_rows(grid: np.ndarray, xy: np.ndarray, cutout: Cutout) -> np.ndarray:
    """For each point, the row of `grid` whose cell it lies in, or -1."""
    table = np.full(np.array(cutout.picture.size) // cutout.step + 3, -1)
    table[tuple((grid / cutout.step + 1).astype(int).T)] = np.arange(len(grid))
    return table[tuple(np.rint(xy / cutout.step + 1).clip(0, np.array(table.shape) - 1).astype(int).T)]


def outside_masks(points: np.ndarray, keyframes: Mapping[int, Cutout], solution: Solution) -> np.ndarray:
    """For each point, the share of the keyframes in whose frame it lies and whose mask it misses."""
    missed = np.zeros(len(points))
    for frame, cutout in keyframes.items():
        xy = seen_from(points, cutout, solution)[0]
        wider = cv2.dilate(cutout.crop.mask.view(np.uint8), np.ones((3, 3), np.uint8), iterations=MASK_MARGIN_PX) > 0
        framed = (cutout.crop.to_image(xy) >= 0) & (cutout.crop.to_image(xy) < solution.views[frame].photo.size)
        missed += framed.all(1) & ~replace(cutout.picture, mask=wider).allows(xy)
    return missed / len(keyframes)


def smoothed(points: np.ndarray, weights: np.ndarray, sight: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Move each point onto the plane of its neighbours, and give that plane's normal. `sight` points to its cameras."""
    near = cKDTree(points).query(points, min(NEIGHBOURS, len(points)))[1].reshape(len(points), -1)
    shares = weights[near] * (np.einsum("nka,na->nk", sight[near], sight) > 0)  # Not the far side of a thin wall.
    shares /= shares.sum(1, keepdims=True)
    offsets = points[near] - points[:, None]
    means = np.einsum("nk,nka->na", shares, offsets)
    offsets -= means[:, None]
    normals = np.linalg.eigh((offsets * shares[..., None]).mT @ offsets)[1][..., 0]
    normals *= np.where(np.vecdot(normals, sight) < 0, -1, 1)[:, None]
    return points + normals * np.vecdot(normals, means)[:, None], normals

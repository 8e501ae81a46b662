"""From matches that belong to one pair each to keypoints that all pairs share, and so to tracks.

Match ends that lie close together become one keypoint. The keypoints then move, all at once, until each refined
match again says what its alignment measured.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numba
import numpy as np
from scipy.sparse import coo_array, diags_array
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import LinearOperator, cg

from oma_features.colmap.database import VerifiedPair
from oma_features.core.parallel import run_all
from oma_features.geometry.grouping import group_points
from oma_features.sfm.collection import Collection, Pair
from oma_features.sfm.view_graph import Edge, ViewGraph

# In working pixels.
SNAP_PX = 3.0
MAX_RESIDUAL_PX = 0.7
ROBUST_SCALE_PX = 0.3
STIFFNESS = 0.01  # How much a keypoint resists moving, as a share of one match's pull.


@dataclass(frozen=True, eq=False)
class Tracks:
    keypoints: list[np.ndarray]  # (N, 2) for each image
    colours: list[np.ndarray]  # (N, 3) uint8
    pairs: list[VerifiedPair]
    zoom: float  # Image pixels to a working pixel, for a typical image.

    def lengths(self) -> np.ndarray:
        """The number of keypoints in each track."""
        lengths = np.bincount(track_labels(self.keypoints, self.pairs)[1])
        return lengths[lengths > 1]

    def among(self, images: Sequence[int]) -> "Tracks":
        """Only these images, numbered anew in this order."""
        new = {image: number for number, image in enumerate(images)}
        pairs = [pair for pair in self.pairs if pair.image0 in new and pair.image1 in new]
        pairs = [replace(pair, image0=new[pair.image0], image1=new[pair.image1]) for pair in pairs]
        return Tracks([self.keypoints[i] for i in images], [self.colours[i] for i in images], pairs, self.zoom)


def track_labels(keypoints: Sequence[np.ndarray], pairs: Sequence[VerifiedPair]) -> tuple[np.ndarray, np.ndarray]:
    """With all images' keypoints in one list: where each image starts and the last ends, and each keypoint's track."""
    starts = np.cumsum([0, *map(len, keypoints)], dtype=np.int32)
    links = np.concatenate([np.empty((0, 2), np.int32), *(p.indices + starts[[p.image0, p.image1]] for p in pairs)])
    graph = coo_array((np.ones(len(links), bool), links.T), (starts[-1],) * 2)
    return starts, connected_components(graph, directed=False)[1]


def build_tracks(collection: Collection, graph: ViewGraph) -> Tracks:
    zooms = np.array([max(1, max(photo.size) / collection.chain.max_size) for photo in collection.photos])
    keypoints, pairs = merge_matches(graph.inlier_counts, graph.edge, zooms)

    def look(image: int) -> tuple[np.ndarray, np.ndarray]:
        """Which keypoints are still inside the image and its mask, now that they have moved, and their colours."""
        picture = collection.picture(collection.photos[image], 0)
        allowed = picture.allows(keypoints[image])
        x, y = np.rint(picture.to_working(keypoints[image][allowed])).astype(int).T
        return allowed, picture.bytes[y, x]

    allowed, colours = zip(*run_all(look, range(len(zooms)), "Colouring", collection.progress), strict=True)
    new_rows = [np.where(each, np.cumsum(each, dtype=np.int32) - 1, -1) for each in allowed]
    for i, pair in enumerate(pairs):
        indices = np.column_stack(
            [new_rows[pair.image0][pair.indices[:, 0]], new_rows[pair.image1][pair.indices[:, 1]]]
        )
        pairs[i] = replace(pair, indices=indices[(indices >= 0).all(1)])
    keypoints = [xy[each] for xy, each in zip(keypoints, allowed, strict=True)]
    return Tracks(keypoints, list(colours), [pair for pair in pairs if len(pair.indices)], float(np.median(zooms)))


def merge_matches(
    counts: Mapping[Pair, int], edge: Callable[[Pair], Edge], zooms: np.ndarray
) -> tuple[list[np.ndarray], list[VerifiedPair]]:
    """Each image's keypoints, and one-to-one matches between them.

    `counts` has the inliers of each pair's `edge`, which is read once. `zooms` is image pixels to a working pixel.
    """
    pairs = sorted(counts, key=lambda pair: -counts[pair])
    if not pairs:
        return [np.empty((0, 2)) for _ in zooms], []
    stops = np.cumsum([counts[pair] for pair in pairs])
    spans = {pair: slice(stop - counts[pair], stop) for pair, stop in zip(pairs, stops, strict=True)}
    ends, maps = np.empty((2, stops[-1], 2), np.float32), np.empty((stops[-1], 2, 2), np.float32)
    geometries, aligned, detected = {}, False, False
    for (i, j), span in spans.items():
        found = edge((i, j))
        matches, geometries[i, j] = found.inliers, found.F
        ends[:, span] = matches.keypoints0.numpy() / zooms[i], matches.keypoints1.numpy() / zooms[j]
        if matches.affines is not None:
            maps[span], aligned = matches.affines.numpy() * (zooms[i] / zooms[j]), True
        detected |= matches.indices is not None

    nodes, positions, starts = cluster(ends, spans, len(zooms), 0.01 if detected and not aligned else SNAP_PX)
    if aligned:
        positions, residuals = settle(positions, nodes, ends, maps)
    else:
        residuals = np.linalg.norm(positions[nodes] - ends, axis=2).sum(0)
    kept, used = {}, np.zeros(len(positions), bool)
    for pair, span in spans.items():
        rows = span.start + np.argsort(residuals[span], kind="stable")
        rows = rows[residuals[rows] < MAX_RESIDUAL_PX] if aligned else rows
        for side in nodes:  # Of the matches that share a keypoint within a pair, the closest stays.
            rows = rows[np.sort(np.unique(side[rows], return_index=True)[1])]
        kept[pair] = nodes[:, np.sort(rows)].T
        used[kept[pair]] = True

    before = np.concatenate([[0], np.cumsum(used)]).astype(np.int32)  # How many nodes in use come before each.
    keypoints = [xy * zoom for xy, zoom in zip(np.split(positions[used], before[starts[1:]]), zooms, strict=True)]
    merged = (VerifiedPair(*p, before[rows] - before[starts[[*p]]], geometries[p]) for p, rows in kept.items())
    return keypoints, [pair for pair in merged if len(pair.indices)]


def cluster(
    ends: np.ndarray, spans: Mapping[Pair, slice], images: int, radius: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each end's node (2, M), the nodes' positions, and each image's first node."""
    members: list[list[np.ndarray]] = [[] for _ in range(images)]
    for side in (0, 1):  # Ends in first images lead: they are detected keypoints, which several pairs have in common.
        for pair, span in spans.items():
            members[pair[side]].append(np.arange(span.start, span.stop, dtype=np.int32) + side * ends.shape[1])
    xy, nodes, positions, starts = ends.reshape(-1, 2), np.empty(ends.size // 2, np.int32), [], [0]
    for parts in members:
        rows = np.concatenate([np.empty(0, np.int32), *parts])
        leaders, numbers = np.unique(group_points(xy[rows], radius), return_inverse=True)
        nodes[rows] = starts[-1] + numbers
        positions.append(xy[rows[leaders]])
        starts.append(starts[-1] + len(leaders))
    return nodes.reshape(2, -1), np.concatenate(positions, dtype=float), np.array(starts[:-1])


def settle(
    positions: np.ndarray, nodes: np.ndarray, ends: np.ndarray, maps: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Move the nodes so that node1 = end1 + A (node0 - end0) for each match, by reweighted least squares."""

    start, shifts = misfits(positions, nodes, ends, maps), np.zeros_like(positions)
    weights = np.ones(len(start), np.float32)
    for _ in range(3):
        shifts = solve(shifts, nodes, maps, start, weights)
        residuals = np.linalg.norm(misfits(positions + shifts, nodes, ends, maps), axis=1)
        weights = 1 / (1 + (residuals / ROBUST_SCALE_PX) ** 2)
    return positions + shifts, residuals


def solve(
    shifts: np.ndarray, nodes: np.ndarray, maps: np.ndarray, start: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Conjugate gradients on the normal equations, without forming them."""
    size, nothing = shifts.size, np.zeros_like(start)
    degrees = np.repeat(sum(np.bincount(side, weights, len(shifts)) for side in nodes), 2) + STIFFNESS
    normal = LinearOperator((size, size), lambda x: gradient(x.reshape(-1, 2), nodes, maps, nothing, weights).ravel())
    target = -gradient(np.zeros_like(shifts), nodes, maps, start, weights).ravel()
    return cg(normal, target, shifts.ravel(), rtol=1e-3, maxiter=40, M=diags_array(1 / degrees))[0].reshape(-1, 2)


@numba.njit(cache=True, nogil=True, fastmath=True)
def misfits(positions: np.ndarray, nodes: np.ndarray, ends: np.ndarray, maps: np.ndarray) -> np.ndarray:
    errors = np.empty_like(ends[0])
    for m in range(len(errors)):
        dx, dy = positions[nodes[0, m], 0] - ends[0, m, 0], positions[nodes[0, m], 1] - ends[0, m, 1]
        for axis in range(2):
            expected = ends[1, m, axis] + maps[m, axis, 0] * dx + maps[m, axis, 1] * dy
            errors[m, axis] = positions[nodes[1, m], axis] - expected
    return errors


@numba.njit(cache=True, nogil=True, fastmath=True)
def gradient(
    shifts: np.ndarray, nodes: np.ndarray, maps: np.ndarray, start: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    total = STIFFNESS * shifts
    for m in range(len(weights)):
        i, j = nodes[0, m], nodes[1, m]
        for axis in range(2):
            moved = maps[m, axis, 0] * shifts[i, 0] + maps[m, axis, 1] * shifts[i, 1]
            pull = weights[m] * (start[m, axis] + shifts[j, axis] - moved)
            total[j, axis] += pull
            total[i, 0] -= maps[m, axis, 0] * pull
            total[i, 1] -= maps[m, axis, 1] * pull
    return total

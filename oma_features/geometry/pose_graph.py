"""Camera poses from the relative poses of pairs alone, for views too far apart for points to be seen thrice.

Rotations come first, and expose false pairs. A pair's scale then follows from the pairs that share an image with it:
points that are close in that image have about the same depth, and shared points exactly the same.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.cluster.hierarchy import DisjointSet
from scipy.sparse.linalg import spsolve
from scipy.spatial import cKDTree
from scipy.spatial.transform import Rotation

AGREEMENT_DEG = 4.0
LEAST_JOINING = 50  # Inliers of the links that agree on how two parts are turned. Chance gives fewer.
RAY_ERROR, LINK_ERROR = 0.001, 0.005  # Radians: of a point, and of a pair's pose.
DEPTH_SLOPE = 2.0  # How fast log depth is expected to change along the plane at depth 1.
COMPARED_LINKS, COMPARED_POINTS = 6, 9
CANDIDATES = 100
SHARED_GAP = 0.008  # Along that plane. Closer points are as good as the same.
FARTHEST = 300.0  # In baselines.
LOOSENESS = (30, 10, 10, 3, 3, 1, 1, 1)  # In each round, of the robust weights.


@dataclass(frozen=True, eq=False)
class Link:
    images: tuple[int, int]
    cam1_from_cam0: np.ndarray  # (4, 4), with a translation of length 1
    rays: np.ndarray  # (2, M, 2): the inliers, on each camera's plane at depth 1

    @property
    def rotation(self) -> np.ndarray:
        return self.cam1_from_cam0[:3, :3]

    @property
    def inliers(self) -> int:
        return self.rays.shape[1]

    @cached_property
    def depths(self) -> np.ndarray:
        """(2, M), in baselines."""
        first, second = np.pad(self.rays, [(0, 0), (0, 0), (0, 1)], constant_values=1)
        first = first @ self.rotation.T
        normals = np.cross(first, second)
        lengths = np.vecdot(np.cross([second, first], self.cam1_from_cam0[:3, 3]), normals)
        depths = lengths / np.vecdot(normals, normals).clip(1e-18)
        return np.where(depths > 0, depths.clip(max=FARTHEST), FARTHEST)

    @cached_property
    def depth(self) -> float:
        return float(np.median(self.depths))


class Part(NamedTuple):
    poses: dict[int, np.ndarray]  # `cam_from_world` (3, 4) by image
    links: list[Link]  # Those that agree with the poses.
    hinges: list[int]  # The images at which the scale passes between links that share no points.


class DepthRatios(NamedTuple):
    links: np.ndarray  # (M, 2), with an image in common
    logs: np.ndarray  # The second's log scene depth, less the first's.
    errors: np.ndarray  # How far off that is likely to be.
    gaps: np.ndarray  # Between the closest points of the two.


def solve_pose_graph(links: Sequence[Link]) -> list[Part]:
    parts = []
    for rotations in joined_rotations(links):
        own = [link for link in links if set(link.images) <= rotations.keys()]
        ends = np.searchsorted(images := sorted(rotations), [link.images for link in own])
        turned, agree = averaged_rotations(np.array([rotations[image] for image in images]), ends, own)
        if len(np.unique(ends[agree])) == len(images):
            own = [link for link, kept in zip(own, agree, strict=True) if kept]
            ratios = depth_ratios(own)
            poses = np.concatenate([turned, -turned @ centres(turned, ends[agree], own, ratios)[..., None]], 2)
            parts.append(Part(dict(zip(images, poses, strict=True)), own, hinges(own, ratios)))
    return parts


def joined_rotations(links: Sequence[Link]) -> list[dict[int, np.ndarray]]:
    """Join parts, surest link first, in the way that the most inliers between the two agree on."""
    partners = defaultdict[int, dict[int, tuple[np.ndarray, int]]](dict)
    for link in sorted(links, key=lambda link: link.inliers):
        first, second = link.images
        partners[first][second], partners[second][first] = (
            (link.rotation, link.inliers),
            (link.rotation.T, link.inliers),
        )

    def sureness(link: Link) -> int:
        """Its inliers count again for each third image with which it closes a true triangle."""
        first, second = (partners[image] for image in link.images)
        around = [second[third][0].T @ first[third][0] for third in first.keys() & second.keys()]
        return link.inliers * (1 + int(agreeing(link.rotation[None], np.reshape(around, (-1, 3, 3))).sum()))

    part_of = {image: {image: np.eye(3)} for image in partners}
    for link in sorted(links, key=sureness, reverse=True):
        small, large = sorted((part_of[image] for image in link.images), key=len)
        if small is large:
            continue
        offers = [
            (own.T @ other_from_own.T @ large[other], inliers)
            for image, own in small.items()
            for other, (other_from_own, inliers) in partners[image].items()
            if other in large
        ]
        changes, inliers = map(np.array, zip(*sorted(offers, key=lambda offer: -offer[1]), strict=True))
        votes = agreeing(changes[:CANDIDATES], changes) @ inliers
        if votes.max() >= LEAST_JOINING:
            change = changes[votes.argmax()]
            large |= {image: own @ change for image, own in small.items()}
            part_of |= dict.fromkeys(small, large)
    return [part for part in {id(part): part for part in part_of.values()}.values() if len(part) > 1]


def agreeing(rotations0: np.ndarray, rotations1: np.ndarray) -> np.ndarray:
    return np.einsum("aij,bij->ab", rotations0, rotations1) > 1 + 2 * np.cos(np.radians(AGREEMENT_DEG))


def averaged_rotations(rotations: np.ndarray, ends: np.ndarray, links: Sequence[Link]) -> tuple[np.ndarray, np.ndarray]:
    """The rotations (N, 3, 3) with the loops' errors spread out, and a flag for each link that agrees with them."""
    measured, steps = np.array([link.rotation for link in links]), differences(ends, len(rotations))
    for looseness in LOOSENESS[3:]:
        errors = Rotation.from_matrix(rotations[ends[:, 1]].mT @ measured @ rotations[ends[:, 0]]).as_rotvec()
        sizes = np.linalg.norm(errors, axis=1)
        turns = least_squares(steps, errors, strengths(links) * robust(sizes / LINK_ERROR, looseness) ** 2)
        rotations = rotations @ Rotation.from_rotvec(turns).as_matrix()
    return rotations, sizes < np.radians(AGREEMENT_DEG)


def centres(rotations: np.ndarray, ends: np.ndarray, links: Sequence[Link], depths: DepthRatios) -> np.ndarray:
    """Solved together with each link's log scene depth, in whose units its baseline is measured."""
    compared, ratios, errors, _ = depths
    steps, changes = differences(ends, len(rotations)), differences(compared, len(links))
    directions = np.array([link.cam1_from_cam0[:3, 3] / link.depth for link in links])
    baselines = -np.einsum("nij,ni->nj", rotations[ends[:, 1]], directions)
    trust, ratio_trust = strengths(links) / LINK_ERROR**2, strengths(links)[compared].min(1) / errors**2
    logs = least_squares(changes, ratios, ratio_trust)
    for looseness in LOOSENESS:
        logs = least_squares(changes, ratios, ratio_trust * robust((changes @ logs - ratios) / errors, looseness))
    places = least_squares(steps, baselines * np.exp(logs)[:, None], trust)
    for looseness in LOOSENESS:
        scaled = sparse.diags_array(np.exp(-logs)) @ steps
        found, misfits = scaled @ places, ratios - changes @ logs
        by_log = sparse.diags_array(-found.ravel()) @ sparse.kron(sparse.eye_array(len(links)), np.ones((3, 1)))
        jacobian = sparse.block_array([[sparse.kron(scaled, np.eye(3)), by_log], [None, changes]])
        weights = trust * robust(np.linalg.norm(baselines - found, axis=1) / LINK_ERROR, looseness)
        weights = np.r_[weights.repeat(3), ratio_trust * robust(misfits / errors, looseness)]
        update = least_squares(jacobian, np.r_[(baselines - found).ravel(), misfits], weights)
        places, logs = places + update[: places.size].reshape(-1, 3), logs + update[places.size :].clip(-1, 1)
    return places


def depth_ratios(links: Sequence[Link]) -> DepthRatios:
    seen, rows = defaultdict[int, list[tuple[int, int]]](list), []
    for number in np.argsort([-link.inliers for link in links], kind="stable"):
        for side, image in enumerate(links[number].images):
            seen[image].append((number, side))
    for members in seen.values():
        for rank, (first, side0) in enumerate(members[:COMPARED_LINKS]):
            tree = cKDTree(links[first].rays[side0])
            for second, side1 in members[rank + 1 :]:
                gaps, nearest = tree.query(links[second].rays[side1])
                depths0, depths1 = links[first].depths[side0, nearest], links[second].depths[side1]
                errors = LINK_ERROR + DEPTH_SLOPE * gaps + RAY_ERROR * (depths0 + depths1)
                best = np.argsort(errors)[:COMPARED_POINTS]
                ratios = np.log(depths0[best] / links[first].depth * links[second].depth / depths1[best])
                gap = np.median(np.sort(gaps)[:COMPARED_POINTS])
                rows.append((first, second, np.median(ratios), np.median(errors[best]), gap))
    table = np.reshape(rows, (-1, 5))
    return DepthRatios(table[:, :2].astype(int), *table[:, 2:].T)


def hinges(links: Sequence[Link], ratios: DepthRatios) -> list[int]:
    rigid, met = DisjointSet(range(len(links))), defaultdict[int, set[int]](set)
    for first, second in ratios.links[ratios.gaps < SHARED_GAP].tolist():
        rigid.merge(first, second)
    for number, link in enumerate(links):
        for image in link.images:
            met[image].add(rigid[number])
    # Rigid groups that have two images in common hold each other too.
    shared = Counter(pair for groups in met.values() for pair in combinations(sorted(groups), 2))
    for pair in (pair for pair, count in shared.items() if count > 1):
        rigid.merge(*pair)
    return sorted(image for image, groups in met.items() if len({rigid[group] for group in groups}) > 1)


def strengths(links: Sequence[Link]) -> np.ndarray:
    return np.array([min(1, link.inliers / 300) for link in links])


def robust(errors: np.ndarray, looseness: float) -> np.ndarray:
    """Cauchy's weights, for errors in units of the likely one."""
    return 1 / (1 + (errors / (2 * looseness)) ** 2)


def differences(ends: np.ndarray, count: int) -> sparse.csr_array:
    """The matrix that takes the first of each two `ends` (M, 2) from the second."""
    rows = np.arange(len(ends)).repeat(2)
    return sparse.csr_array((np.tile([-1.0, 1.0], len(ends)), (rows, ends.ravel())), (len(ends), count))


def least_squares(matrix: sparse.sparray, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Slightly damped, which also fixes the frame."""
    weighted = matrix.T @ sparse.diags_array(weights)
    normal = weighted @ matrix
    damping = sparse.diags_array(1e-9 * normal.diagonal() + 1e-12)
    return spsolve((normal + damping).tocsc(), weighted @ targets, "MMD_AT_PLUS_A")

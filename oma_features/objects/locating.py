"""Finding a scanned object in a new picture: a rough pose from keypoints, then a sharp one from dense matches."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache

import cv2
import numpy as np
from scipy.spatial import cKDTree

from oma_features.colmap.cameras import View
from oma_features.core.images import Picture, shrunk
from oma_features.core.orientation import to_stored
from oma_features.core.types import Features
from oma_features.geometry.absolute import ObjectPose, absolute_pose, transform
from oma_features.geometry.local_affine import filter_matches
from oma_features.geometry.poses import camera_centre
from oma_features.matchers.nearest import NearestMatcher
from oma_features.matchers.turns import TAGS, TURNS, turned
from oma_features.objects.references import Reference
from oma_features.zoo.dense import DenseMatcher
from oma_features.zoo.extractors import Extractor
from oma_features.zoo.sampling import follow

SEARCH_SIZES = (900, 450, 1600)  # Long sides. Descriptors bridge a factor of about two in scale.
KEYPOINTS = 3000
NEAREST_ANCHOR_PX = 6.0
CANDIDATES = 2
THRESHOLD_PX = 2.0  # In a keyframe's pixels.
MIN_INLIERS, MIN_SHARE, MIN_ALIGNED = 30, 0.15, 8


class Locator:
    def __init__(
        self, references: Sequence[Reference], cloud: np.ndarray, extractor: Extractor, matcher: DenseMatcher, seed: int
    ) -> None:
        self.references = [each for each in references if len(each.xy) >= MIN_INLIERS]
        self.cloud, self.extractor, self.matcher, self.seed = (
            cloud[:: len(cloud) // 20_000 + 1],
            extractor,
            matcher,
            seed,
        )
        self.nearest = NearestMatcher(ratio=1.0).to(extractor.device)
        self.encoded = lru_cache(16)(lambda reference: matcher.prepare(reference.picture))

    @cached_property
    def described(self) -> list[tuple[Features, np.ndarray]]:
        """Each keyframe's features, and roughly where they are on the object."""
        found = []
        for reference in self.references:
            features = self.extractor.extract(reference.picture)
            distances, rows = cKDTree(reference.xy).query(features.keypoints.cpu().numpy())
            found.append((features[distances < NEAREST_ANCHOR_PX], reference.xyz[rows[distances < NEAREST_ANCHOR_PX]]))
        return found

    def locate(self, picture: Picture, view: View, last: np.ndarray | None = None) -> ObjectPose | None:
        """Poses are for the view's camera. `last` is where the object was a moment ago."""
        for pose in self.guesses(picture, view, last):
            if (found := self.sharpened(picture, view, pose, 1)) is not None:
                found = self.sharpened(picture, view, found.cam_from_object[:3], 2)
            if found is not None and found.aligned:
                return found
        return None

    def guesses(self, picture: Picture, view: View, last: np.ndarray | None) -> Iterator[np.ndarray]:
        if last is not None:
            yield last
        sizes = list(dict.fromkeys(min(size, max(picture.size)) for size in SEARCH_SIZES))
        for size, turn in [*((size, 0) for size in sizes), *((sizes[0], turn) for turn in TURNS[1:])]:
            small = turned(replace(picture, pixels=shrunk(picture.pixels, picture.size, size)), turn)
            features = self.extractor.extract(small, max_keypoints=KEYPOINTS)
            xy, ends = to_stored(features.keypoints.cpu().numpy(), features.image_size, TAGS[turn]), []
            for own, xyz in self.described:
                starts, columns = (pairs := self.nearest.match(own, features)).keypoints0.cpu().numpy(), pairs.indices
                assert columns is not None
                kept = filter_matches(starts, pairs.keypoints1.cpu().numpy() / small.zoom.mean())[0]
                rows, columns = columns.cpu().numpy()[kept].T
                ends.append((xy[columns], xyz[rows]))
            for seen, xyz in sorted(ends, key=lambda each: -len(each[0]))[:CANDIDATES]:
                pose, inliers = self.solve(view, seen, xyz, 6 * small.zoom.mean())
                if inliers.sum() >= 8:
                    yield pose[:3]

    def solve(self, view: View, xy: np.ndarray, xyz: np.ndarray, threshold: float) -> tuple[np.ndarray, np.ndarray]:
        return absolute_pose(view.undistorted(xy), xyz, view.K, float(threshold), self.seed, rounds=200)

    def sharpened(self, picture: Picture, view: View, pose: np.ndarray, count: int) -> ObjectPose | None:
        """Match the keyframes that saw it from about there, each with the picture drawn at its size and roll."""
        eye, local = camera_centre(pose), transform(self.cloud, pose)
        if local[:, 2].min() <= 0:
            return None
        outline, parts, zoom, offered = view.pixels(local), [], 1.0, 0
        for reference in sorted(self.references, key=lambda each: -each.eye @ eye / np.linalg.norm(each.eye))[:count]:
            expected = view.pixels(transform(reference.xyz, pose)).astype(np.float32)
            placing = cv2.estimateAffinePartial2D(reference.xy, expected, method=cv2.LMEDS)[0]
            if placing is None or not 0.1 < (zoom := float(np.hypot(*placing[:, 0]))) < 30:
                return None
            drawn, placing = drawn_like(reference.picture, picture, placing, outline)
            fields = self.matcher.fields(self.encoded(reference), self.matcher.prepare(drawn))
            found = follow(fields[0], fields[1], reference.xy, self.matcher.threshold)
            parts.append((found.ends @ placing[:, :2].T + placing[:, 2], reference.xyz[found.rows], found.aligned))
            offered += len(reference.xy)
        xy, xyz, aligned = map(np.concatenate, zip(*parts, strict=True))
        pose, inliers = self.solve(view, xy, xyz, THRESHOLD_PX * max(zoom, 1))
        if inliers.sum() < max(MIN_INLIERS, MIN_SHARE * offered, len(inliers) / 2):
            return None
        return ObjectPose(pose, xy[inliers], xyz[inliers], bool(aligned[inliers].sum() >= MIN_ALIGNED))


def drawn_like(
    model: Picture, picture: Picture, placing: np.ndarray, outline: np.ndarray
) -> tuple[Picture, np.ndarray]:
    """The picture as a keyframe is framed, masked by the cloud's `outline`; and the map back to the picture."""
    margin = max(model.size) // 6
    placing = np.column_stack([placing[:, :2], placing @ [-margin, -margin, 1]])
    size, zoom = (model.size[0] + 2 * margin, model.size[1] + 2 * margin), np.hypot(*placing[:, 0])
    small = replace(picture, pixels=shrunk(picture.pixels, picture.size, round(1.3 * max(picture.size) / zoom)))
    reading = np.column_stack([placing[:, :2] / small.zoom[:, None], small.to_working(placing[:, 2])])
    flags, back = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, cv2.invertAffineTransform(placing)
    x, y = np.nan_to_num(outline @ back[:, :2].T + back[:, 2]).round().clip(0, np.array(size) - 1).astype(int).T
    mask = np.zeros(size[::-1], np.uint8)
    mask[y, x] = 1
    closed = cv2.morphologyEx(mask, cv2.MORPH_CLOSE, np.ones((9, 9), np.uint8))
    allowed = np.ones(picture.size[::-1], np.uint8) if picture.mask is None else picture.mask.view(np.uint8)
    inside = np.logical_and(closed, cv2.warpAffine(allowed, placing, size, flags=flags))
    return Picture(cv2.warpAffine(small.pixels, reading, size, flags=flags), size, inside), placing

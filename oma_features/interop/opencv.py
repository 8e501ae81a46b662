"""OpenCV's `KeyPoint` and `DMatch` lists. Its pixels are ours, and its angles are ours in degrees."""

from collections.abc import Sequence

import cv2
import numpy as np
import torch

from oma_features.core.errors import InputError
from oma_features.core.types import Features, Keypoints, Matches, Size
from oma_features.detectors.sift import DEFAULT_SCALE
from oma_features.interop.arrays import features_from_numpy, keypoints_from_numpy, to_numpy

BITS = {cv2.NORM_HAMMING: 1, cv2.NORM_HAMMING2: 2}  # That count as one symbol of a binary descriptor.


def keypoints_to_opencv(keypoints: Keypoints) -> list[cv2.KeyPoint]:
    """In their order. Without orientations the angle is -1, as in OpenCV."""
    arrays, count = to_numpy(keypoints), len(keypoints)
    angles = np.degrees(arrays["orientations"]) % 360 if "orientations" in arrays else np.full(count, -1)
    rows = np.column_stack(
        [arrays["keypoints"], arrays.get("scales", np.full(count, DEFAULT_SCALE)), angles, arrays["scores"]]
    )
    return [cv2.KeyPoint(*row) for row in rows.tolist()]


def matches_to_opencv(matches: Matches) -> tuple[list[cv2.KeyPoint], list[cv2.KeyPoint], list[cv2.DMatch]]:
    """The ends in each image, and the matches that index them, as `cv2.drawMatches` takes them.

    A distance is 1 - score, so lower is better.
    """
    first = keypoints_to_opencv(Keypoints(matches.keypoints0, matches.scores, matches.image_size0))
    second = keypoints_to_opencv(Keypoints(matches.keypoints1, matches.scores, matches.image_size1))
    return first, second, [cv2.DMatch(row, row, 1 - score) for row, score in enumerate(matches.scores.tolist())]


def keypoints_from_opencv(keypoints: Sequence[cv2.KeyPoint], image_size: Size) -> Keypoints:
    """In their order, for an image of this width and height."""
    rows = np.array([(*each.pt, each.response, each.size, each.angle) for each in keypoints]).reshape(-1, 5)
    angles = None if (rows[:, 4] == -1).all() else np.radians(rows[:, 4])
    return keypoints_from_numpy(rows[:, :2], image_size, rows[:, 2], rows[:, 3], angles)


def features_from_opencv(
    method: cv2.Feature2D, keypoints: Sequence[cv2.KeyPoint], descriptors: np.ndarray | None, image_size: Size
) -> Features:
    """What `method.detectAndCompute` gave. Bits become unit vectors whose distances rank as Hamming's do."""
    rows = np.empty((0, method.descriptorSize()), np.uint8) if descriptors is None else descriptors
    if bits := BITS.get(method.defaultNorm()):
        symbols = np.unpackbits(rows, axis=1).reshape(len(rows), 8 * rows.shape[1] // bits, bits)
        rows = 2.0 * symbols[..., 0] - 1 if bits == 1 else np.hstack([symbols @ [2, 1] == value for value in range(4)])
    name = f"opencv.{method.getDefaultName().rpartition('.')[2].lower()}"
    return features_from_numpy(keypoints_from_opencv(keypoints, image_size), rows, name)


def matches_from_opencv(matches: Sequence[cv2.DMatch], keypoints0: Keypoints, keypoints1: Keypoints) -> Matches:
    """Matches of the query's keypoints with the train image's. A score is 1 - distance."""
    if not all(isinstance(match, cv2.DMatch) for match in matches):
        raise InputError("Give a flat list of DMatch: of what `knnMatch` gives, the best of each that passes your test")
    indices = torch.tensor([(match.queryIdx, match.trainIdx) for match in matches], dtype=torch.long).reshape(-1, 2)
    if ((indices < 0) | (indices >= torch.tensor([len(keypoints0), len(keypoints1)]))).any():
        raise InputError(
            "The matches index keypoints that are not there: give the query's first, then the train image's"
        )
    xy0, xy1 = keypoints0.keypoints[indices[:, 0]], keypoints1.keypoints[indices[:, 1]]
    scores = xy0.new_tensor([1 - match.distance for match in matches])
    return Matches(xy0, xy1, scores, keypoints0.image_size, keypoints1.image_size, indices.to(xy0.device))

"""One step of point tracking.

Optical flow carries each point to the next frame. Aligning its first patch there stops it from drifting. Its
descriptor tells whether it is still what it was, and finds it again once it has been lost.
"""

import cv2
import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.ndimage import map_coordinates
from scipy.spatial import cKDTree
from torch import Tensor
from torch.nn import functional as F

from oma_features.core.errors import InputError
from oma_features.core.images import MAX_SIZE, ImageLike, Picture, load_picture
from oma_features.geometry.alignment import RADIUS, align
from oma_features.tasks.search import DescriptorLike, Search, as_descriptor, as_points, cosines

MIN_SIDE = 32
STEP_PX = 6
MAX_ROUND_TRIP_PX = 0.5  # Of the flow there and back.
MIN_CORRELATION = 0.85
MAX_CORRECTION_PX = 3.0
# Likeness is 1 for the same descriptor and 0 for the frame's average one, whatever the model's range of cosines.
FAINT, ALIKE, CLOSE, SURE = 0.2, 0.5, 0.7, 0.92
ADAPTATION = 0.3  # The newest frame's share in a point's recent descriptor.
MIN_FACING = 0.25  # A surface that has become flatter than this is turning away.
GUIDES = 5  # The neighbours that a hidden point moves with.
PATCH = 2 * RADIUS + 3


class PointTracker:
    """Tracks points through frames that come one at a time. Its memory does not grow with the frames."""

    def __init__(self, descriptor: DescriptorLike = "dinov2", *, max_size: int | None = MAX_SIZE) -> None:
        self.model, self.max_size = as_descriptor(descriptor), max_size
        self.flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
        self.previous: Picture | None = None
        self.xy, self.visible = np.empty((0, 2), np.float32), np.empty(0, bool)  # In working pixels.
        self.patches, self.affines = np.empty((0, PATCH), np.float32), np.empty((0, 2, 2), np.float32)
        self.first = self.recent = torch.empty(0, device=self.model.device)  # Descriptors.

    def step(self, frame: ImageLike, new_points: ArrayLike = ()) -> tuple[np.ndarray, np.ndarray]:
        """Move the points into this frame, and add those given in it. Returns all (N, 2) and which are visible (N,)."""
        picture = load_picture(frame, None, self.max_size)
        if self.previous is not None and picture.size != self.previous.size:
            raise InputError(f"A frame has the size {picture.size}, but the one before it {self.previous.size}")
        if min(picture.pixels.shape[:2]) < MIN_SIDE:
            raise InputError(f"Tracking needs frames of {MIN_SIDE} px a side at least, also once shrunk to max_size")
        new = picture.to_working(as_points(new_points, picture.size))
        working = Picture(picture.pixels, (picture.pixels.shape[1], picture.pixels.shape[0]))
        search = Search(self.model, working, STEP_PX)
        if self.previous is not None and len(self.xy):
            self.follow(self.previous, search)
        if len(new):
            self.add(new, search)
        self.previous = picture
        return picture.to_image(self.xy), self.visible.copy()

    def add(self, xy: np.ndarray, search: Search) -> None:
        described = search.at(xy)
        patches = [cv2.getRectSubPix(search.picture.grey, (PATCH, PATCH), point) for point in xy.tolist()]
        self.xy, self.patches = np.vstack([self.xy, xy]), np.vstack([self.patches, *patches])
        self.visible = np.append(self.visible, np.ones(len(xy), bool))
        self.affines = np.vstack([self.affines, np.tile(np.eye(2, dtype=np.float32), (len(xy), 1, 1))])
        self.first, self.recent = torch.cat([self.first, described]), torch.cat([self.recent, described])

    def follow(self, previous: Picture, search: Search) -> None:
        guess, carried = self.predict(previous, search.picture)
        average = search.on_grid(4 * STEP_PX)[1].mean((0, 1))

        def judge(rows: np.ndarray, guess: np.ndarray, least: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            """Where the points are, which are surely there, and which still look somewhat as they did."""
            middles = np.column_stack([np.zeros(len(rows)), rows * PATCH]).astype(np.float32) + PATCH // 2
            xy, affines, locked = lock(self.patches, search.picture.grey, middles, guess, self.affines[rows])
            described, inside = search.at(xy), search.picture.allows(xy) & (not search.picture.blank)
            first, recent = (inside * likeness(described, known[rows], average) for known in (self.first, self.recent))
            locked &= np.maximum(first, recent) > least
            self.affines[rows[locked]] = affines[locked]
            return xy, locked | (first > SURE), (first > FAINT) & (recent > ALIKE)

        self.xy, sure, alike = judge(np.arange(len(guess)), guess, ALIKE)
        wide, narrow = np.linalg.svd(self.affines, compute_uv=False).T
        facing = narrow > MIN_FACING * wide
        self.visible = sure | (carried & alike & facing)
        self.affines[~facing & ~self.visible] = np.eye(2)  # It will not come back as flat as it left.
        if len(lost := np.flatnonzero(~self.visible)):
            xy, back, _ = judge(lost, search.find(F.normalize(self.first[lost] + self.recent[lost]))[0], CLOSE)
            self.xy[lost[back]], self.visible[lost[back]] = xy[back], True
        if len(seen := np.flatnonzero(self.visible)):
            self.recent[seen] = F.normalize(self.recent[seen].lerp(search.at(self.xy[seen]), ADAPTATION))

    def predict(self, previous: Picture, picture: Picture) -> tuple[np.ndarray, np.ndarray]:
        """Where the motion between two frames takes the points, and for which of them it can be trusted."""
        moves, stretches, carried = self.carry(previous, picture)
        carried &= self.visible
        self.affines[carried] = stretches[carried] @ self.affines[carried]
        # Flow blurs the edges of what moves, and aligning the last frame's patch does not.
        guess, hidden = lock(previous.grey, picture.grey, self.xy, self.xy + moves, stretches)[0], ~self.visible
        if carried.any():  # The flow at a hidden point is that of whatever hides it.
            guides = cKDTree(self.xy[carried]).query(self.xy[hidden], range(1, min(GUIDES, carried.sum()) + 1))[1]
            moves[hidden] = np.median(moves[carried][guides], 1)
        guess[hidden] = self.xy[hidden] + moves[hidden]
        return guess, carried

    def carry(self, previous: Picture, picture: Picture) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The flow (N, 2) at the points, how it deforms their surroundings (N, 2, 2), and whether it leads back."""
        before, after = (cv2.cvtColor(each.bytes, cv2.COLOR_RGB2GRAY) for each in (previous, picture))
        there, back = self.flow.calc(before, after, None), self.flow.calc(after, before, None)  # type: ignore[call-overload]
        moves = read_flow(there, self.xy)
        slopes = [read_flow(there, self.xy + step) - read_flow(there, self.xy - step) for step in RADIUS * np.eye(2)]
        missed = np.linalg.norm(moves + read_flow(back, self.xy + moves), axis=1)
        stretches = np.eye(2, dtype=np.float32) + np.stack(slopes, -1) / (2 * RADIUS)
        return moves, stretches, missed < MAX_ROUND_TRIP_PX + 0.1 * np.linalg.norm(moves, axis=1)


def lock(
    source: np.ndarray, target: np.ndarray, xy: np.ndarray, guess: np.ndarray, affines: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The guesses, corrected where the patches around `xy` align near them; the patches' maps; and which aligned."""
    found, affines, correlations, _ = align(source, target, xy, guess, affines)
    locked = (correlations > MIN_CORRELATION) & (np.linalg.norm(found - guess, axis=1) < MAX_CORRECTION_PX)
    return np.where(locked[:, None], found, guess), affines, locked


def read_flow(flow: np.ndarray, xy: np.ndarray) -> np.ndarray:
    return np.column_stack([map_coordinates(flow[..., axis], xy.T[::-1], order=1, mode="nearest") for axis in (0, 1)])


def likeness(described: Tensor, known: Tensor, average: Tensor) -> np.ndarray:
    usual = cosines(known, average)
    return (cosines(described, known) - usual) / np.maximum(1 - usual, 1e-6)

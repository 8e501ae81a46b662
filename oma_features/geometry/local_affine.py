"""Filtering matches by their neighbours: true matches close to each other move by one affine map."""

import numba
import numpy as np

from oma_features.core.errors import InputError

NEIGHBOURS = 24
MIN_SUPPORTERS = 4  # Two of them define the map. Few suffice, since alignment is a second test.
TRIALS = 40
MAX_STRETCH = 5.0


def filter_matches(xy0: np.ndarray, xy1: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows of the matches that their neighbours support, and the affine map (M, 2, 2) at each."""
    if len(xy0) <= MIN_SUPPORTERS:
        return np.empty(0, int), np.empty((0, 2, 2), np.float32)
    joint = np.hstack([xy0, xy1]).astype(np.float32)
    if not (np.abs(joint) < 1e9).all():
        raise InputError("The matches have ends that are not finite")
    supporters, affines = fit_affines(joint, nearest_rows(joint, min(NEIGHBOURS, len(joint) - 1)))
    rows = np.flatnonzero(supporters >= MIN_SUPPORTERS)
    return rows, affines[rows]


@numba.njit(cache=True, nogil=True, fastmath=True)
def nearest_rows(points: np.ndarray, count: int) -> np.ndarray:
    """The `count` others nearest to each of the points (N, 4), in order. At these sizes a k-d tree is slower."""
    order = np.argsort(points[:, 0])
    x, y, u, v = points[order].T.copy()
    nearest, squares = np.empty((len(x), count), np.int64), np.empty(len(x), np.float32)
    rows, near, radius = np.empty(len(x) + 1, np.int64), np.empty(len(x) + 1, np.float32), np.float32(50)
    for i in range(len(x)):
        found = 0
        while found <= count:  # Widen a strip along x until its ball holds enough. The point itself is in it.
            radius *= np.float32(1.4)
            first, last = np.searchsorted(x, x[i] - radius), np.searchsorted(x, x[i] + radius, "right")
            a, b, c, d = x[first:last], y[first:last], u[first:last], v[first:last]
            for k in range(len(a)):
                squares[k] = (a[k] - x[i]) ** 2 + (b[k] - y[i]) ** 2 + (c[k] - u[i]) ** 2 + (d[k] - v[i]) ** 2
            found = count_below(squares[: len(a)], radius**2)
        while radius > 1 and count_below(squares[: len(a)], (np.float32(0.85) * radius) ** 2) > count:
            radius *= np.float32(0.85)
        found = 0
        for k in range(len(a)):
            rows[found], near[found] = first + k, squares[k]
            found += (squares[k] < radius**2) & (first + k != i)
        nearest[order[i]] = order[i]  # Ties leave a place empty, and a point never supports itself.
        for k in range(found):
            rank = count_below(near[:found], near[k])
            if rank < count:
                nearest[order[i], rank] = order[rows[k]]
    return nearest


@numba.njit(cache=True, nogil=True, fastmath=True, inline="always")
def count_below(values: np.ndarray, limit: float) -> int:
    total = np.int32(0)
    for k in range(len(values)):
        total += np.int32(values[k] < limit)
    return int(total)


@numba.njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
def fit_affines(joint: np.ndarray, neighbours: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each match (x0, y0, x1, y1): RANSAC over pairs of its neighbours, then least squares on the supporters."""
    count, asked = neighbours.shape
    supporters, affines = np.zeros(count, np.int32), np.zeros((count, 2, 2), np.float32)
    x, y, u, v, tolerance = np.empty((5, asked), np.float32)
    for i in range(count):
        for k in range(asked):
            j = neighbours[i, k]
            x[k], y[k] = joint[j, 0] - joint[i, 0], joint[j, 1] - joint[i, 1]
            u[k], v[k] = joint[j, 2] - joint[i, 2], joint[j, 3] - joint[i, 3]
            reach = np.sqrt(u[k] ** 2 + v[k] ** 2)
            tolerance[k] = min(2 + 0.06 * reach, 8.0) ** 2 if reach > 2 else -1.0  # A duplicate proves nothing.
        a = b = c = d = np.float32(0)
        for trial in range(TRIALS):
            p, q = trial % 10 % asked, (trial % 10 + 1 + 3 * (trial // 10) + trial % 3) % asked
            area = x[p] * y[q] - x[q] * y[p]
            if abs(area) < 0.2 * np.sqrt((x[p] ** 2 + y[p] ** 2) * (x[q] ** 2 + y[q] ** 2)) + 1:
                continue
            ta, tb = (u[p] * y[q] - u[q] * y[p]) / area, (u[q] * x[p] - u[p] * x[q]) / area
            tc, td = (v[p] * y[q] - v[q] * y[p]) / area, (v[q] * x[p] - v[p] * x[q]) / area
            if not plausible(ta, tb, tc, td):
                continue
            votes = 0
            for k in range(asked):
                votes += (ta * x[k] + tb * y[k] - u[k]) ** 2 + (tc * x[k] + td * y[k] - v[k]) ** 2 < tolerance[k]
            if votes > supporters[i]:
                supporters[i], a, b, c, d = votes, ta, tb, tc, td
                if votes > 0.75 * asked:
                    break
        if supporters[i] == 0:
            continue
        xx = xy = yy = ux = uy = vx = vy = 0.0
        for k in range(asked):
            if (a * x[k] + b * y[k] - u[k]) ** 2 + (c * x[k] + d * y[k] - v[k]) ** 2 < tolerance[k]:
                wx, wy = x[k] / tolerance[k], y[k] / tolerance[k]
                xx, xy, yy = xx + wx * x[k], xy + wx * y[k], yy + wy * y[k]
                ux, uy, vx, vy = ux + wx * u[k], uy + wy * u[k], vx + wx * v[k], vy + wy * v[k]
        det = xx * yy - xy * xy
        if det < 1e-3:
            supporters[i] = 0
            continue
        affines[i, 0, 0], affines[i, 0, 1] = (ux * yy - uy * xy) / det, (uy * xx - ux * xy) / det
        affines[i, 1, 0], affines[i, 1, 1] = (vx * yy - vy * xy) / det, (vy * xx - vx * xy) / det
    return supporters, affines


@numba.njit(nogil=True, forceinline=True)
def plausible(a: float, b: float, c: float, d: float) -> bool:
    """Whether [[a, b], [c, d]] could relate two views of a surface: no mirror, and limited zoom and tilt."""
    det = a * d - b * c
    tilt_ok = a * a + b * b + c * c + d * d < (MAX_STRETCH + 1 / MAX_STRETCH) * det
    return tilt_ok and MAX_STRETCH**-2 < det < MAX_STRETCH**2

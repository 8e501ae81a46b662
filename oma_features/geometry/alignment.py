"""Aligning small patches: six-parameter Lucas-Kanade, inverse compositional, blind to gain and offset."""

import numba
import numpy as np

from oma_features.geometry.local_affine import plausible

RADIUS = 7
ITERATIONS = 10
MAX_SHIFT_PX = 5.0
MIN_CORNERNESS = 0.03  # About the ratio of the weaker direction's gradient energy to the stronger's.
DAMPING = 0.03  # Holds back the affine part where the patch says little about it.

_V, _U = np.mgrid[-RADIUS : RADIUS + 1, -RADIUS : RADIUS + 1].reshape(2, -1).astype(np.float32)
_WEIGHTS = np.exp(-(_U**2 + _V**2) / (2 * 4.5**2)).astype(np.float32)
_WEIGHTS /= _WEIGHTS.sum()

# Left as calls, these would round one way in the process that compiles them, and another way from the cache.
helper = numba.njit(nogil=True, fastmath=True, error_model="numpy", forceinline=True)


@numba.njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
def align(
    image0: np.ndarray, image1: np.ndarray, xy0: np.ndarray, xy1: np.ndarray, affines: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Move each `xy1` and its affine map until image 1 looks there as image 0 does around `xy0`.

    Returns the points, the maps, the correlations (0 where it failed) and each point's expected error in pixels.
    """
    xy1, affines = xy1.copy(), affines.copy()
    correlations, errors = np.zeros(len(xy0), np.float32), np.zeros(len(xy0), np.float32)
    basis, patch = np.empty((8, len(_U)), np.float32), np.empty(len(_U), np.float32)
    normal, sums, step = np.empty((8, 8)), np.empty(8), np.empty(6)
    for i in range(len(xy0)):
        # The template sits on whole pixels, so it needs no interpolation.
        column, row = round(xy0[i, 0]), round(xy0[i, 1])
        if not read_template(image0, column, row, basis, normal):
            continue
        dx, dy = xy0[i, 0] - column, xy0[i, 1] - row
        a, b, c, d = affines[i, 0, 0], affines[i, 0, 1], affines[i, 1, 0], affines[i, 1, 1]
        x, y = xy1[i, 0] - a * dx - b * dy, xy1[i, 1] - c * dx - d * dy
        correlation = 0.0
        for iteration in range(ITERATIONS):
            correlation = compare(image1, x, y, a, b, c, d, basis, patch, sums)
            if correlation < min(0.2 + 0.15 * iteration, 0.7):
                correlation = 0.0
                break
            for p in range(6):
                step[p] = 0.0
                for q in range(6):
                    step[p] += normal[p, q] * (sums[q] - correlation * normal[7, q]) / max(correlation, 0.6)
            # Compose with the inverse of the step.
            sa, sb, sc, sd = 1 + step[2] / RADIUS, step[3] / RADIUS, step[4] / RADIUS, 1 + step[5] / RADIUS
            det = sa * sd - sb * sc
            a, b, c, d = (
                (a * sd - b * sc) / det,
                (b * sa - a * sb) / det,
                (c * sd - d * sc) / det,
                (d * sa - c * sb) / det,
            )
            x, y = x - a * step[0] - b * step[1], y - c * step[0] - d * step[1]
            if step[0] ** 2 + step[1] ** 2 < 0.03**2 and iteration > 0:
                break
        x, y = x + a * dx + b * dy, y + c * dx + d * dy
        if plausible(a, b, c, d) and (x - xy1[i, 0]) ** 2 + (y - xy1[i, 1]) ** 2 < MAX_SHIFT_PX**2:
            xy1[i, 0], xy1[i, 1], correlations[i] = x, y, correlation
            affines[i, 0, 0], affines[i, 0, 1], affines[i, 1, 0], affines[i, 1, 1] = a, b, c, d
            # Smoothing leaves a patch with about twenty independent residuals.
            errors[i] = np.sqrt(max(1 - correlation**2, 1e-3) * (normal[0, 0] + normal[1, 1]) / 20)
    return xy1, affines, correlations, errors


@numba.njit(cache=True, nogil=True, fastmath=True, error_model="numpy")
def correlations_in_place(image0: np.ndarray, image1: np.ndarray, xy: np.ndarray) -> np.ndarray:
    """How alike the two images are around each point. 0 where it is too close to the border."""
    correlations, patches = np.zeros(len(xy), np.float32), np.empty((2, len(_U)), np.float32)
    for i in range(len(xy)):
        column, row = round(xy[i, 0]), round(xy[i, 1])
        if RADIUS <= column < image0.shape[1] - RADIUS and RADIUS <= row < image0.shape[0] - RADIUS:
            for k in range(len(_U)):
                y, x = row + int(_V[k]), column + int(_U[k])
                patches[0, k], patches[1, k] = image0[y, x], image1[y, x]
            standardise(patches[0])
            standardise(patches[1])
            correlations[i] = (_WEIGHTS * patches[0] * patches[1]).sum()
    return correlations


@helper
def read_template(image: np.ndarray, column: int, row: int, basis: np.ndarray, normal: np.ndarray) -> bool:
    """Fill `basis` with the patch's six derivatives, a constant and the patch itself, standardised.

    `normal[:6, :6]` becomes the inverse Hessian, and `normal[7]` the derivatives' products with the patch.
    """
    if not (RADIUS < column < image.shape[1] - RADIUS - 1 and RADIUS < row < image.shape[0] - RADIUS - 1):
        return False
    side, half = 2 * RADIUS + 1, np.float32(0.5)
    for v in range(side):
        top, left = row + v - RADIUS, column - RADIUS
        above, here, below = image[top - 1, left:], image[top, left - 1 :], image[top + 1, left:]
        for u in range(side):
            basis[0, v * side + u] = half * (here[u + 2] - here[u])
            basis[1, v * side + u] = half * (below[u] - above[u])
            basis[7, v * side + u] = here[u + 1]
    contrast = standardise(basis[7])
    if contrast < 1e-3:
        return False
    gain, reach = np.float32(1 / contrast), np.float32(1 / RADIUS)
    for k in range(len(_U)):
        gx, gy, u, v = basis[0, k] * gain, basis[1, k] * gain, _U[k] * reach, _V[k] * reach
        basis[0, k], basis[1, k], basis[6, k] = gx, gy, 1
        basis[2, k], basis[3, k], basis[4, k], basis[5, k] = gx * u, gx * v, gy * u, gy * v
    for p in range(8):
        for q in range(min(p + 1, 6)):
            total = np.float32(0)
            for k in range(len(_U)):
                total += _WEIGHTS[k] * basis[p, k] * basis[q, k]
            normal[p, q] = total
    # On a straight edge a patch fits anywhere along it, however well it correlates.
    if normal[0, 0] * normal[1, 1] - normal[1, 0] ** 2 < MIN_CORNERNESS * (normal[0, 0] + normal[1, 1]) ** 2:
        return False
    damping = DAMPING * (normal[0, 0] + normal[1, 1]) / 2
    for p in range(6):  # What a change of gain or offset explains as well says nothing about position.
        for q in range(p + 1):
            normal[q, p] = normal[p, q] = normal[p, q] - normal[6, p] * normal[6, q] - normal[7, p] * normal[7, q]
        normal[p, p] += 1e-5 + (damping if p > 1 else 0)
    for p in range(6):  # Gauss-Jordan in place: a call to LAPACK would cost more than the whole alignment.
        pivot, normal[p, p] = 1 / normal[p, p], 1
        for q in range(6):
            normal[p, q] *= pivot
        for r in range(6):
            if r != p:
                factor, normal[r, p] = normal[r, p], 0
                for q in range(6):
                    normal[r, q] -= factor * normal[p, q]
    return True


@helper
def compare(
    image: np.ndarray,
    x: float,
    y: float,
    a: float,
    b: float,
    c: float,
    d: float,
    basis: np.ndarray,
    patch: np.ndarray,
    sums: np.ndarray,
) -> float:
    """Read the warped patch. Returns its correlation with the template; `sums` gets its products with `basis`."""
    height, width = image.shape
    reach_x, reach_y = RADIUS * (abs(a) + abs(b)), RADIUS * (abs(c) + abs(d))
    if not (reach_x + 1 < x < width - 2 - reach_x and reach_y + 1 < y < height - 2 - reach_y):
        return 0.0
    flat, stride, one = image.ravel(), np.uint32(width), np.uint32(1)
    fx, fy, fa, fb, fc, fd = np.float32(x), np.float32(y), np.float32(a), np.float32(b), np.float32(c), np.float32(d)
    for k in range(len(_U)):
        px, py = fx + fa * _U[k] + fb * _V[k], fy + fc * _U[k] + fd * _V[k]
        column, row = np.uint32(px), np.uint32(py)
        wx, wy, at = px - np.float32(column), py - np.float32(row), row * stride + column
        top = flat[at] + wx * (flat[at + one] - flat[at])
        bottom = flat[at + stride] + wx * (flat[at + stride + one] - flat[at + stride])
        patch[k] = top + wy * (bottom - top)
    standardise(patch)
    for p in range(8):
        total = np.float32(0)
        for k in range(len(_U)):
            total += _WEIGHTS[k] * basis[p, k] * patch[k]
        sums[p] = total
    return sums[7]


@helper
def standardise(patch: np.ndarray) -> float:
    """Give the patch a weighted mean of 0 and deviation of 1, in place. Returns the deviation that it had."""
    mean = variance = np.float32(0)
    for k in range(len(_U)):
        mean += _WEIGHTS[k] * patch[k]
    for k in range(len(_U)):
        variance += _WEIGHTS[k] * (patch[k] - mean) ** 2
    deviation = np.sqrt(variance + np.float32(1e-12))
    for k in range(len(_U)):
        patch[k] = (patch[k] - mean) / deviation
    return deviation

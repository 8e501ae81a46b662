from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.transform import Rotation

from oma_features.geometry.absolute import transform
from oma_features.geometry.bundle import Bundle
from oma_features.geometry.trajectory import interpolate, measured, steadied
from oma_features.objects.framing import box_axes
from tests.helpers import pose_errors

FOCAL = 700


def turning(angles):
    turns = Rotation.from_euler("yx", np.column_stack([angles, 0.3 * np.sin(3 * angles)]))
    return np.dstack([turns.as_matrix(), np.tile([0.1, 0, 4], (len(angles), 1))])


def exact(rng):
    poses, xyz, hosts = turning(np.linspace(0, 1.5, 8)), rng.uniform(-1, 1, (400, 3)), rng.integers(8, size=400)
    local = transform(xyz, poses)
    rays, (cameras, points) = local[..., :2] / local[..., 2:], np.nonzero(np.arange(8)[:, None] != hosts)
    own = hosts, np.arange(400)
    sightings = points, cameras, rays[cameras, points], np.full(len(points), FOCAL / 0.2)
    return Bundle(poses, hosts, rays[own], 1 / local[own][:, 2], *sightings), xyz


def disturbed(bundle, rng):
    turns = Rotation.from_rotvec(rng.normal(0, 0.01, (8, 3))).as_matrix()
    poses = np.dstack([bundle.poses[..., :3] @ turns, bundle.poses[..., 3] + rng.normal(0, 0.01, (8, 3))])
    return replace(bundle, poses=poses).triangulated()[0]


def worst_error(found, truth):
    return pose_errors(dict(enumerate(found.poses)), dict(enumerate(truth.poses))).max()


@pytest.mark.parametrize("seed", range(3))
def test_depths_and_poses_are_recovered_despite_outliers(seed):
    truth, xyz = exact(rng := np.random.default_rng(seed))
    wrong = rng.random(len(truth.seen)) < 0.08
    noisy = replace(
        truth, seen=truth.seen + rng.normal(0, 1 / FOCAL, truth.seen.shape) * np.where(wrong, 8, 0.1)[:, None]
    )
    assert np.percentile(np.linalg.norm(noisy.triangulated()[0].positions() - xyz, axis=1), 95) < 0.003
    assert worst_error(disturbed(noisy, rng).adjusted(3, 30)[0], truth) < 0.05


def test_a_sighting_counts_by_its_weight():
    truth, _ = exact(rng := np.random.default_rng(0))
    errors = np.where(rng.random(len(truth.seen)) < 0.7, 2, 0.05)
    noisy = replace(truth, seen=truth.seen + rng.normal(0, 1 / FOCAL, truth.seen.shape) * errors[:, None])
    even, weighted = (replace(noisy, weights=FOCAL / each).adjusted(100, 20)[0] for each in (errors * 0 + 1, errors))
    assert worst_error(weighted, truth) < worst_error(even, truth) / 5


def test_a_free_lens_finds_its_focal_length_and_distortion():
    truth, _ = exact(np.random.default_rng(0))

    def bent(rays):
        return rays / 1.05 * (1 + 0.03 * (rays**2).sum(1, keepdims=True))

    found, (a, b) = replace(truth, rays=bent(truth.rays), seen=bent(truth.seen)).adjusted(100, 30, lens_terms=2)
    assert (a, b) == pytest.approx((0.05, -0.033), abs=0.004)
    assert worst_error(found, truth) < 0.02


def test_a_camera_without_a_pose_is_left_alone():
    truth, _ = exact(rng := np.random.default_rng(0))
    start = disturbed(truth, rng)
    start.poses[7] = np.nan
    found = start.triangulated()[0].adjusted(3, 30)[0]
    assert np.isnan(found.poses[7]).all()
    assert np.isinf(found.misfits()[found.cameras == 7]).all()
    assert worst_error(replace(found, poses=found.poses[:7]), replace(truth, poses=truth.poses[:7])) < 0.01


def test_only_short_gaps_between_poses_are_interpolated():
    poses = turning(np.linspace(0, 0.4, 40))
    filled = interpolate({frame: poses[frame] for frame in (1, 5, 30)}, {0, 2, 4, 10, 31}, 10)
    assert filled.keys() == {2, 4}
    np.testing.assert_allclose(filled[4], poses[4], atol=1e-3)


@pytest.mark.parametrize("seed", range(4))
def test_two_faces_of_a_box_give_its_sides(seed):
    rng, sides = np.random.default_rng(seed), np.array([26, 19, 7.5])
    points = rng.random((1500, 3))
    points[:1000, 2] = points[1000:, 1] = 0
    points = Rotation.random(rng=rng).apply(points * sides)
    np.testing.assert_allclose(np.sort(np.ptp(points @ box_axes(points).T, axis=0))[::-1], sides, rtol=0.03)


@pytest.mark.parametrize("shuffled", [False, True])
def test_neighbours_steady_a_thin_object_only_along_a_path(shuffled):
    rng, poses = np.random.default_rng(0), turning(np.linspace(0, 1, 41))
    poses, xyz = rng.permutation(poses) if shuffled else poses, rng.uniform(-1, 1, (60, 3)) * [0.02, 0.5, 0.02]
    local = transform(xyz, poses)
    rays = local[..., :2] / local[..., 2:] + rng.normal(0, 0.5 / FOCAL, (41, 60, 2))
    free = {i: measured(poses[i], xyz, rays[i], np.full(60, FOCAL / 0.5)) for i in range(41) if i % 5}
    found = steadied({i: poses[i] for i in range(0, 41, 5)}, free)
    before, after = (
        Rotation.from_matrix([pose[:, :3] @ poses[i, :, :3].T for i, pose in each.items()]).magnitude().mean()
        for each in ({i: each.pose for i, each in free.items()}, found)
    )
    assert after == pytest.approx(before, rel=0.1) if shuffled else after < before / 3

"""Poses from pairs alone: against synthetic truth, and on real photos that are too far apart for COLMAP's mappers."""

import shutil

import numpy as np
import pycolmap
import pytest
from scipy.spatial.transform import Rotation

import oma_features as oma
from oma_features.geometry.pose_graph import Link, solve_pose_graph
from oma_features.geometry.poses import relative_pose
from oma_features.synthetic.renderer import look_at
from tests.helpers import pose_errors


def ring(count, rng):
    """Cameras that look outwards from near the middle of a round room of radius 5."""
    angles = 2 * np.pi * (np.arange(count) + rng.uniform(-0.2, 0.2, count)) / count
    outwards = np.column_stack([np.cos(angles), np.sin(angles), np.zeros(count)])
    return angles, [look_at(each * rng.uniform(0.8, 1.5) + [0, 0, rng.normal(0, 0.2)], 5 * each) for each in outwards]


def wall(first, last, count, rng):
    angles = rng.uniform(first, last, count)
    return np.column_stack([5 * np.cos(angles), 5 * np.sin(angles), rng.uniform(-1.5, 1.5, count)])


def link(images, poses, points):
    seen = np.array([points @ pose[:, :3].T + pose[:, 3] for pose in poses])
    motion = np.vstack([relative_pose(*poses), [0, 0, 0, 1]])
    motion[:3, 3] /= np.linalg.norm(motion[:3, 3])
    return Link(images, motion, seen[..., :2] / seen[..., 2:])


def chain(rng, count=12, overlap=0.1):
    """Neighbours' links. Each image's two have that much of the wall in common, in radians."""
    angles, poses = ring(count, rng)
    spans = [(angles[i] - overlap / 2, angles[i + 1] + overlap / 2) for i in range(count - 1)]
    return poses, [link((i, i + 1), poses[i : i + 2], wall(*span, 1500, rng)) for i, span in enumerate(spans)]


def worst(part, poses):
    return pose_errors(part.poses, dict(enumerate(poses))).max()


@pytest.mark.parametrize("seed", range(5))
def test_a_chain_of_pairs_gives_the_poses(seed):
    poses, links = chain(np.random.default_rng(seed))
    (part,) = solve_pose_graph(links)
    assert len(part.poses) == 12
    assert worst(part, poses) < 0.2
    assert part.hinges == []


def test_without_shared_points_the_scale_is_rough_and_said_to_be():
    poses, links = chain(np.random.default_rng(0), overlap=-0.1)
    (part,) = solve_pose_graph(links)
    assert worst(part, poses) < 3
    assert part.hinges == list(range(1, 11))


@pytest.mark.parametrize("seed", range(5))
def test_false_pairs_are_outvoted(seed):
    rng = np.random.default_rng(seed)
    poses, links = chain(rng)
    look_alike = Link((1, 7), links[3].cam1_from_cam0, links[3].rays[:, :200])
    shifted = links[5].cam1_from_cam0.copy()
    shifted[:3, 3] = Rotation.from_euler("y", 40, degrees=True).apply(shifted[:3, 3])
    (part,) = solve_pose_graph([look_alike, Link((5, 6), shifted, links[5].rays[:, :100]), *links])
    assert look_alike not in part.links
    assert worst(part, poses) < 1.5


def test_triangles_outvote_a_stronger_false_pair_and_short_baselines_make_no_hinges():
    rng = np.random.default_rng(0)
    poses, points = (
        [look_at(np.array([1, 0.2 * i, 0]), np.array([5, 0, 0])) for i in range(8)],
        wall(-0.3, 0.3, 400, rng),
    )
    pairs = [(i, j) for i in range(8) for j in (i + 1, i + 2) if j < 8]
    links = [link((i, j), [poses[i], poses[j]], points[:300]) for i, j in pairs]
    false = link((0, 7), [poses[0], look_at(np.array([2, -3, 0]), np.array([5, 0, 0]))], points)
    (part,) = solve_pose_graph([false, *links])
    assert (part.links, part.hinges) == (links, [])
    assert worst(part, poses) < 0.1


def test_a_small_pair_joins_no_parts_unless_another_agrees():
    rng = np.random.default_rng(0)
    poses, links = chain(rng)
    links[5] = Link((5, 6), links[5].cam1_from_cam0, links[5].rays[:, :30])
    assert [sorted(part.poses) for part in solve_pose_graph(links)] == [list(range(6)), list(range(6, 12))]
    (part,) = solve_pose_graph([*links, link((11, 0), [poses[11], poses[0]], wall(-0.5, 0, 30, rng))])
    assert worst(part, poses) < 1
    assert solve_pose_graph([]) == solve_pose_graph([links[5]]) == []


@pytest.mark.parametrize(("first", "step", "limit", "hinged"), [(1, 2, 1, False), (1, 3, 30, True)])
def test_the_sparse_castle_is_joined_by_its_true_pairs(data, tmp_path, first, step, limit, hinged):
    castle = data / "scenes/castle-P19"
    (tmp_path / "images").mkdir()
    for path in sorted((castle / "images").iterdir())[first::step]:
        shutil.copy(path, tmp_path / "images")
    scene = oma.reconstruct(tmp_path / "images", tmp_path / "out", intrinsics=castle / "truth", progress=False)
    found, true = (
        {image.name: image.cam_from_world().matrix() for image in model.images.values()}
        for model in (scene.models[0], pycolmap.Reconstruction(castle / "truth"))
    )
    assert not scene.left_out
    assert pose_errors(found, {name: true[name] for name in found}).max() < limit
    assert bool(scene.summary["hinges"]) == hinged
    assert ("share no points" in (tmp_path / "out/report.html").read_text()) == hinged

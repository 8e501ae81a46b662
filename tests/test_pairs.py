"""Choosing the pairs of large collections."""

import gc
import logging
import shutil
import tracemalloc
from itertools import combinations

import numpy as np
import pycolmap
import pytest
from PIL import Image

import oma_features as oma
from oma_features.colmap.cameras import make_views
from oma_features.core.photos import read_photos
from oma_features.pipelines.matching import collected
from oma_features.pipelines.settings import Settings
from oma_features.sfm import collection
from oma_features.sfm.pairs import PairChooser
from oma_features.sfm.screening import PARTNERS, Links, worth_matching
from oma_features.sfm.view_graph import ViewGraph, build_view_graph, rigid_parts, weak_links
from oma_features.synthetic.scenes import orbit
from tests.helpers import SIZE, K, auc5, model_poses, pose_errors

LAP = 40


def ring(count, reach):
    """Support that fades with the distance along a closed path."""
    steps = {(i, j): min(j - i, count - j + i) for i, j in combinations(range(count), 2)}
    return {pair: 300 // step for pair, step in steps.items() if step <= reach}


def test_the_pairs_grow_with_the_photos_and_not_with_the_candidates():
    chosen = worth_matching(ring(300, 9))
    assert min(map(len, Links(chosen).partners.values())) >= PARTNERS
    assert len(chosen) <= 300 * 3.5


def test_a_weak_pair_is_matched_if_it_closes_a_loop():
    path = {(i, j): n for (i, j), n in ring(100, 9).items() if j - i < 10}
    chosen = worth_matching(path | {(5, 90): 25, (6, 91): 24, (20, 70): 10})
    assert [pair for pair in chosen if pair not in path] == [(5, 90)]


def test_failed_pairs_are_replaced_and_hopeless_ones_come_last():
    supports = ring(30, 9) | {(i, 30): 2 for i in range(30)}
    first = worth_matching(supports)
    assert not any(30 in pair for pair in first)
    second = worth_matching(supports, [pair for pair in first if 7 not in pair], first)
    assert not set(first) & set(second)
    assert sum(7 in pair for pair in second) >= PARTNERS
    assert 0 < sum(30 in pair for pair in second) <= 2 * PARTNERS


def test_every_photo_has_a_pair_before_any_has_many():
    supports = ring(30, 9) | {(i + 30, j + 30): n // 10 for (i, j), n in ring(20, 4).items()}
    assert len({*np.ravel(worth_matching(supports)[:50])}) == 50


@pytest.mark.parametrize(
    ("inliers", "widened"),
    [
        ({(0, 1): 20}, [(0, 1)]),
        ({(0, 1): 400}, []),
        ({(0, 1): 400, (1, 2): 400, (2, 3): 100}, [(2, 3)]),
        ({(1, 2): 400, (2, 3): 400, (0, 1): 100}, [(1, 0)]),
        ({(0, 1): 80, (1, 2): 80, (0, 2): 80}, []),
        ({(0, 1): 400, (1, 2): 400, (3, 4): 400, (4, 5): 400, (5, 6): 400, (2, 3): 30}, [(3, 2)]),
    ],
)
def test_only_pairs_between_rigid_parts_are_widened(inliers, widened):
    graph = ViewGraph(np.max([*inliers]) + 1, None, inliers, inliers)
    assert weak_links(graph, rigid_parts(graph, 300)) == widened


def test_shuffled_photos_are_visited_in_blocks_of_neighbours():
    names = np.random.default_rng(0).permutation(600)
    pairs = [(names[i], names[j]) for i, j in ring(600, 4)]
    held, decoded = [], 0
    for photo in np.ravel(ordered := collection.in_blocks(pairs)):
        decoded += photo not in held
        held = [photo, *(other for other in held if other != photo)][: 2 * collection.BLOCK]
    assert sorted(ordered) == sorted(pairs)
    assert decoded < 2 * 600


@pytest.fixture(scope="module")
def lap(rendered, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lap")
    poses = {f"{number}.jpg": pose for number, pose in enumerate(orbit(LAP, 360, np.random.default_rng(0)))}
    for name, pose in poses.items():
        Image.fromarray(rendered.renderer.render(K, pose, SIZE, samples=1)).save(folder / name, quality=95)
    return folder, poses


@pytest.mark.pitfall(8)
def test_a_sequence_gets_few_pairs_and_closes_its_loop(lap, tmp_path, caplog):
    with caplog.at_level(logging.INFO):
        scene = oma.reconstruct(lap[0], tmp_path, intrinsics=K, preset="fast")
    with pycolmap.Database.open(tmp_path / "database.db") as database:
        pairs = {pycolmap.pair_id_to_image_pair(pair) for pair in database.read_two_view_geometries()[0]}
    assert {(i, i + 1) for i in range(1, LAP)} | {(1, LAP)} <= pairs
    assert scene.summary["counts"]["pairs"] < 5 * LAP
    assert scene.summary["counts"]["connected_groups"] == [LAP]
    assert f"pairs of {LAP} images" in caplog.text
    assert pose_errors(model_poses(tmp_path / "sparse/0"), lap[1]).max() < 0.5


def test_a_view_graph_holds_no_matches(lap, tmp_path, monkeypatch):
    monkeypatch.setattr(collection, "BLOCK", 1)
    photos, settings = read_photos(lap[0], None)[0], Settings.resolve({"preset": "fast", "progress": False})
    peaks = {}
    for count in (5, 5, 20):  # The first loads and compiles.
        with collected(photos[:count], {}, settings, tmp_path / "store") as some:
            tracemalloc.start()
            graph = build_view_graph(some, make_views(some.photos, K), PairChooser("sequential", []), 0)
            some.attach(some.chain, some.store, False, None)  # Empties the caches, whose size is fixed.
            gc.collect()
            peaks[count] = tracemalloc.get_traced_memory()[0], sum(graph.inlier_counts.values())
            tracemalloc.stop()
    (few_bytes, few), (many_bytes, many) = peaks.values()
    assert many > 4 * few
    assert many_bytes - few_bytes < 8 * (many - few)  # A match takes 36.


@pytest.mark.pitfall(8)
def test_the_shuffled_buddha_is_posed_whole(data, tmp_path):
    truth = pycolmap.Reconstruction(data / "objects/buddha/truth")
    for folder in ("images", "truth"):
        (tmp_path / folder).mkdir()
    for number, image in zip(np.random.default_rng(1).permutation(67), truth.images.values(), strict=True):
        shutil.copy(data / "objects/buddha/images" / image.name, tmp_path / f"images/{number}.jpg")
        image.name = f"{number}.jpg"
    truth.write(tmp_path / "truth")
    scene = oma.reconstruct(tmp_path / "images", tmp_path / "out", intrinsics=tmp_path / "truth")
    assert scene.models[0].num_reg_images() == 67
    assert scene.summary["counts"]["pairs"] < 67 * 66 / 10
    assert auc5(model_poses(tmp_path / "out/sparse/0"), model_poses(tmp_path / "truth")) > 96

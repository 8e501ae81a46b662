"""Choosing pairs by retrieval, and merging extractors."""

import tracemalloc

import numpy as np
import pytest
import torch

import oma_features as oma
from oma_features.sfm.retrieval import most_similar
from tests.helpers import K, pose_errors


def test_the_search_is_exact_and_holds_no_square_matrix():
    count = 4000
    vectors, everyone = np.random.default_rng(0).normal(size=(count, 4)).astype(np.float32), np.arange(count)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    tracemalloc.start()
    pairs = most_similar(vectors, everyone, everyone, lambda i: everyone % 2 != i % 2, 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < count**2 / 2
    assert all((i + j) % 2 for i, j in pairs)
    for i in range(0, count, 98):
        nearest = 1 + 2 * np.linalg.norm(vectors[1::2] - vectors[i], axis=1).argmin()
        assert tuple(sorted([i, nearest])) in pairs


def test_several_queries_of_one_photo_share_its_choices():
    angles = np.radians([0, 10, 20, 30, 12, 31, 9])
    vectors = np.column_stack([np.cos(angles), np.sin(angles)]).astype(np.float32)
    assert most_similar(vectors, np.arange(4, 7), np.zeros(3, int), lambda _: np.arange(4) > 0, 2) in (
        [(0, 1), (0, 3)],
        [(0, 3), (0, 1)],
    )
    assert most_similar(vectors, np.arange(4), np.arange(4), lambda _: np.zeros(4, bool), 9) == []


def test_merged_extractors_give_the_matches_of_each(rendered):
    names, options = ["lanet.oma-small", "sift"], {"refine": False, "ratio": 0.9}
    apart = [oma.match(*rendered.paths[:2], extractor=name, max_keypoints=300, **options) for name in names]
    merged = oma.match(*rendered.paths[:2], extractor=",".join(names), max_keypoints=600, **options)
    assert min(map(len, apart)) > 50
    for side in ("keypoints0", "keypoints1"):
        torch.testing.assert_close(getattr(merged, side), torch.cat([getattr(each, side) for each in apart]))


def test_a_merged_extractor_is_an_extractor(image):
    model = oma.load("lanet.oma-small, sift")
    features = model.extract(image, max_keypoints=101)
    assert (features.descriptors.shape, features.checkpoint) == ((101, 256), "lanet.oma-small,sift")
    torch.testing.assert_close(model.detect(image, max_keypoints=101).keypoints, features.keypoints)
    for descriptors in (features.descriptors, model.describe(image, features.keypoints).descriptors):
        torch.testing.assert_close(descriptors.norm(dim=1), torch.ones(101))
    assert len(oma.match(np.zeros_like(image), image, extractor=model)) == 0
    with pytest.raises(oma.InputError, match="two or more extractors"):
        oma.load("sift,nearest")
    with pytest.raises(oma.InputError, match="not trained for the descriptors of lanet"):
        oma.match(image, image, extractor=model, matcher="lightglue")


def test_merged_extractors_reconstruct(rendered, tmp_path):
    scene = oma.reconstruct(rendered.images, tmp_path, intrinsics=K, extractor="sift,lanet.oma-small", preset="fast")
    assert pose_errors({name: pose.cam_from_world for name, pose in scene.poses.items()}, rendered.poses).max() < 0.2

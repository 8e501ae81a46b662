from dataclasses import replace

import cv2
import kornia.feature
import numpy as np
import pytest
import torch
from scipy.spatial import cKDTree
from scipy.spatial.transform import Rotation
from torch.nn import functional as F

import oma_features as oma
from oma_features.geometry.grouping import group_points
from oma_features.geometry.local_affine import filter_matches, nearest_rows
from oma_features.matchers import nearest
from oma_features.pipelines.settings import Settings
from tests.helpers import K, motion, motion_error, run_python

WARP = np.array([[0.85, 0.22, 5], [-0.12, 1.05, 12], [2e-4, 1e-4, 1]])


def as_features(descriptors):
    xy = torch.zeros(len(descriptors), 2)
    return oma.Features(xy, xy[:, 0], (9, 9), descriptors=F.normalize(descriptors), checkpoint="test")


def as_matches(xy0, xy1, size=(400, 304)):
    return oma.Matches(torch.tensor(xy0).float(), torch.tensor(xy1).float(), torch.ones(len(xy0)), size, size)


def transfer_errors(matches, warp):
    return cv2.perspectiveTransform(matches.keypoints0.numpy()[None], warp)[0] - matches.keypoints1.numpy()


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("ratio", [0.7, 0.95, 1.0])
def test_nearest_equals_kornia_across_chunks(seed, ratio, monkeypatch):
    monkeypatch.setattr(nearest, "CHUNK", 1)
    torch.manual_seed(seed)
    shared = torch.randn(900, 16)
    first, second = (as_features(shared[torch.randint(900, (n,))] + 0.4 * torch.randn(n, 16)) for n in (700, 650))
    found = oma.NearestMatcher(ratio=ratio, precision="float32").match(first, second).indices
    expected = kornia.feature.match_smnn(first.descriptors, second.descriptors, ratio)[1]
    assert len(expected) > 20
    assert found.tolist() == sorted(expected.tolist())


def test_eight_bits_change_only_near_ties(rendered, monkeypatch):
    monkeypatch.setattr(nearest, "has_bfloat16", lambda _: True)
    features = [oma.load("lanet.oma-small").extract(path) for path in rendered.paths[:2]]
    found = (oma.NearestMatcher(precision=precision).match(*features) for precision in ("auto", "float32"))
    quick, exact = (set(map(tuple, each.indices[each.scores < 0.99].tolist())) for each in found)
    assert len(quick & exact) > 0.97 * max(len(quick), len(exact)) > 200


@pytest.mark.parametrize("count", [6, 30, 700])
def test_neighbours_equal_those_of_a_tree(count):
    rng = np.random.default_rng(count)
    points = (rng.normal(size=(count, 4)) * rng.choice([0.5, 20, 900], (count, 1))).astype(np.float32)
    asked = min(24, count - 1)
    assert (nearest_rows(points, asked) == cKDTree(points).query(points, asked + 1)[1][:, 1:]).mean() > 0.999
    assert nearest_rows(np.ones((count, 4), np.float32), asked).shape == (count, asked)


def test_float32_settings_reach_the_matcher_and_the_screening():
    chain = replace(Settings.resolve({}), float32=True).chain()
    assert (chain.exact, chain.matcher.config["precision"]) == (True, "float32")


def test_ends_that_are_not_finite_are_refused(image):
    xy = np.full((9, 2), np.nan)
    with pytest.raises(oma.InputError, match="not finite"):
        oma.refine(as_matches(xy, xy), image, image)


def test_loops_give_the_same_bytes_when_compiled_as_from_the_cache(image, tmp_path):
    np.save(tmp_path / "grey.npy", image[..., 1] / np.float32(255))
    code = """
import hashlib, sys, numpy as np
from oma_features.geometry.alignment import align
grey, xy = np.load(sys.argv[1]), np.random.default_rng(0).uniform(20, 280, (500, 2)).astype("f4")
found = align(grey, np.sqrt(grey), xy, xy + 0.6, np.tile(np.eye(2, dtype="f4"), (500, 1, 1)))
print((found[2] > 0.9).sum() > 100, hashlib.sha256(b"".join(each.tobytes() for each in found)).hexdigest())
"""
    first, second = (run_python(code, tmp_path / "grey.npy", NUMBA_CACHE_DIR=str(tmp_path)).stdout for _ in range(2))
    assert first.startswith("True")
    assert first == second


def test_identical_descriptors_match_once_or_not_at_all():
    twins = as_features(torch.eye(4)[[0, 0, 1, 2]])
    assert oma.NearestMatcher(ratio=1).match(twins, twins).indices.tolist() == [[0, 0], [2, 2], [3, 3]]
    assert oma.NearestMatcher().match(twins, twins).indices.tolist() == [[2, 2], [3, 3]]


@pytest.mark.pitfall(7)
def test_many_keypoints_never_need_the_whole_matrix(monkeypatch):
    sizes, compute = [], nearest.similarities
    monkeypatch.setattr(nearest, "similarities", lambda a, b: sizes.append(len(a) * len(b)) or compute(a, b))
    features = as_features(torch.randn(20_000, 16, generator=torch.Generator().manual_seed(0)))
    assert len(oma.NearestMatcher().match(features, features)) == 20_000
    assert max(sizes) < 20_000**2 / 50


@pytest.mark.parametrize("seed", range(3))
def test_leaders_are_apart_and_followers_are_close(seed):
    xy = np.random.default_rng(seed).uniform(-20, 80, (1500, 2))
    leaders = group_points(xy, 3.0)
    kept = xy[np.unique(leaders)]
    assert (np.linalg.norm(xy - xy[leaders], axis=1) < 3).all()
    assert (leaders <= np.arange(1500)).all()
    assert np.sort(np.linalg.norm(kept[:, None] - kept, axis=2))[:, 1].min() >= 3


@pytest.mark.parametrize("seed", range(5))
def test_the_filter_finds_an_affine_motion_among_outliers(seed):
    rng = np.random.default_rng(seed)
    affine = Rotation.from_euler("z", rng.uniform(0, 6)).as_matrix()[:2, :2] @ np.diag(rng.uniform(0.6, 1.5, 2))
    xy0, xy1 = rng.uniform(-400, 400, (2, 1000, 2))
    xy1[:400] = xy0[:400] @ affine.T + rng.normal(0, 0.5, (400, 2))
    rows, affines = filter_matches(xy0, xy1)
    assert (rows < 400).sum() > 390
    assert (rows >= 400).sum() < 30
    np.testing.assert_allclose(np.median(affines, 0), affine, atol=0.01)


@pytest.mark.pitfall(3)
@pytest.mark.parametrize("extractor", ["lanet.oma-small", "sift"])
def test_refining_after_any_matcher_is_precise_and_unbiased(image, extractor):
    warped = cv2.warpPerspective(image, WARP, (400, 304), flags=cv2.INTER_CUBIC) // 2 + 30
    features = [oma.load(extractor).extract(each) for each in (image, warped)]
    raw = oma.load("nearest").match(*features)
    aligned, grown = oma.refine(raw, image, warped), oma.refine(raw, image, warped, features[0])
    before, after = (np.linalg.norm(transfer_errors(matches, WARP), axis=1) for matches in (raw, grown))
    assert len(grown) > 1.2 * len(aligned) > 200
    assert np.median(after) < min(0.1, np.median(before) / 2)
    assert (after < 1).mean() > 0.98
    assert np.abs(np.median(transfer_errors(grown, WARP), 0)).max() < 0.02
    np.testing.assert_allclose(grown.affines.median(0).values, [[0.76, 0.19], [-0.14, 0.98]], atol=0.05)
    with pytest.raises(oma.InputError, match="sizes"):
        oma.refine(raw, image, warped[:100])


@pytest.mark.pitfall(7)
def test_large_images_match_in_their_own_pixels(image):
    large = cv2.resize(image, (4001, 3037), interpolation=cv2.INTER_CUBIC)
    x, y = 4001 / 400, 3037 / 304
    matches = oma.match(image, large, max_size=500)
    errors = transfer_errors(matches, np.array([[x, 0, (x - 1) / 2], [0, y, (y - 1) / 2], [0, 0, 1]]))
    assert np.abs(np.median(errors, 0)).max() < 0.2
    np.testing.assert_allclose(matches.affines.median(0).values, 10 * np.eye(2), atol=0.2)
    assert oma.verify(matches).num_inliers > 0.98 * len(matches) > 500


@pytest.mark.pitfall(16)
@pytest.mark.parametrize("refine", [True, False])
def test_masks_hold_at_both_ends(rendered, refine):
    left, top = np.zeros((2, 304, 400), bool)
    left[:, :220], top[:170] = True, True
    matches = oma.match(*rendered.paths[:2], mask0=left, mask1=top, refine=refine)
    assert len(matches) > 100
    assert matches.keypoints0[:, 0].max() <= 219.5
    assert matches.keypoints1[:, 1].max() <= 169.5


@pytest.mark.pitfall(5)
def test_a_blank_image_gives_empty_results_to_the_end(image, tmp_path):
    for pair in [(image, np.zeros_like(image)), (np.zeros((5, 5)), image)]:
        matches = oma.match(*pair)
        geometry = oma.verify(matches)
        assert matches.keypoints0.shape == matches.keypoints1.shape == (0, 2)
        assert not geometry
        assert (geometry.F, geometry.num_inliers) == (None, 0)
        assert oma.plot_matches(*pair, matches, geometry.inliers).axes[0].texts[0].get_text() == "0 matches, 0 inliers"


@pytest.mark.pitfall(15)
def test_unrelated_photos_give_no_geometry(data):
    paths = [
        min((data / name / "images").iterdir()) for name in ("scenes/fountain-P11", "scenes/fox", "scenes/reichstag")
    ]
    assert not any(oma.verify(oma.match(paths[i - 1], paths[i])) for i in range(3))


def test_two_views_give_the_true_pose(rendered):
    matches = oma.match(*rendered.paths[:2])
    geometry = oma.verify(matches, K, K)
    assert motion_error(geometry.cam1_from_cam0, motion(rendered.poses["0.png"], rendered.poses["1.png"])) < 0.2
    assert len(matches[geometry.inliers]) == geometry.num_inliers > 0.9 * len(matches)
    assert oma.verify(matches).kind == "fundamental"


@pytest.mark.parametrize("seed", range(8))
def test_verify_recovers_random_geometry(seed):
    rng = np.random.default_rng(seed)
    K1 = K * [[1.3], [1.3], [1]]
    pose = np.column_stack([Rotation.from_rotvec(rng.normal(0, 0.15, 3)).as_matrix(), rng.normal(0, 1, 3)])
    points = rng.uniform([-2, -2, 5], [2, 2, 9], (200, 3))
    x0, x1 = points @ K.T, (points @ pose[:, :3].T + pose[:, 3]) @ K1.T
    x0, x1 = x0 / x0[:, 2:], x1 / x1[:, 2:]
    seen = x1[:, :2].copy()
    seen[140:] = rng.uniform(0, 400, (60, 2))
    calibrated, plain = oma.verify(as_matches(x0[:, :2], seen), K, K1), oma.verify(as_matches(x0[:, :2], seen))
    assert motion_error(calibrated.cam1_from_cam0, pose) < 0.2
    for geometry in (calibrated, plain):
        assert geometry.inliers[:140].all()
        assert geometry.inliers[140:].sum() < 5
        lines = x0 @ geometry.F.T
        assert np.median(np.abs((lines * x1).sum(1)) / np.linalg.norm(lines[:, :2], axis=1)) < 0.1


def test_a_plane_gives_a_homography():
    xy = np.random.default_rng(0).uniform(0, 300, (100, 2))
    geometry = oma.verify(as_matches(xy, cv2.perspectiveTransform(xy[None], WARP)[0]))
    assert (geometry.kind, geometry.num_inliers) == ("homography", 100)
    np.testing.assert_allclose(geometry.H, WARP, atol=1e-3)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"K0": K.T}, "transposed"),
        ({"K0": np.eye(4)}, "3×3"),
        ({"K0": K * np.nan}, "K0"),
        ({"K1": K}, "both images"),
        ({"kind": "essential"}, "both images"),
        ({"kind": "affine"}, "Unknown kind"),
    ],
)
def test_verify_refuses_bad_arguments(arguments, cause):
    with pytest.raises(oma.InputError, match=cause):
        oma.verify(as_matches(np.zeros((20, 2)), np.zeros((20, 2))), **arguments)


def test_an_image_matcher_gets_the_frames_masks_and_refinement(image):
    class Identity(oma.ImageMatcher):
        family = "identity"

        def correspond(self, picture0, picture1):
            xy = torch.cartesian_prod(torch.arange(10.0, 190, 6), torch.arange(10.0, 140, 6))
            return xy, xy, torch.ones(len(xy))

    mask = np.zeros((304, 400), bool)
    mask[:, 200:] = True
    plain = Identity().match(image, image, mask1=mask, max_size=200)
    assert plain.keypoints0.min(0).values.tolist() == [200.5, 20.5]
    refined = oma.match(image, image, matcher=Identity(), mask1=mask, max_size=200)
    assert len(refined) > len(plain)
    torch.testing.assert_close(refined.keypoints0, refined.keypoints1, atol=0.05, rtol=0)

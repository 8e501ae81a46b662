"""Pictures that are turned by quarter turns, without an EXIF tag that says so."""

import numpy as np
import pytest
from PIL import Image
from scipy.spatial.transform import Rotation

import oma_features as oma
from oma_features.sfm import pairs
from oma_features.sfm.turns import agree
from tests.helpers import model_poses, pose_errors


def turned_grid(shape, turn):
    """For each pixel of the turned picture, its (x, y) in the original."""
    return np.rot90(np.stack(np.meshgrid(np.arange(shape[1]), np.arange(shape[0])), -1), turn)


@pytest.mark.pitfall(2)
@pytest.mark.parametrize(("turn0", "turn1"), [(0, 1), (0, 2), (0, 3), (1, 0), (3, 2)])
@pytest.mark.parametrize("refine", [True, False])
def test_a_turned_pair_matches_in_its_own_pixels(image, turn0, turn1, refine):
    first, second = np.rot90(image[8:, 16:], turn0), np.rot90(image, turn1)
    mask = np.ones(second.shape[:2], bool)
    mask[:100] = False
    matches = oma.match(first, second, mask1=mask, refine=refine)
    assert (matches.image_size0, matches.image_size1) == (first.shape[1::-1], second.shape[1::-1])
    assert len(matches) > 300
    assert matches.keypoints1[:, 1].min() >= 99.5
    (x0, y0), (x1, y1) = (xy.round().long().T.numpy() for xy in (matches.keypoints0, matches.keypoints1))
    errors = turned_grid(image[8:, 16:].shape, turn0)[y0, x0] + [16, 8] - turned_grid(image.shape, turn1)[y1, x1]
    assert (np.abs(errors) <= 1).all(1).mean() > 0.9
    assert np.abs(np.median(errors, 0)).max() == 0
    if refine:
        expected = np.linalg.matrix_power([[0, 1], [-1, 0]], (turn1 - turn0) % 4)
        np.testing.assert_allclose(matches.affines.median(0).values, expected, atol=0.02)


@pytest.mark.pitfall(2)
def test_upright_pictures_are_not_searched(rendered, tmp_path, monkeypatch):
    for module in ("sfm.collection", "matchers.chain"):
        monkeypatch.setattr(f"oma_features.{module}.scout", lambda *_: pytest.fail("It tried other turns"))
    assert len(oma.match(*rendered.paths[:2])) > 300
    assert oma.reconstruct(rendered.images, tmp_path).summary["quarter_turns"] == {}


@pytest.mark.pitfall(2)
@pytest.mark.parametrize("method", ["exhaustive", "retrieval"])
def test_turned_photos_are_posed(rendered, photos, tmp_path, monkeypatch, method):
    monkeypatch.setattr(pairs, "RETRIEVED", 2)
    turns, truth = {"1.png": 1, "3.png": 2, "4.png": 3}, dict(rendered.poses)
    for name, turn in turns.items():
        Image.fromarray(np.rot90(np.array(Image.open(photos / name)), turn)).save(photos / name)
        truth[name] = Rotation.from_euler("z", -90 * turn, degrees=True).as_matrix() @ truth[name]
    scene = oma.reconstruct(photos, tmp_path / "out", pairs=method)
    assert scene.summary["quarter_turns"] == {name: 4 - turn for name, turn in turns.items()}
    # The true principal point is 1% off centre, and moves with each turn.
    assert pose_errors(model_poses(tmp_path / "out/sparse/0"), truth).max() < 4


@pytest.mark.parametrize("seed", range(10))
def test_turns_agree_across_a_chain_of_parts(seed):
    rng = np.random.default_rng(seed)
    true, sizes = rng.integers(4, size=8), rng.permutation(8) + 1
    links = np.array([rng.permutation([i, j]) for i in range(8) for j in range(i + 1, 8)])
    found = [rng.uniform(9, 60, 4) + 2000 * (abs(i - j) == 1) * np.eye(4)[(true[j] - true[i]) % 4] for i, j in links]
    np.testing.assert_array_equal(agree(sizes, links, found), (true - true[sizes.argmax()]) % 4)


@pytest.mark.parametrize("shape", [(1, 1), (1, 50), (3000, 2)])
def test_slivers_turn_too(image, shape):
    assert len(oma.match(image, np.full(shape, 9, np.uint8))) == 0

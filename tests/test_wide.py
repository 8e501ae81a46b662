"""Wide baselines, look-alike windows and what stands still."""

import shutil

import cv2
import numpy as np
import pytest
import torch

import oma_features as oma
from oma_features.core.images import load_picture
from oma_features.matchers.tilts import FLOORS, Tilt
from oma_features.pipelines.settings import Settings
from oma_features.synthetic.renderer import Renderer, look_at
from oma_features.synthetic.scenes import random_texture, still_life
from tests.helpers import SIZE, K, auc5, model_poses, motion, motion_error


@pytest.mark.parametrize("tilt", [second for _, second in FLOORS[:4]] + [Tilt(1, 90)])
def test_a_tilted_copy_maps_back_without_bias(tilt):
    y, x = np.mgrid[:401, :603]
    spot = np.exp(-((x - 410.3) ** 2 + (y - 95.6) ** 2) / 200).astype(np.float32)
    picture = load_picture(spot, x > 300, 300)
    copy = tilt.of(picture)
    moments = cv2.moments(copy.pixels[..., 0])
    middle = torch.tensor([[moments["m10"], moments["m01"]]]) / moments["m00"]
    np.testing.assert_allclose(tilt.back(middle, picture), [[410.3, 95.6]], atol=0.1)
    assert copy.mask.sum() == pytest.approx(tilt.squeeze * 300 * 200 / 2, rel=0.03)
    assert copy.allows(middle.numpy()).all()


def test_a_floor_matches_from_far_round_with_the_highest_effort():
    renderer = Renderer(still_life(np.random.default_rng(3))[:3])
    poses = [look_at(np.array(place), np.zeros(3)) for place in ([2.8, 0, 1.4], [-1.0, 2.6, 1.4])]
    chain, pictures = Settings.resolve({}).chain(), [load_picture(renderer.render(K, pose, SIZE)) for pose in poses]
    features = [chain.extract(picture) for picture in pictures]
    plain = chain.match(*pictures, *features)
    wide = chain.widen(plain, *pictures, *map(chain.tilted, pictures, features), effort=2)
    geometry = oma.verify(wide, K, K)
    assert geometry.num_inliers > max(60, 1.5 * oma.verify(plain, K, K).num_inliers)
    assert motion_error(geometry.cam1_from_cam0, motion(*poses)) < 1


def test_the_true_plane_overrules_matches_that_are_a_window_off():
    rng = np.random.default_rng(0)
    wall, window = random_texture(512, rng)[:300], random_texture(64, rng)[:50, :50]
    for left in range(30, 460, 70):
        wall[120:170, left : left + 50] = window
    moved, features = (
        np.roll(wall, (4, 9), (0, 1)),
        oma.load("lanet.oma-small").extract(wall, np.abs(np.arange(300) - 145)[:, None].repeat(512, 1) < 45, 190),
    )
    x, y = features.keypoints.T
    false = (y > 128) & (y < 162) & ((x - 38) % 70 < 34) & (x > 30) & (x < 240)
    true = (x > 240) & (x < 400)
    seeds = torch.cat([features.keypoints[false], features.keypoints[true]])
    steps = torch.tensor([[219.0, 4]] * int(false.sum()) + [[9, 4]] * int(true.sum()))
    given = oma.Matches(seeds, seeds + steps, torch.ones(len(seeds)), (512, 300), (512, 300))
    refined = oma.refine(given, wall, moved, features)
    errors = (refined.keypoints1 - refined.keypoints0 - torch.tensor([9, 4])).norm(dim=1)
    assert false.sum() > 8
    assert (errors > 1).sum() < false.sum() / 10
    assert torch.pdist(refined.keypoints1).min() >= 2.5


@pytest.mark.parametrize(("name", "least"), [("objects/vgg-dinosaur", 90), ("objects/co3d-apple", 75)])
def test_every_third_photo_of_an_orbit_is_enough(data, tmp_path, name, least):
    (tmp_path / "images").mkdir()
    for path in sorted((data / name / "images").iterdir())[::3]:
        shutil.copy(path, tmp_path / "images")
    oma.reconstruct(tmp_path / "images", tmp_path / "out", intrinsics=data / name / "truth")
    truth = {n: pose for n, pose in model_poses(data / name / "truth").items() if (tmp_path / "images" / n).exists()}
    assert auc5(model_poses(tmp_path / "out/sparse/0"), truth) > least

"""The shipped dense matcher, on its real backbone, which is downloaded once."""

from dataclasses import replace
from itertools import pairwise

import cv2
import numpy as np
import pycolmap
import pytest
import torch
import trimesh

import oma_features as oma
from oma_features.matchers.dense.correction import correlate
from oma_features.matchers.dense.rigidity import epipolar_gaps
from oma_features.matchers.dense.smoothing import fit_affines
from oma_features.synthetic.objects import ObjectRanges, correspondences, rendered_views
from oma_features.synthetic.paints import own_paint
from oma_features.synthetic.scenes import random_texture
from oma_features.synthetic.solids import random_solid
from oma_features.training.recipes import read_recipe
from tests.helpers import K, auc5, model_poses

WARP = np.array([[0.9, 0.12, 8.0], [-0.1, 0.95, 25.0]])


def turned_object(seed):
    """Two views of a made-up object on black, and the truth."""
    rng = np.random.default_rng([7, seed])
    paint = replace(own_paint(np.uint8(255 * random_texture(256, rng)), rng), shifts=rng.random((6, 2)), span=1.3)
    views = rendered_views(random_solid(rng), paint, 224, ObjectRanges(max_angle_deg=50), rng)
    return [view.image.clip(0, 1) for view in views], [view.mask for view in views], *correspondences(views)


@pytest.mark.pitfall(3, 4, 15)
def test_flow_follows_a_known_warp_both_ways_at_any_size(dense, image):
    large = cv2.resize(cv2.warpAffine(image, WARP, (380, 320), flags=cv2.INTER_CUBIC), None, fx=3, fy=3)
    flow = dense.flow(image, large, max_size=700)
    forward = np.column_stack([3 * WARP[:, :2], 3 * WARP[:, 2] + 1])
    assert (flow.forward.shape, flow.certainty1.shape) == ((2, 304, 400), (960, 1140))
    ways = (
        (flow.forward, flow.certainty0, forward, 3),
        (flow.backward, flow.certainty1, cv2.invertAffineTransform(forward), 1),
    )
    for steps, certainty, warp, zoom in ways:
        y, x = np.nonzero(certainty.numpy() > 0.5)
        errors = (np.c_[x, y] + steps[:, y, x].T.numpy() - np.c_[x, y, np.ones(len(x))] @ warp.T) / zoom
        assert len(x) > 0.55 * certainty.numel()
        assert np.percentile(np.linalg.norm(errors, axis=1), 90) < 1
        assert np.abs(np.median(errors, 0)).max() < 0.15


def test_matches_are_sub_pixel_and_spread_evenly(dense, image):
    matches = dense.match(image, cv2.warpAffine(image, WARP, (400, 304), flags=cv2.INTER_CUBIC))
    errors = matches.keypoints0.numpy() @ WARP[:, :2].T + WARP[:, 2] - matches.keypoints1.numpy()
    assert np.median(np.linalg.norm(errors, axis=1)) < 0.15
    assert np.abs(np.median(errors, 0)).max() < 0.03
    np.testing.assert_allclose(matches.affines.median(0).values, WARP[:, :2], atol=0.01)
    assert (matches.scores.diff() <= 0).all()
    counts = np.histogram2d(*matches.keypoints0.T.numpy(), (4, 3), [(40, 360), (90, 270)])[0]
    assert counts.min() > 0.4 * counts.mean() > 20


@pytest.mark.pitfall(15)
def test_certainty_is_the_chance_of_being_right_on_a_turning_object(dense):
    certainties, right = [], []
    for seed in range(8):
        images, masks, warps, visible = turned_object(seed)
        flow = dense.flow(*images, *masks)
        assert not flow.certainty0[~masks[0]].any()
        assert not flow.backward[:, ~masks[1]].any()
        y, x = np.nonzero(masks[0])
        errors = np.linalg.norm(np.c_[x, y] + flow.forward[:, y, x].T.numpy() - warps[0, y, x], axis=1)
        certainties.append(flow.certainty0[y, x].numpy())
        right.append(visible[0, y, x] & (errors < 2))
    certainties, right = np.concatenate(certainties), np.concatenate(right)
    assert right.mean() > 0.55
    for low, high in [(0, 0.2), (0.2, 0.8), (0.8, 1)]:
        among = (certainties >= low) & (certainties <= high)
        assert right[among].mean() == pytest.approx(certainties[among].mean(), abs=0.2 if low == 0.2 else 0.08)


@pytest.mark.pitfall(16)
def test_the_background_has_no_say(dense):
    images, masks, _, _ = turned_object(0)
    clutter = random_texture(224, np.random.default_rng(0))
    plain = dense.match(*images, *masks)
    cluttered = dense.match(*(np.where(m[..., None], i, clutter) for i, m in zip(images, masks, strict=True)), *masks)
    assert len(plain) > 100
    for xy, mask in zip((cluttered.keypoints0, cluttered.keypoints1), masks, strict=True):
        assert mask[tuple(xy.round().long().flip(1).T)].all()
    nearest = torch.cdist(*(torch.cat([m.keypoints0, m.keypoints1], 1).double() for m in (plain, cluttered))).amin(1)
    assert nearest.quantile(0.8) < 0.1


@pytest.mark.pitfall(15)
def test_unrelated_pictures_give_no_matches(dense, data):
    paths = [*sorted(data.glob("homography/*/1.jpg")), min(data.glob("scenes/castle-P19/images/*"))]
    assert [len(dense.match(*pair)) for pair in pairwise(map(dense.prepare, paths))] == [0] * 4
    for seed in range(4):
        (first, masks0, *_), (second, masks1, *_) = turned_object(seed), turned_object(seed + 4)
        assert not len(dense.match(first[0], second[1], masks0[0], masks1[1]))


@pytest.mark.pitfall(5)
def test_blank_tiny_and_empty_input_gives_no_matches(dense, image):
    nothing = np.zeros(image.shape[:2], bool)
    assert not len(dense.match(image, image, nothing))
    assert not dense.flow(image, image, None, nothing).certainty0.any()
    assert not len(dense.match(np.zeros_like(image), np.zeros_like(image)))
    for size in [(1, 1), (2, 150), (900, 20)]:
        matches = dense.match(image[:131, :197], cv2.resize(image, size))
        assert (matches.image_size1, matches.keypoints1.shape[1], matches.affines.shape[1:]) == (size, 2, (2, 2))


def test_a_prepared_picture_is_encoded_again_only_for_another_mask(dense, image):
    prepared, mask = dense.prepare(image), np.zeros(image.shape[:2], bool)
    mask[100:200, 100:300] = True
    assert dense.prepare(prepared) is prepared
    closer = dense.prepare(prepared, for_flow=True)
    assert dense.prepare(closer, for_flow=True) is closer
    assert closer.crop.mask.size > 2 * prepared.crop.mask.size
    assert dense.prepare(prepared, mask).crop.mask.shape != prepared.crop.mask.shape


@pytest.mark.pitfall(14)
def test_dense_matches_link_up_into_tracks_and_each_image_is_encoded_once(dense, rendered, tmp_path, monkeypatch):
    calls, encode = [], dense.encode
    monkeypatch.setattr(dense, "encode", lambda *arguments: calls.append(1) or encode(*arguments))
    scene = oma.reconstruct(rendered.images, tmp_path, intrinsics=K, matcher=dense, threads=1)
    counts = scene.summary["counts"]
    assert len(calls) == counts["posed"] == 6 < counts["pairs"]
    assert counts["tracks_of_three_or_more"] > counts["tracks"] / 2
    assert pycolmap.Reconstruction(tmp_path / "sparse/0").compute_mean_track_length() > 3.5
    assert auc5(model_poses(tmp_path / "sparse/0"), rendered.poses) > 95


@pytest.mark.usefixtures("dense")
def test_the_command_poses_all_of_a_real_scene(data, cli, tmp_path):
    scene = data / "scenes/fountain-P11"
    options = "--intrinsics", scene / "truth", "--pairs", "sequential", "--matcher", "dense"
    assert cli("reconstruct", scene / "images", "--out", tmp_path, *options)[0] == 0
    assert auc5(model_poses(tmp_path / "sparse/0"), model_poses(scene / "truth")) > 95


def test_a_batch_has_gradients_and_odd_sides_are_refused(dense, image):
    images = torch.tensor(image[:128, :160] / 255, dtype=torch.float32).permute(2, 0, 1)[None].requires_grad_()
    there, back = dense(images, images[..., 16:])
    assert (there.xy.shape, back.logits.shape[2:]) == ((1, 2, 32, 40), (32, 36))
    assert torch.autograd.grad(there.xy.sum(), images)[0].abs().sum() > 0
    with pytest.raises(oma.InputError, match="steps of 16"):
        dense(images, images[..., 3:])


def test_without_the_backbone_the_error_gives_the_fetch_command(dense, offline, cli, tmp_path):
    assert cli("fetch", "dense", "--to", tmp_path / "weights")[0] == 0
    offline()
    with pytest.raises(oma.WeightsError, match=r"oma fetch dinov2\.stock --to"):
        oma.load("dense")
    assert oma.load("dense", weights=tmp_path / "weights").fingerprint() == dense.fingerprint()


@pytest.mark.usefixtures("dense")
@pytest.mark.parametrize("name", ["dense.photos", "dense.oma", "dense.finetune"])
def test_the_recipes_train_and_what_they_save_loads(name, photos, tmp_path):
    trimesh.creation.box([1, 0.7, 0.5]).export(photos / "box.ply")
    recipe = replace(read_recipe(name), steps=2, batch_size=1, warmup_steps=1, validation_batches=1)
    recipe = replace(recipe, data=recipe.data | ({"crop": 64} if name == "dense.photos" else {"crops": [64]}))
    run = oma.train(recipe, photos, tmp_path / "run", start_from=None if name == "dense.photos" else "dense")
    assert all(np.isfinite(list(entry.values())).all() for entry in run.history)
    assert run.history[-1]["flow"] > 0
    assert (tmp_path / "run/model.safetensors").stat().st_size < 6e6
    assert isinstance(oma.load(tmp_path / "run"), oma.MaskedDenseMatcher)


@pytest.mark.parametrize("radius", [1, 2])
def test_correlating_by_tiles_equals_shifting(radius):
    own, other = torch.randn(2, 2, 8, 12, 5, generator=torch.manual_seed(0))
    padded, span = torch.nn.functional.pad(other, (0, 0, *[radius] * 4)), range(2 * radius + 1)
    shifted = [(own * padded[:, y : y + 8, x : x + 12]).mean(-1) for y in span for x in span]
    torch.testing.assert_close(correlate(own, other, radius), torch.stack(shifted, -1))


def test_local_fits_ignore_distrusted_matches_and_fill_their_places():
    generator = torch.manual_seed(0)
    places = torch.cartesian_prod(torch.arange(20.0), torch.arange(15.0))
    affine, wrong = torch.tensor([[1.1, 0.3], [-0.2, 0.8]]), torch.rand(1, 300, 1, generator=generator) < 0.5
    truth = places @ affine.T + 4
    given = truth + 9 * wrong * torch.randn(1, 300, 2, generator=generator)
    weights = torch.rand(1, 300, 1, generator=generator) - 60.0 * wrong
    fit = fit_affines(places, given, weights, torch.full((1, 300, 1), 0.2), *torch.zeros(2, 1, 300, 12))
    torch.testing.assert_close(fit.xy[0], truth, atol=0.15, rtol=0)
    torch.testing.assert_close(fit.affines[0].median(0).values, affine, atol=0.01, rtol=0)


def test_epipolar_gaps_measure_how_far_an_end_is_off_its_line():
    rng = np.random.default_rng(0)
    xyz = rng.uniform([-1, -1, 4], [1, 1, 6], (400, 3))
    first, second = (
        torch.tensor(p[None, :, :2] / p[:, 2:] * 500 + 100).float() for p in (xyz, xyz + np.array([0.7, 0, 0]))
    )
    moved = second.clone()
    moved[0, 0] += torch.tensor([5.0, 3.0])
    (gaps, normals, share), _ = epipolar_gaps(
        [first[:, :200], second[:, 200:]], [moved[:, :200], first[:, 200:]], [torch.ones(1, 200, 1)] * 2
    )
    torch.testing.assert_close(gaps[0, 0] * normals[0, 0], torch.tensor([0.0, 3.0]), atol=0.05, rtol=0)
    assert gaps[0, 1:].abs().max() < 0.05
    assert share.min() > 0.99

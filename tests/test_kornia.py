"""The bridge to kornia, against kornia's own pipelines and a known warp."""

import cv2
import kornia.feature as KF
import numpy as np
import pytest
import torch

import oma_features as oma
from oma_features.interop.frames import to_frames
from tests.random_weights import with_random_weights

SMALL = "lanet.oma-small"


def batch(*images):
    return torch.tensor(np.stack(images)).permute(0, 3, 1, 2) / 255


def pair(image, degrees=6):
    first, warp = image[70:230, 90:310], cv2.getRotationMatrix2D((110, 80), degrees, 0.95)
    return first, cv2.warpAffine(first, warp, (220, 160), flags=cv2.INTER_CUBIC), warp


def assert_follow(warp, xy0, xy1, least=40):
    errors = xy0.numpy(force=True) @ warp[:, :2].T + warp[:, 2] - xy1.numpy(force=True)
    assert len(errors) >= least
    assert (np.linalg.norm(errors, axis=1) < 3).mean() > 0.75
    assert np.abs(np.median(errors, 0)).max() < 0.3


@pytest.mark.parametrize("matcher", [KF.DescriptorMatcher("smnn", 0.9), "nearest"])
def test_kornias_matcher_runs_on_lanet_with_masks(image, matcher):
    first, second, warp = pair(image)
    model, masks = oma.LANet(), torch.ones(2, 160, 220)
    masks[0, :, :100] = 0
    pipeline = KF.LocalFeatureMatcher(oma.to_kornia(model), oma.to_kornia(matcher) if matcher == "nearest" else matcher)
    with torch.no_grad():
        found = pipeline({"image0": batch(first, 0 * first), "image1": batch(second, second), "mask0": masks})
    assert_follow(warp, found["keypoints0"], found["keypoints1"])
    assert found["keypoints0"][:, 0].min() >= 99.5
    assert not found["batch_indexes"].any()
    assert ((found["confidence"] > 0) & (found["confidence"] <= 1)).all()


def test_one_pass_equals_the_parts_and_gradients_flow(image):
    model, images = oma.load(SMALL), batch(*pair(image)[:2]).requires_grad_()
    masks = torch.full((2, 1, 160, 220), 0.3)  # In kornia, only 0 forbids.
    masks[1, :, 40:] = 0
    local = oma.to_kornia(model, max_keypoints=150)
    frames, responses, descriptors = local(images, masks)
    filled = KF.laf_is_filled(frames)
    assert filled[0].sum() == 150 > filled[1].sum() > 0
    torch.testing.assert_close(KF.get_laf_center(frames)[0], model(images, max_keypoints=150)[0].keypoints)
    parts = KF.LocalFeature(local.detector, local.descriptor)
    torch.testing.assert_close(parts(images, masks), (frames, responses, descriptors))
    distances, _ = oma.to_kornia("nearest")(descriptors[0], descriptors[1][filled[1]])
    for output in (frames, responses, distances):
        gradients = torch.autograd.grad(output.sum(), [images, next(model.parameters())], retain_graph=True)
        assert all(each.isfinite().all() and each.any() for each in gradients)
    assert [list(each.shape) for each in parts(images[:, :1] * 0)] == [[2, 0, 2, 3], [2, 0], [2, 0, 128]]


def test_frames_mean_to_kornia_what_keypoints_mean_to_us(image):
    """With a wrong sign or size, descriptors of one library on keypoints of the other would not survive a turn."""
    first, second, warp = pair(image, 50)
    patches = KF.LAFDescriptor(KF.SIFTDescriptor(32), 32)
    local = KF.LocalFeature(oma.to_kornia("sift", max_keypoints=200).detector, patches)
    found = KF.LocalFeatureMatcher(local, KF.DescriptorMatcher("smnn"))(
        {"image0": batch(first), "image1": batch(second)}
    )
    assert_follow(warp, found["keypoints0"], found["keypoints1"], 20)
    model = oma.Compose(oma.from_kornia(KF.SIFTFeatureScaleSpace(200)), oma.SIFT())
    matches = oma.NearestMatcher(ratio=0.8).match(model.extract(first), model.extract(second))
    assert_follow(warp, matches.keypoints0, matches.keypoints1, 20)


def test_matchers_that_look_at_positions_take_frames(image, peer_weights):
    first, second, warp = pair(image)
    model = oma.load("xfeat", weights=peer_weights)
    features = [model.extract(each, max_keypoints=200) for each in (first, second)]
    descriptors, frames = (
        [f.descriptors for f in features],
        [to_frames(f.keypoints[None], None, None) for f in features],
    )
    for matcher in (oma.load("adalam"), oma.load("lightglue", weights=peer_weights)):
        wrapped = oma.to_kornia(matcher, extractor=model)
        _, indices = wrapped(*descriptors, *frames, (160, 220), (160, 220))
        assert torch.equal(indices, matcher.match(*features).indices)
        _, indices = wrapped(*descriptors, *frames)
        assert_follow(warp, features[0].keypoints[indices[:, 0]], features[1].keypoints[indices[:, 1]])
        with pytest.raises(oma.InputError, match="looks at positions"):
            wrapped(*descriptors)
    with pytest.raises(oma.InputError, match="unnamed `extractor`"):
        oma.to_kornia("lightglue")


def test_an_image_matcher_takes_the_form_of_loftr(image):
    model, crop, masks = with_random_weights("loftr.outdoor"), image[100:164, 150:214], torch.ones(2, 64, 64)
    masks[0] = 0
    found = oma.to_kornia(model)({"image0": batch(crop, crop), "image1": batch(crop, crop), "mask1": masks})
    expected = model.match(crop, crop)
    assert found["batch_indexes"].tolist() == [1] * len(expected) != []
    torch.testing.assert_close([found["keypoints1"], found["confidence"]], [expected.keypoints1, expected.scores])


def test_a_local_feature_of_kornia_is_one_of_ours(image):
    (first, second, warp), theirs = pair(image), KF.SIFTFeature(150)
    model = oma.from_kornia(theirs)
    features = model.extract(first)
    frames, _, descriptors = theirs(batch(first).mul(torch.tensor([0.299, 0.587, 0.114])[:, None, None]).sum(1, True))
    own = (features.descriptors @ descriptors[0].T).max(1)
    assert len(features) > 100
    torch.testing.assert_close(own.values, torch.ones(len(features)), atol=1e-3, rtol=0)
    torch.testing.assert_close(features.keypoints, frames[0, own.indices, :, 2], atol=1e-2, rtol=0)
    assert (model.describe(first, features).descriptors * features.descriptors).sum(1).min() > 0.99
    matches = oma.match(first, second, extractor=model, max_size=200)
    assert_follow(warp, matches.keypoints0, matches.keypoints1)
    assert model.fingerprint() != oma.from_kornia(KF.SIFTFeature(151)).fingerprint()
    with pytest.raises(oma.InputError, match="takes a LocalFeature"):
        oma.from_kornia(KF.SIFTDescriptor())


def test_the_mask_acts_before_kornias_cut_and_gradients_pass(image):
    model, mask = oma.from_kornia(KF.SIFTFeature(20, upright=True)), np.zeros((160, 220), bool)
    first = pair(image)[0]
    mask[:, 150:] = True
    features = model.extract(first, mask, max_size=150)
    assert len(features) > 15 > (model.detect(first, max_size=150).keypoints[:, 0] > 150).sum()
    assert features.keypoints[:, 0].min() >= 149.5
    assert model.extract(0 * first[:3, :7]).descriptors.shape == (0, 128)
    images = batch(first[:80, :80], first[80:, :80]).requires_grad_()
    sum(each.descriptors.sum() for each in model(images)).backward()
    assert images.grad.isfinite().all()
    assert images.grad.flatten(1).any(1).all()

"""OpenCV's lists and NumPy's arrays, against OpenCV's own matchers and a known warp."""

import cv2
import numpy as np
import pytest
import torch

import oma_features as oma
from tests.test_kornia import assert_follow, pair

SIZE = (220, 160)


def test_opencv_describes_matches_and_draws_our_keypoints(image):
    *images, warp = pair(image, 50)
    keypoints = [oma.SIFT().detect(each, max_keypoints=200) for each in images]
    lists = [oma.keypoints_to_opencv(each) for each in keypoints]
    descriptors = [cv2.SIFT.create().compute(*each)[1] for each in zip(images, lists, strict=True)]
    pairs = [a for a, b in cv2.BFMatcher().knnMatch(*descriptors, k=2) if a.distance < 0.8 * b.distance]
    matches = oma.matches_from_opencv(pairs, *keypoints)
    assert_follow(warp, matches.keypoints0, matches.keypoints1, 20)
    assert matches.scores.argmax() == np.argmin([each.distance for each in pairs])
    torch.testing.assert_close(oma.keypoints_from_opencv(lists[0], SIZE).tensors(), keypoints[0].tensors())

    ends0, ends1, pairs = oma.matches_to_opencv(matches)
    assert cv2.drawMatches(images[0], ends0, images[1], ends1, pairs, None).shape == (160, 440, 3)
    back = oma.matches_from_opencv(pairs, *(oma.keypoints_from_opencv(each, SIZE) for each in (ends0, ends1)))
    torch.testing.assert_close(vars(back) | {"indices": None}, vars(matches) | {"indices": None})
    assert oma.keypoints_from_opencv(ends0, SIZE).orientations is None


@pytest.mark.parametrize("method", [cv2.ORB.create(), cv2.ORB.create(WTA_K=4), cv2.SIFT.create()])
def test_opencvs_features_match_as_in_opencv(image, method):
    *images, warp = pair(image, 30)
    found = [method.detectAndCompute(each, None) for each in images]
    features = [oma.features_from_opencv(method, *each, SIZE) for each in found]
    matches = oma.NearestMatcher(ratio=0.85).match(*features)
    nearest = cv2.BFMatcher(method.defaultNorm()).match(found[0][1], found[1][1])
    assert [nearest[i].trainIdx for i in matches.indices[:, 0]] == matches.indices[:, 1].tolist()
    assert len(matches) > 20
    nothing = oma.features_from_opencv(method, *method.detectAndCompute(0 * image, None), SIZE)
    assert oma.matches_to_opencv(oma.NearestMatcher().match(features[0], nothing)) == ([], [], [])
    turns = features[1].orientations[matches.indices[:, 1]] - features[0].orientations[matches.indices[:, 0]]
    assert abs((turns % (2 * np.pi)).median() - np.arctan2(warp[1, 0], warp[0, 0]) % (2 * np.pi)) < 0.1


def test_arrays_go_out_as_copies_and_come_back(image):
    model = oma.load("lanet.oma-small")
    (features,) = model(torch.tensor(pair(image)[0]).permute(2, 0, 1)[None] / 255)
    arrays = oma.to_numpy(features)
    keypoints = oma.keypoints_from_numpy(arrays["keypoints"][::-1], SIZE, arrays["scores"][::-1])
    back = oma.features_from_numpy(keypoints, 7 * arrays["descriptors"][::-1].astype(float), features.checkpoint)
    arrays["keypoints"][:] = 0
    matches = oma.NearestMatcher().match(features, back)
    assert len(matches) == len(features)
    assert torch.equal(matches.keypoints0, matches.keypoints1)
    xy = np.random.default_rng(0).uniform(0, 140, (40, 1, 2))
    geometry = oma.verify(oma.matches_from_numpy(xy, xy + np.array([9, 4]), SIZE, SIZE), kind="homography")
    np.testing.assert_allclose(geometry.H[:2, 2] / geometry.H[2, 2], [9, 4], atol=1e-2)


def test_mistakes_are_named():
    one = oma.keypoints_from_numpy([[200, 5]], SIZE)
    for call, message in [
        (lambda: oma.keypoints_from_numpy([[200, 5]], SIZE[::-1]), "width and height"),
        (lambda: oma.keypoints_from_numpy([[np.nan, 5]], SIZE), "inside the image"),
        (lambda: oma.features_from_numpy(one, np.ones((64, 1)), "mine"), r"shape \(64, 1\)"),
        (lambda: oma.matches_from_numpy([[1, 2]], [], SIZE, SIZE), "both ends"),
        (lambda: oma.matches_from_opencv([[cv2.DMatch(0, 0, 0)]], one, one), "knnMatch"),
        (lambda: oma.matches_from_opencv([cv2.DMatch(0, 1, 0)], one, one), "not there"),
    ]:
        with pytest.raises(oma.InputError, match=message):
            call()

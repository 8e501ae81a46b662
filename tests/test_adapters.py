"""The adapters of kornia's models: equal to what they wrap, loaded in every way, and right on real photos."""

import json
import shutil
from dataclasses import replace
from functools import cache

import kornia
import numpy as np
import pycolmap
import pytest
import safetensors.torch
import torch
from huggingface_hub import constants
from kornia import feature
from PIL import Image
from torch.nn import functional as F

import oma_features as oma
from oma_features.core.files import sha256
from oma_features.detectors import dedode
from oma_features.matchers.efficientloftr import EfficientLoFTR
from oma_features.matchers.lightglue import LightGlue
from oma_features.matchers.loftr import LoFTR
from oma_features.zoo.registry import find_checkpoint, model_class
from tests.helpers import auc5, model_poses, motion, motion_error
from tests.random_weights import with_random_weights

REAL = ["aliked.n16", "aliked.n16rot", "aliked.n32", "aliked.t16", "disk.depth", "xfeat"]
REAL_GLUES = ["lightglue.aliked", "lightglue.disk", "lightglue.xfeat"]


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.delenv("OMA_WEIGHTS", raising=False)
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def load(peer_weights):
    return cache(lambda name: oma.load(name, weights=peer_weights))


@pytest.fixture(scope="module")
def file_of(peer_weights):
    return lambda name: peer_weights / name / find_checkpoint(name).filename


@pytest.fixture(scope="module")
def crops(rendered):
    return [np.array(Image.open(path))[80:208, 100:292] for path in rendered.paths[:2]]  # No padding is needed.


def batch(pixels):
    return torch.tensor(pixels).permute(2, 0, 1)[None] / 255


def assert_same(features, xy, scores, descriptors):
    assert len(features) == len(xy) > 20
    rows = torch.cdist(features.keypoints, xy).argmin(1)
    for ours, theirs in [(features.keypoints, xy), (features.descriptors, descriptors)]:
        torch.testing.assert_close(ours, theirs[rows], atol=1e-3, rtol=0)
    torch.testing.assert_close(features.scores, scores[rows], atol=0, rtol=1e-2)


@pytest.mark.parametrize("name", REAL[:4])
def test_aliked_equals_kornias(name, load, file_of, crops):
    theirs, pixels = feature.ALIKED(name.replace(".", "-")).eval(), crops[0][:-3, :-5]
    theirs.load_state_dict(torch.load(file_of(name), "cpu"))
    (found,) = theirs(batch(pixels))
    assert_same(load(name).extract(pixels), found.keypoints, found.keypoint_scores, found.descriptors)


def test_disk_equals_kornias(load, file_of, crops):
    theirs = feature.DISK().eval()
    theirs.load_state_dict(torch.load(file_of("disk.depth"), "cpu")["extractor"])
    (found,) = theirs(batch(crops[0]))
    assert_same(load("disk").extract(crops[0]), found.keypoints, found.detection_scores, found.descriptors)


def test_xfeat_equals_kornias(load, file_of, crops):
    theirs = feature.XFeat().eval()
    theirs.net.load_state_dict(torch.load(file_of("xfeat"), "cpu"))
    (found,) = theirs.detectAndCompute(batch(crops[0]))
    assert_same(load("xfeat").extract(crops[0]), found["keypoints"], found["scores"], found["descriptors"])


def test_dedode_loads_from_two_files_and_equals_kornias_half_a_pixel_away(crops, tmp_path, monkeypatch):
    theirs, pixels, paths = with_random_weights("dedode").net, crops[0][:56, :112], {}
    (tmp_path / "dedode.b").mkdir()
    for part in ("descriptor", "detector"):
        record = getattr(dedode, part.upper())
        torch.save(getattr(theirs, part).state_dict(), path := tmp_path / "dedode.b" / record.filename)
        monkeypatch.setattr(dedode, part.upper(), replace(record, sha256=sha256(path)))
        paths[part] = path
    ours = dedode.DeDoDe.from_pretrained(paths["descriptor"], detector=paths["detector"])
    xy, scores, descriptors = (each[0] for each in theirs(batch(pixels), 100))
    assert_same(ours.extract(pixels, max_keypoints=100), xy - 0.5, scores, F.normalize(descriptors))
    assert oma.fetch("dedode", to=tmp_path) == list(paths.values())
    assert oma.load("dedode", weights=tmp_path).fingerprint() == ours.fingerprint()
    with pytest.raises(oma.WeightsError, match="give both networks"):
        dedode.DeDoDe.from_pretrained(paths["descriptor"])


@pytest.mark.parametrize("name", ["aliked", "disk", "xfeat"])
def test_lightglue_equals_kornias(name, load, file_of, crops, monkeypatch):
    saved = torch.load(file_of(f"lightglue.{name}"), "cpu")
    monkeypatch.setattr("kornia.feature.lightglue.load_state_dict_from_url", lambda *_, **__: saved)
    features = [load(name).extract(crop, max_keypoints=100) for crop in crops]
    size = torch.tensor([[192, 128]])
    sides = [{"keypoints": f.keypoints[None], "descriptors": f.descriptors[None], "image_size": size} for f in features]
    theirs = feature.LightGlue(name)({"image0": sides[0], "image1": sides[1]})
    ours = load("lightglue").match(*features)
    assert len(ours) > 10
    torch.testing.assert_close((ours.indices, ours.scores), (theirs["matches"][0], theirs["scores"][0]))


def test_adalam_is_kornias_made_one_to_one(rendered):
    features = [oma.SIFT().extract(path, max_keypoints=500) for path in rendered.paths[:2]]
    frames = [
        feature.laf_from_center_scale_ori(
            f.keypoints[None], f.scales.view(1, -1, 1, 1), f.orientations.rad2deg().view(1, -1, 1)
        )
        for f in features
    ]
    _, theirs = feature.match_adalam(*(f.descriptors for f in features), *frames, hw1=(304, 400), hw2=(304, 400))
    ours = oma.load("adalam").match(*features).indices
    assert len(ours) > 50
    assert set(map(tuple, ours.tolist())) <= set(map(tuple, theirs.tolist()))
    assert sorted(ours[:, 1].tolist()) == theirs[:, 1].unique().tolist()


def assert_matches_alike(ours, theirs, pixels, origin):
    pixels = pixels[:, :128], pixels[:, 32:160]
    grey0, grey1 = (kornia.color.rgb_to_grayscale(batch(each)) for each in pixels)
    found, matches = theirs.eval()({"image0": grey0, "image1": grey1}), ours.match(*pixels)
    assert len(matches) > 10
    expected = found["keypoints0"] - origin, found["keypoints1"] - origin, found["confidence"]
    torch.testing.assert_close((matches.keypoints0, matches.keypoints1, matches.scores), expected, atol=1e-2, rtol=0)


def test_loftr_loads_a_training_checkpoint_and_equals_kornias_half_a_pixel_away(crops, tmp_path):
    theirs = feature.LoFTR(None)
    theirs.load_state_dict(with_random_weights("loftr").net.state_dict())
    theirs.coarse_matching.thr = 0
    state = {f"matcher.{key}": tensor for key, tensor in theirs.state_dict().items()}
    torch.save({"state_dict": state}, tmp_path / "mine.ckpt")
    assert_matches_alike(LoFTR.from_pretrained(tmp_path / "mine.ckpt", threshold=0).train(), theirs, crops[0], 0.5)


def test_efficientloftr_merges_its_branches_and_equals_kornias(crops, tmp_path):
    torch.manual_seed(0)
    theirs = feature.EfficientLoFTR(None)
    theirs.coarse_matching.thr = 0
    for _ in range(20):  # Gives BatchNorm statistics to merge.
        theirs.backbone.train()(batch(crops[0][:32, :64]).mean(1, keepdim=True))
    (path := tmp_path / "efficientloftr.outdoor" / "eloftr_outdoor.safetensors").parent.mkdir()
    safetensors.torch.save_file(theirs.state_dict(), path)
    ours = oma.load("efficientloftr", weights=tmp_path, threshold=0)
    assert_matches_alike(ours, theirs, crops[0], 0)
    assert EfficientLoFTR.from_pretrained(path, threshold=0).fingerprint() == ours.fingerprint()


@pytest.mark.parametrize("name", REAL + REAL_GLUES)
def test_an_authors_file_keeps_its_record_under_any_name(name, load, file_of, tmp_path):
    model = model_class(name.partition(".")[0]).from_pretrained(shutil.copy(file_of(name), tmp_path / "renamed.pth"))
    assert (model.checkpoint, model.fingerprint()) == (find_checkpoint(name), load(name).fingerprint())


def test_every_checkpoint_and_setting_has_its_own_fingerprint(load, peer_weights):
    models = [*map(load, REAL + REAL_GLUES), oma.load("xfeat", weights=peer_weights, threshold=0.1)]
    assert len({model.fingerprint() for model in models}) == len(models)


@pytest.mark.parametrize("name", ["aliked.t16", "disk.depth", "xfeat", "lightglue.xfeat", "lightglue.disk"])
def test_another_file_in_the_authors_layout_loads_only_if_it_is_whole(name, file_of, tmp_path):
    cls, saved = model_class(name.partition(".")[0]), torch.load(file_of(name), "cpu")
    torch.save(saved, tmp_path / "mine.pth")
    assert cls.from_pretrained(tmp_path / "mine.pth").checkpoint.name == f"{cls.family}.mine"
    saved.get("extractor", saved).popitem()
    torch.save(saved, tmp_path / "mine.pth")
    with pytest.raises(oma.WeightsError, match=r"does not fit|not laid out"):
        cls.from_pretrained(tmp_path / "mine.pth")


@pytest.mark.parametrize("family", ["aliked", "disk", "xfeat", "dedode", "loftr", "efficientloftr"])
def test_absent_weights_and_foreign_files_are_errors(family, tmp_path):
    with pytest.raises(oma.WeightsError, match=f"Cannot get {family}.*oma fetch"):
        oma.load(family)
    torch.save({"layer.weight": torch.ones(1)}, tmp_path / "other.pth")
    with pytest.raises(oma.WeightsError, match=r"does not fit|not laid out"):
        model_class(family).from_pretrained(tmp_path / "other.pth")


def test_fetching_lightglue_gets_the_checkpoint_for_the_extractor(peer_weights, monkeypatch, crops):
    paths = oma.fetch("lightglue", "xfeat", to=peer_weights)
    assert [path.name for path in paths] == ["xfeat-lighterglue.pt", "xfeat.pt"]
    monkeypatch.setenv("OMA_WEIGHTS", str(peer_weights))
    assert len(LightGlue().match(*map(model_class("xfeat")().extract, crops))) > 20


@pytest.mark.pitfall(25)
@pytest.mark.parametrize(
    ("matcher", "extractor"),
    [
        ("lightglue", "superpoint.oma"),
        ("lightglue", "aliked.t16"),
        ("lightglue", "aliked.n16+lanet.oma"),
        ("lightglue.superpoint", "superpoint.oma"),
        ("lightglue.aliked", "disk.depth"),
    ],
)
def test_a_wrong_pairing_is_refused_with_those_that_work(matcher, extractor, crops):
    model = oma.load(matcher) if matcher == "lightglue" else with_random_weights(matcher)
    features = replace(oma.SIFT().extract(crops[0]), checkpoint=extractor)
    works = "lightglue.disk with disk.depth.*lightglue.superpoint with superpoint.magicleap"
    with pytest.raises(oma.InputError, match=f"descriptors of {extractor.rpartition('+')[2]}.*{works}"):
        model.match(features, features)


@pytest.mark.pitfall(25)
def test_a_wrong_pairing_stops_a_job_before_it_extracts(cli, rendered, tmp_path):
    code, _, error = cli("reconstruct", rendered.images, "--out", tmp_path, "--extractor=sift", "--matcher=lightglue")
    assert code != 0
    assert "These pairings work" in error
    assert not list(tmp_path.glob("*.sqlite"))


def test_an_unknown_lightglue_checks_the_size_of_descriptors(crops):
    features = oma.SIFT().extract(crops[0])
    with pytest.raises(oma.InputError, match="takes descriptors of 64 numbers, and those of sift have 128"):
        LightGlue(pretrained=False, descriptor_size=64, lighter=True).match(features, features)


@pytest.mark.parametrize(
    ("extractor", "matcher"),
    [
        ("aliked.n16rot", "lightglue"),
        ("aliked.n32", "lightglue"),
        ("aliked.t16", "adalam"),
        ("disk", "lightglue"),
        ("xfeat", "lightglue"),
        ("lanet.oma-small+aliked", "lightglue"),
        ("aliked+lanet.oma-small", "nearest"),
    ],
)
def test_the_pose_of_a_real_pair(extractor, matcher, data, peer_weights):
    scene, names = data / "scenes" / "fountain-P11", ("0003.jpg", "0005.jpg")
    options = {"extractor": extractor, "matcher": matcher, "max_size": 384, "max_keypoints": 400, "refine": False}
    matches = oma.match(*(scene / "images" / name for name in names), weights=peer_weights, **options)
    truth = pycolmap.Reconstruction(scene / "truth")
    cameras = [truth.find_image_with_name(name).camera.calibration_matrix() for name in names]
    geometry = oma.verify(matches, *(K - [[0, 0, 0.5], [0, 0, 0.5], [0, 0, 0]] for K in cameras), threshold_px=3)
    assert geometry.num_inliers > max(70, 0.7 * len(matches))
    assert motion_error(geometry.cam1_from_cam0, motion(*map(model_poses(scene / "truth").get, names))) < 3


def test_reconstructing_with_lightglue_names_its_checkpoint_and_reuses_the_store(cli, rendered, peer_weights, tmp_path):
    def run(matcher):
        models = "--extractor", "xfeat", "--matcher", matcher, "--weights", peer_weights, "--max-keypoints", 300
        inputs = rendered.images, "--intrinsics", rendered.folder / "truth"
        code, output, error = cli("reconstruct", *inputs, "--out", tmp_path, *models, "--json")
        assert code == 0, error
        return json.loads(output)

    assert run("lightglue")["checkpoints"]["matcher"]["name"] == "lightglue.xfeat"
    assert auc5(model_poses(tmp_path / "sparse" / "0"), rendered.poses) > 85
    assert run("lightglue.xfeat")["computed"] == {"images": 0, "pairs": 0}
    assert run("adalam")["computed"] == {"images": 0, "pairs": 15}


def test_an_image_matcher_runs_in_the_pipeline(crops):
    matcher = with_random_weights("loftr")
    matches = oma.match(*crops, matcher=matcher, refine=False, max_size=128)
    assert len(matches) > 5
    torch.testing.assert_close(matches.tensors(), matcher.match(*crops, max_size=128).tensors())

"""What every registered model promises. Checkpoints that need a download take part with random weights."""

from dataclasses import replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional as F

import oma_features as oma
from oma_features.zoo.registry import describe_models, model_class
from tests.helpers import ROOT
from tests.random_weights import with_random_weights
from tests.tiny_backbones import write_backbone

RECORDS = {record["name"]: record for record in describe_models()}
# Those that work offline, and of the others one for each architecture.
DISTINCT = sorted(
    {
        name if record["offline"] else (name.partition(".")[0], str(record["config"])): name
        for name, record in reversed(RECORDS.items())
        if record["kind"] not in ("segmenter", "dense matcher")  # See test_masks.py, test_dense.py and test_ufm.py.
    }.values()
)
EXTRACTORS, DESCRIPTORS, MATCHERS, IMAGE_MATCHERS = (
    [name for name in DISTINCT if RECORDS[name]["kind"] == kind]
    for kind in ("extractor", "descriptor", "matcher", "image matcher")
)
COMPOSED = ["sift+lanet.oma-small", "lanet.oma-small+sift"]
TRAINED = [name for name in EXTRACTORS if RECORDS[name]["offline"]]
GENERAL_MATCHERS = [name for name in MATCHERS if RECORDS[name]["offline"] and "fits" not in RECORDS[name]["config"]]
DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available(), *["mps"] * torch.backends.mps.is_available()]
BACKBONES = TemporaryDirectory()


@cache
def build(name):
    if name in DESCRIPTORS and "backbone" in (config := RECORDS[name]["config"]):
        folder = write_backbone(config["backbone"], Path(BACKBONES.name, name))
        options = config | {"backbone": folder, "grid": 8, "pretrained": "backbone" if config["rank"] else True}
        return model_class(name.partition(".")[0])(**options).eval()
    if name in COMPOSED or RECORDS[name]["offline"]:
        return oma.load(name)
    return with_random_weights(name)


@pytest.fixture(params=EXTRACTORS + COMPOSED)
def extractor(request):
    return build(request.param)


@pytest.fixture
def small(image):
    return image[80:211, 100:297]  # 197×131: no multiple of any stride.


def assert_well_formed(features, size):
    count = len(features)
    assert features.image_size == size
    assert features.keypoints.shape == (count, 2)
    assert features.scores.shape == features.descriptors.shape[:1] == (count,)
    assert features.descriptors.shape[1] >= 64
    assert {tensor.dtype for tensor in features.tensors().values()} == {torch.float32}
    assert ((features.keypoints >= 0) & (features.keypoints <= torch.tensor(size) - 1)).all()
    assert (features.scores.diff() <= 0).all()
    torch.testing.assert_close(features.descriptors.norm(dim=1), torch.ones(count))


def test_every_kind_has_a_contract():
    assert set(DISTINCT) == {*EXTRACTORS, *DESCRIPTORS, *MATCHERS, *IMAGE_MATCHERS}


@pytest.mark.pitfall(22, 24)
@pytest.mark.parametrize("name", RECORDS)
def test_records_are_complete(name):
    record, family = RECORDS[name], name.partition(".")[0]
    assert all(record[field] for field in ("licence", "citation", "trained_by"))
    assert record["revision"] is None or record["revision"] in record["sources"][0]
    assert len(record["sha256"] or "0" * 64) == 64
    assert len(record["git_blob"] or "0" * 40) == 40
    assert record["offline"] or all(source.startswith(("https://", "hf://")) for source in record["sources"])
    (card,) = ROOT.glob(f"*/{family}/README.md")
    assert f"`{name}`" in card.read_text()


@pytest.mark.pitfall(23)
@pytest.mark.parametrize("name", DISTINCT)
def test_a_saved_model_loads_back(name, tmp_path):
    model = build(name)
    loaded = oma.load(model.save_pretrained(tmp_path))
    assert (type(loaded), loaded.fingerprint(), repr(loaded)) == (type(model), model.fingerprint(), repr(model))
    assert not model.training
    assert not loaded.training


@pytest.mark.pitfall(4)
@pytest.mark.parametrize(
    ("size", "max_size"), [((1, 1), 90), ((7, 3), 90), ((2, 150), 90), ((33, 17), 1024), ((197, 131), 90)]
)
def test_any_size_gives_points_inside_the_image(extractor, small, size, max_size):
    features = extractor.extract(cv2.resize(small, size), max_size=max_size)
    assert_well_formed(features, size)
    assert len(features) > 10 or size != (197, 131)


@pytest.mark.parametrize("name", TRAINED + COMPOSED)
def test_every_form_of_an_image_gives_the_same(name, small, tmp_path):
    extractor = build(name)
    Image.fromarray(small).save(tmp_path / "a.png")
    expected, tensor = extractor.extract(small), torch.tensor(small).permute(2, 0, 1)
    for form in (tmp_path / "a.png", str(tmp_path / "a.png"), Image.fromarray(small), tensor, tensor / 255):
        torch.testing.assert_close(extractor.extract(form).tensors(), expected.tensors())


def test_extracting_is_detecting_then_describing(extractor, small):
    keypoints = extractor.detect(small, max_keypoints=40, max_size=150)
    expected = extractor.extract(small, max_keypoints=40, max_size=150)
    assert len(keypoints) == 40
    torch.testing.assert_close(extractor.describe(small, keypoints, max_size=150).tensors(), expected.tensors())
    plain = extractor.describe(small, np.array([[0, 0], [196, 130], [50.5, 60.25]]))
    assert_well_formed(plain, (197, 131))


@pytest.mark.pitfall(4)
@pytest.mark.parametrize("name", DESCRIPTORS)
def test_descriptors_take_any_size_and_any_number_of_points(name, small):
    for size, count in [((1, 1), 1), ((2, 150), 0), ((197, 131), 5)]:
        xy = torch.linspace(0, 1, count)[:, None] * (torch.tensor(size) - 1)
        features = build(name).describe(cv2.resize(small, size), xy, max_size=90)
        assert_well_formed(features, size)
        assert torch.equal(features.keypoints, xy)
        assert features.checkpoint == build(name).checkpoint.name


@pytest.mark.parametrize("name", DESCRIPTORS)
def test_descriptors_join_a_detector(name, small):
    keypoints = build("sift").detect(small, max_keypoints=20)
    joined = oma.Compose(build("sift"), build(name)).extract(small, max_keypoints=20)
    torch.testing.assert_close(joined.tensors(), build(name).describe(small, keypoints).tensors())


@pytest.mark.parametrize("name", [DESCRIPTORS[0], "sift", COMPOSED[0]])
def test_a_dense_map_holds_the_descriptors_of_its_cells_middles(name, small):
    dense = build(name).dense(small[:120, :180], step=10, max_size=90)
    expected = build(name).describe(small[:120, :180], np.array([[4.5, 4.5], [174.5, 34.5]]), max_size=90)
    assert dense.shape[1:] == (12, 18)
    torch.testing.assert_close(dense[:, [0, 3], [0, 17]].T, expected.descriptors, atol=0.01, rtol=0)


@pytest.mark.pitfall(16)
def test_the_mask_acts_before_the_cut(extractor, small):
    mask = np.zeros((131, 197), bool)
    mask[:, 101:] = True
    features = extractor.extract(small, mask, max_keypoints=25, max_size=160)
    assert len(features) == 25
    assert (features.keypoints[:, 0] >= 100.5).all()
    with pytest.raises(oma.InputError, match="is 197×130 but its image is 197×131"):
        extractor.extract(small, mask[1:])


@pytest.mark.pitfall(5)
def test_nothing_found_is_well_shaped(extractor, small):
    for features in (
        extractor.extract(np.full_like(small, 20)),
        extractor.extract(small, np.zeros((131, 197))),
        extractor.extract(small, max_keypoints=0),
        extractor.describe(small, np.empty((0, 2))),
    ):
        assert len(features) == 0
        assert_well_formed(features, (197, 131))


@pytest.mark.pitfall(6)
@torch.no_grad()
def test_a_batch_equals_one_by_one(extractor, small):
    images = torch.tensor(np.stack([small, np.zeros_like(small), small[::-1]])).permute(0, 3, 1, 2) / 255
    masks = torch.ones(3, 131, 197, dtype=torch.bool)
    masks[2, 40:] = False
    batch = extractor(images, masks)
    assert len(batch[0]) > len(batch[2]) > len(batch[1]) == 0
    for together, image, mask in zip(batch, images, masks, strict=True):
        alone = extractor(image[None], mask[None])[0]
        assert len(alone) == len(together)
        if len(alone):  # Scores that tie may come in either order, or win in place of a neighbour.
            own, others = (torch.cat([f.keypoints, f.scores[:, None], f.descriptors], 1) for f in (alone, together))
            nearest = others[torch.cdist(own.double(), others.double()).argmin(1)]
            assert ((own - nearest).abs().amax(1) < 1e-3).float().mean() >= 0.999


@pytest.mark.pitfall(3)
def test_sift_has_no_fraction_of_a_pixel_bias(image):
    """A point found in a picture turned upside down is the same point. An offset b would show as 2b."""
    pictures = image[:299, :395], image[:299, :395][::-1, ::-1]
    upright, turned = (oma.SIFT().detect(picture, max_keypoints=1000).keypoints for picture in pictures)
    offsets = upright[:, None] - (torch.tensor([394, 298]) - turned)
    close = offsets[offsets.norm(dim=2) < 1.5]
    assert len(close) > 100
    assert close.mean(0).abs().max() < 0.05


@pytest.mark.pitfall(3, 4)
@pytest.mark.parametrize("name", TRAINED)
def test_points_map_back_from_the_working_size(name, image):
    large = image.repeat(3, 0).repeat(3, 1)
    found, expected = build(name).extract(large, max_size=400), build(name).extract(image)
    torch.testing.assert_close(found.keypoints[:200], 3 * expected.keypoints[:200] + 1)


@pytest.mark.pitfall(3)
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("matcher", GENERAL_MATCHERS)
@pytest.mark.parametrize("name", TRAINED + COMPOSED)
def test_matches_follow_a_known_warp(name, matcher, device, image):
    warp = cv2.getRotationMatrix2D((200, 150), 6, 0.93)
    model, warped = oma.load(name, device), cv2.warpAffine(image, warp, (400, 304), flags=cv2.INTER_CUBIC)
    features = model.extract(image), model.extract(warped)
    matches = oma.load(matcher, device).match(*features).to("cpu")
    errors = matches.keypoints0.numpy() @ warp[:, :2].T + warp[:, 2] - matches.keypoints1.numpy()
    assert len(matches) > 200
    assert (np.linalg.norm(errors, axis=1) < 3).mean() > 0.85
    assert np.abs(np.median(errors, 0)).max() < 0.1
    for side, xy in enumerate((matches.keypoints0, matches.keypoints1)):
        assert torch.equal(features[side].keypoints.cpu()[matches.indices[:, side]], xy)
        assert len(matches.indices[:, side].unique()) == len(matches)


@pytest.mark.pitfall(5, 25)
@pytest.mark.parametrize("name", MATCHERS)
def test_matchers_take_few_keypoints_and_refuse_mixed_descriptors(name, small):
    config = RECORDS[name]["config"]
    descriptors = F.normalize(torch.randn(5, config.get("descriptor_size", 128), generator=torch.manual_seed(0)))
    features = build("sift").extract(small, max_keypoints=5)
    features = replace(features, descriptors=descriptors, checkpoint=config.get("fits", ["any"])[0], weights_hash="")
    for count0, count1 in [(0, 0), (0, 5), (5, 0), (1, 1), (1, 5), (5, 1)]:
        matches = build(name).match(features[:count0], features[:count1])
        assert matches.keypoints0.shape == matches.keypoints1.shape == matches.indices.shape == (len(matches.scores), 2)
        assert len(matches) == min(count0, count1) if name == "nearest" else len(matches) <= min(count0, count1)
    with pytest.raises(oma.InputError, match=f"{features.checkpoint} cannot be matched with those of sift"):
        build(name).match(features, build("sift").extract(small))


@pytest.mark.pitfall(4)
@pytest.mark.parametrize("name", IMAGE_MATCHERS)
def test_image_matchers_take_any_two_sizes(name, small):
    for size in [(1, 1), (2, 150), (101, 150)]:
        matches = build(name).match(small, cv2.resize(small, size), max_size=128)
        assert (matches.image_size0, matches.image_size1) == ((197, 131), size)
        for xy, limit in [(matches.keypoints0, (197, 131)), (matches.keypoints1, size)]:
            assert (xy.shape, xy.dtype) == ((len(matches.scores), 2), torch.float32)
            assert ((xy >= 0) & (xy <= torch.tensor(limit) - 1)).all()


@pytest.mark.pitfall(16)
@pytest.mark.parametrize("name", IMAGE_MATCHERS)
def test_image_matchers_keep_both_ends_inside_the_masks(name, small):
    matches, masks = build(name).match(small, small), torch.ones(2, 131, 197, dtype=torch.bool)
    for mask, xy in zip(masks, (matches.keypoints0[0], matches.keypoints1[-1]), strict=True):
        mask[tuple(xy.round().long().flip(0))] = False
    assert len(matches) > 2
    torch.testing.assert_close(build(name).match(small, small, *masks).tensors(), matches[1:-1].tensors())
    assert build(name).match(np.zeros_like(small), np.zeros_like(small)).keypoints1.shape == (0, 2)

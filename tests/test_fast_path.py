import copy
import pickle

import cv2
import pytest
import torch
from torch.nn import functional as F

import oma_features as oma
from oma_features.core.devices import using_threads
from oma_features.zoo import fast
from oma_features.zoo.layers import PointConv
from tests.helpers import OWN_EXTRACTORS, run_python


@torch.no_grad()
def test_a_convolution_at_points_equals_the_dense_one_even_past_the_edge():
    torch.manual_seed(0)
    layer, maps, xy = PointConv(5, 7, dilation=2).eval(), torch.randn(2, 5, 9, 12), torch.rand(2, 300, 2) * 16 - 2
    layer.norm.bias.normal_()
    dense = layer.norm(layer.conv(maps).flatten(2)).unflatten(2, (9, 12))
    expected = F.grid_sample(dense, (2 * xy / torch.tensor([11, 8]) - 1)[:, None], align_corners=True)[:, :, 0].mT
    torch.testing.assert_close(layer(maps, xy), expected, atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", OWN_EXTRACTORS)
def test_bfloat16_finds_what_float32_does(name, image):
    exact, quick = (oma.load(name, precision=p).extract(image, max_keypoints=500) for p in ("float32", "bfloat16"))
    distance, nearest = torch.cdist(quick.keypoints.double(), exact.keypoints.double()).min(1)
    assert quick.keypoints.dtype == quick.descriptors.dtype == torch.float32
    assert 0 < distance.median() < 0.05
    assert (distance < 0.3).float().mean() > 0.9
    assert (quick.descriptors * exact.descriptors[nearest]).sum(1).median() > 0.999


@pytest.mark.parametrize("height", [16, 33, 50, 67])
@torch.no_grad()
def test_strips_leave_no_seams(monkeypatch, height):
    monkeypatch.setattr(fast, "STRIP_PIXELS", 1)
    model, images = oma.load("lanet.oma-small", precision="float32"), torch.rand(2, 3, height, 40)
    torch.testing.assert_close(model.accelerated().stages(images), model.stages(images), atol=1e-3, rtol=0)


def test_a_cpu_without_bfloat16_gets_float32():
    code = "import oma_features as oma; print(oma.LANet().compute_dtype)"
    assert run_python(code, ONEDNN_MAX_CPU_ISA="AVX2").stdout.strip() == "torch.float32"


def shift_in_place(model):
    with torch.no_grad():
        model.stages[1][0].norm.bias += 0.3


def shift_unseen(model):
    model.stages[1][0].norm.bias.data += 0.3


def shift_by_loading(model):
    state = copy.deepcopy(model.state_dict())
    state["stages.1.0.norm.bias"] += 0.3
    model.load_state_dict(state)


def shift_while_training(model):
    model.train().stages[1][0].norm.bias.data += 0.3
    model.eval()


def shift_by_rounding(model):
    model.to(torch.bfloat16).to(torch.float32)


@pytest.mark.parametrize(
    "change", [shift_in_place, shift_unseen, shift_by_loading, shift_while_training, shift_by_rounding]
)
def test_the_fused_copy_follows_the_weights(image, change):
    model = oma.load("lanet.oma-small", precision="float32")
    before, fingerprint = model.extract(image), model.fingerprint()
    assert model.accelerated() is model.accelerated()
    change(model)
    after, plain = model.extract(image), model(torch.tensor(image).permute(2, 0, 1)[None] / 255)[0]
    assert (after.scores[:100] - before.scores[:100]).abs().max() > 1e-4
    torch.testing.assert_close(after.scores[:100], plain.scores[:100], atol=2e-5, rtol=0)
    assert model.fingerprint() != fingerprint


def test_extracting_leaves_the_model_as_it_was(image):
    with torch.inference_mode():
        model = oma.load("lanet.oma-small").train()
        fingerprint, size = model.fingerprint(), len(pickle.dumps(model))
        model.extract(image)
    assert model.training
    assert (model.fingerprint(), len(pickle.dumps(model))) == (fingerprint, size)
    assert any(isinstance(part, fast.FusedBlock) for part in model.accelerated().modules())


@pytest.mark.parametrize("name", OWN_EXTRACTORS)
def test_gradients_reach_every_weight_and_the_image(name, image):
    model, images = oma.load(name), (torch.tensor(image).permute(2, 0, 1)[None] / 255).requires_grad_()
    features = model(images, max_keypoints=50)[0]
    (features.keypoints.sum() + features.scores.sum() + features.descriptors[:, 0].sum()).backward()
    assert all(tensor.grad.abs().sum() > 0 for tensor in (images, *model.parameters()))


@torch.no_grad()
def test_a_batch_without_gradients_takes_the_fast_path_unless_it_is_watched(image):
    model, pictures = oma.load("lanet.oma-small"), [image, image[::-1].copy(), 255 - image]
    images = torch.stack([torch.tensor(each).permute(2, 0, 1) for each in pictures]) / 255
    for found, picture in zip(model(images), pictures, strict=True):
        assert torch.cdist(found.keypoints[:50], model.extract(picture).keypoints).amin(1).median() < 0.05
    assert model.for_batch(images) is model.accelerated()
    calls = []
    model.stages[0][0].register_forward_hook(lambda *_: calls.append(1))
    model(images)
    assert calls == [1]


@pytest.mark.parametrize("change", [shift_in_place, shift_unseen, shift_by_loading, shift_while_training])
def test_the_remembered_hash_follows_the_weights(change):
    model = oma.load("lanet.oma-small")
    before = model.weights_hash()
    change(model)
    assert before != model.weights_hash() == copy.deepcopy(model).weights_hash()


def test_the_constructor_loads_the_default_or_nothing():
    assert "lanet.oma, trained by oma_features" in repr(oma.LANet())
    assert oma.LANet(architecture="small-wide").checkpoint.name == "lanet.oma-small"
    assert oma.LANet(pretrained=False).checkpoint.name == "lanet.untrained"
    with pytest.raises(TypeError):
        oma.LANet(supression_px=2)


def test_changed_attributes_reach_the_fast_path_the_fingerprint_and_the_file(image, tmp_path):
    model = oma.SuperPoint()
    fingerprint, refined = model.fingerprint(), model.detect(image).keypoints
    model.subpixel = False
    assert refined.frac().any()
    assert not model.detect(image).keypoints.frac().any()
    assert fingerprint != model.fingerprint() == oma.load(model.save_pretrained(tmp_path)).fingerprint()


def test_overlapping_calls_leave_the_thread_counts_as_they_were():
    before, first, second = cv2.getNumThreads(), using_threads(5), using_threads(7)
    first.__enter__(), second.__enter__()
    first.__exit__(None, None, None), second.__exit__(None, None, None)
    assert cv2.getNumThreads() == before

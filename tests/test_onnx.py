"""Exported extractors in ONNX Runtime. An export takes many seconds, so OMA_ALL_ONNX=1 must ask for most of them."""

import json
import os
import sys

import cv2
import numpy as np
import onnx
import pytest
import torch

import oma_features as oma
from oma_features.interop.graph import Graph
from tests.helpers import ROOT
from tests.random_weights import with_random_weights

OTHERS = ["kp2d", "unsuperpoint", "superpoint.rpautrat+lanet.oma-small", "aliked.t16", "disk", "xfeat", "dedode.b"]
RANDOM = ("superpoint.rpautrat", "superpoint.jau-coco", "dedode.b")


def build(name, weights=None):
    if "+" in name:
        return oma.Compose(*(build(part) for part in name.split("+")))
    model = with_random_weights(name) if name in RANDOM else oma.load(name, weights=weights)
    model.config["precision"] = "float32"
    return model


@pytest.fixture
def session(monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    return lambda path: onnxruntime.InferenceSession(path, options)


def as_input(pixels):
    return (pixels.transpose(2, 0, 1)[None] / 255).astype(np.float32)


def assert_same(outputs, expected):
    xy, scores, descriptors = (np.asarray(each) for each in outputs)
    assert descriptors.shape == expected.descriptors.shape
    assert (np.diff(scores) <= 0).all()
    if len(xy):  # Scores that all but tie may come in either order.
        rows = np.abs(expected.keypoints.numpy()[:, None] - xy).max(2).argmin(1)
        np.testing.assert_allclose(xy[rows], expected.keypoints, atol=1e-3, rtol=0)
        logits = expected.checkpoint.startswith("disk")  # Its scores reach 100, and their rounding errors with them.
        np.testing.assert_allclose(scores[rows], expected.scores, atol=2e-3 if logits else 1e-4, rtol=0)
        np.testing.assert_allclose(descriptors[rows], expected.descriptors, atol=1e-4, rtol=0)


def test_the_command_exports_lanet_with_a_mask(image, session, tmp_path, cli):
    out = tmp_path / "new" / "a.onnx"
    code, stdout, error = cli(
        "export", "onnx", "lanet.oma-small", "--out", out, "--mask", "--max-keypoints", 500, "--json"
    )
    assert (code, error) == (0, "")
    assert json.loads(stdout)["checkpoint"] == "lanet.oma-small"
    assert str(ROOT).encode() not in out.read_bytes()
    onnx.checker.check_model(out, full_check=True)
    run, model, counts = session(out).run, build("lanet.oma-small"), []
    for pixels in (image, cv2.resize(image, (131, 197)), image[100:123, 100:190], image[:1, :1], 0 * image):
        mask = np.ones(pixels.shape[:2], bool)
        mask[40:90, 30:] = False
        outputs = run(None, {"image": as_input(pixels), "mask": mask[None, None]})
        assert_same(outputs, model.extract(pixels, mask, 500))
        counts.append(len(outputs[0]))
    assert 500 == counts[0] > counts[1] > counts[2] > counts[3] == counts[4] == 0


@pytest.mark.parametrize("name", ["superpoint", *OTHERS * bool(os.environ.get("OMA_ALL_ONNX"))])
def test_onnx_runtime_gives_our_features_at_other_sizes(name, image, session, tmp_path, peer_weights):
    model = build(name, peer_weights)
    before = model.fingerprint()
    run = session(oma.export_onnx(model, tmp_path / "a.onnx", max_keypoints=100)["out"]).run
    for pixels in (image[80:211, 100:297], image[70:230, 130:226], 0 * image[:40, :40]):
        expected = model.extract(pixels, max_keypoints=100)
        assert len(expected) > 20 or not pixels.any()
        assert_same(run(None, {"image": as_input(pixels)}), expected)
    assert model.fingerprint() == before


@pytest.mark.parametrize("name", ["superpoint.jau-coco", "superpoint.rpautrat+sift", "aliked.t16", "kp2d"])
@torch.no_grad()
def test_the_graph_itself_is_extract(name, image, peer_weights):
    model, pixels = build(name, peer_weights), image[100:191, 140:263]
    if name == "kp2d":
        model.suppression_px = 11.0  # Long chains of points that suppress each other.
    expected = model.extract(pixels, max_keypoints=100)
    assert len(expected) > 20
    assert_same(Graph(model, 100)(torch.from_numpy(as_input(pixels))), expected)


def test_what_cannot_be_done_is_refused_before_any_work(tmp_path, monkeypatch):
    onnx.save(onnx.helper.make_model(onnx.helper.make_graph([], "theirs", [], [])), tmp_path / "theirs.onnx")
    (tmp_path / "text.onnx").write_text("notes")
    for name, out, message in [
        ("sift", "a.onnx", "not one convolutional"),
        ("nearest", "a.onnx", "not one convolutional"),
        ("sift+lanet.oma-small", "a.onnx", "not one convolutional"),
        ("sift,lanet.oma-small", "a.onnx", "not one convolutional"),
        ("lanet", "a.pth", "end its name in .onnx"),
        ("lanet", "theirs.onnx", "did not write"),
        ("lanet", "text.onnx", "did not write"),
    ]:
        with pytest.raises(oma.InputError, match=message):
            oma.export_onnx(name, tmp_path / out)
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(oma.OmaError, match=r"pip install 'oma_features\[onnx\]'"):
        oma.export_onnx("lanet", tmp_path / "a.onnx")

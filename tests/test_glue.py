"""The trained matcher of our own extractors: what it is bound to, what it adds, its recipe and its export."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import oma_features as oma
from oma_features.geometry.absolute import lift, project
from oma_features.training import glue, towns
from oma_features.training.recipes import read_recipe
from oma_features.zoo.fast import in_float32
from tests.helpers import SIZE, K


@pytest.fixture(scope="module")
def features(rendered):
    """Two views 56° apart."""
    return [oma.load("lanet.oma-small").extract(rendered.paths[i]) for i in (0, 4)]


@pytest.mark.parametrize("name", oma.list_models("glue"))
def test_each_checkpoint_is_bound_to_the_shipped_extractor(name, image):
    config = oma.load(name).config
    extractor = oma.load(config["fits"][0], precision="float32", suppression_px=2.0)
    assert extractor.weights_hash() == extractor.extract(image).weights_hash == config["fits_hash"]
    assert oma.GlueMatcher().paired_with("renamed", config["fits_hash"]).checkpoint.name == name


@pytest.mark.parametrize(
    ("extractor", "precision"),
    [("lanet.oma-small", "auto"), ("lanet.oma-small", "float32"), ("lanet", "auto"), ("kp2d", "auto")],
)
def test_it_finds_more_true_matches_than_nearest_and_fewer_false_ones(rendered, extractor, precision):
    features = [oma.load(extractor).extract(rendered.paths[i]) for i in (0, 4)]
    poses = rendered.poses["0.png"], rendered.poses["4.png"]
    depth = rendered.renderer.depth(K, poses[0], SIZE).clip(max=100)

    def right(matches):
        xy = matches.keypoints0.numpy()
        there = project(lift(xy, depth[tuple(np.rint(xy).astype(int).T[::-1])], K, poses[0]), K, poses[1])
        return np.linalg.norm(there - matches.keypoints1.numpy(), axis=1) < 3

    ours, plain = (
        right(m.match(*features)) for m in (oma.GlueMatcher(precision=precision), oma.NearestMatcher(ratio=1))
    )
    assert ours.sum() > 1.1 * plain.sum() > 30
    assert ours.mean() > plain.mean() + 0.1


@pytest.mark.pitfall(25)
def test_other_weights_are_refused_even_under_the_same_name(features, rendered, tmp_path):
    model = oma.load("lanet.oma-small")
    with torch.no_grad():
        model.describers[0].conv.weight *= 1.1
    changed = model.extract(rendered.paths[0])
    assert changed.checkpoint == "lanet.oma-small"
    for pair in [(changed, features[1]), (features[0], changed), [oma.SIFT().extract(rendered.paths[0])] * 2]:
        with pytest.raises(oma.InputError, match=r"was not trained for .* glue\.oma-small with lanet\.oma-small"):
            oma.load("glue").match(*pair)
    with pytest.raises(oma.InputError, match="was not trained for"):
        oma.reconstruct(rendered.images, tmp_path, extractor=model, matcher="glue")


def test_the_hash_travels_through_files_and_composed_extractors(rendered, tmp_path):
    oma.extract_folder(rendered.images, tmp_path / "features.h5", extractor="sift+lanet.oma-small", max_keypoints=300)
    stored = oma.read_features(tmp_path / "features.h5")
    assert stored["0.png"].weights_hash == oma.load("lanet.oma-small").weights_hash()
    assert len(oma.load("glue").match(stored["0.png"], stored["1.png"])) > 50


def test_only_the_best_keypoints_take_part_past_the_limit(features, monkeypatch):
    monkeypatch.setattr("oma_features.matchers.glue.MAX_KEYPOINTS", 300)
    doubles = [replace(each, keypoints=each.keypoints.double()) for each in features]
    assert 250 < oma.load("glue").match(*doubles).indices.max() < 300


def test_float32_reaches_the_checkpoint_that_is_picked():
    (quick := oma.load("glue")).paired_with("lanet.oma-small")
    assert in_float32(quick).paired_with("lanet.oma-small").config["precision"] == "float32"


def test_the_pipeline_takes_it(rendered, tmp_path):
    scene = oma.reconstruct(rendered.images, tmp_path, intrinsics=K, matcher="glue", max_keypoints=400)
    assert (len(scene.poses), scene.summary["settings"]["matcher"]) == (6, "glue.oma-small")


def test_labels_follow_the_points_and_not_what_hides_them():
    xy = np.float32([[10, 10], [100, 50], [200, 80], [300, 300]])

    def view(shift, points):
        projection = np.float32([[1, 0, 0, shift], [0, 1, 0, 0], [0, 0, 1, 0]])
        seen = points @ projection.T
        return {"xy": seen[:, :2] / seen[:, 2:], "descriptors": np.eye(4), "points": points, "projection": projection}

    first = np.column_stack([xy, np.ones((4, 2))]).astype(np.float32)
    # The same point, one 4 px off, a nearer one on the same ray of the second view, and one elsewhere.
    second = np.float32([first[0], first[1] + [4, 0, 0, 0], [(200 + 50) / 2 - 50, 40, 0.5, 1], [400, 9, 1, 1]])[::-1]
    partners = glue.labelled([view(0, first), view(50, second)], 4, np.random.default_rng(0))[2]
    assert partners.tolist() == [
        [3, glue.UNSURE, glue.UNMATCHED, glue.UNMATCHED],
        [glue.UNMATCHED] * 2 + [glue.UNSURE, 0],
    ]


def test_one_recipe_trains_it_for_any_extractor(rendered, tmp_path, monkeypatch):
    for module, name, value in [(towns, "SPOTS", 1), (towns, "SIZE", (160, 120)), (glue, "SIZE", (160, 120))]:
        monkeypatch.setattr(module, name, value)
    monkeypatch.setattr(glue, "SIDE", 160)
    monkeypatch.setattr(glue, "HELD_BACK_TOWNS", 1)
    recipe = read_recipe("glue")
    data = recipe.data | {"towns": 1, "planes": 2, "counts": [96], "rendered": 0.3}
    recipe = replace(recipe, data=data, steps=40, validate_every=20, validation_batches=2, warmup_steps=5)
    run = oma.train(recipe, rendered.images, tmp_path, extractor="sift")
    assert run.history[-1]["held_back"] > run.history[0]["held_back"] + 0.01
    assert {path.stem.split("-")[0] for path in tmp_path.glob("features/*/*")} == {"town", "photo"}
    found = [oma.SIFT().extract(path) for path in rendered.paths[:2]]
    assert len(oma.load(tmp_path).match(*found)) > 30
    with pytest.raises(oma.InputError, match="leave out --extractor"):
        oma.train("lanet.oma-small", rendered.images, tmp_path / "other", extractor="sift")


def test_onnx_runtime_gives_the_same_matches(features, tmp_path, monkeypatch):
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    model = oma.load("glue.oma-small", precision="float32")
    session = onnxruntime.InferenceSession(oma.export_onnx(model, tmp_path / "glue.onnx")["out"])
    for pair in (features, [features[0][:1], features[1][:300]]):
        inputs = {}
        for side, each in enumerate(pair):
            inputs |= {f"keypoints{side}": each.keypoints.numpy(), f"descriptors{side}": each.descriptors.numpy()}
            inputs[f"image_size{side}"] = np.float32(each.image_size)
        (indices, scores), expected = session.run(None, inputs), model.match(*pair)
        assert indices.tolist() == expected.indices.tolist()
        np.testing.assert_allclose(scores, expected.scores, atol=1e-4)
    with pytest.raises(oma.InputError, match="one checkpoint of glue"):
        oma.export_onnx("glue", tmp_path / "glue.onnx")

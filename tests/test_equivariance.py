"""SmoothAP training, and `oma evaluate equivariance`."""

import json
import shutil
from dataclasses import replace

import av
import numpy as np
import pytest
import torch
import trimesh
from PIL import Image
from torch.nn import functional as F

import oma_features as oma
from oma_features.evaluation.posed_videos import PosedVideo
from oma_features.training.loop import Trainer, build_model
from oma_features.training.recipes import build, read_recipe
from oma_features.training.smooth_ap import smooth_ap
from oma_features.zoo.layers import read_points
from tests.helpers import SIZE, K, write_truth
from tests.stand_in import VECTORS
from tests.task_sets import put, write_bop
from tests.tiny_backbones import write_backbone

CPU = torch.device("cpu")


class Hue(oma.Descriptor):
    """Ideal for a plate that has another hue at every point."""

    family = "hue"

    def encode(self, images):
        return images

    def sample(self, encoding, points):
        return F.normalize(read_points(encoding, points.xy), dim=-1)


class Place(Hue):
    """Finds every point where it was."""

    def sample(self, encoding, points):
        return F.normalize(torch.cat([(points.xy / 90).sin(), (points.xy / 90).cos()], -1), dim=-1)


@pytest.fixture(scope="module")
def one_mesh(tmp_path_factory):
    write_bop(folder := tmp_path_factory.mktemp("can"))
    return folder / "models"


def tiny_recipe(name, key, folder):
    recipe = read_recipe(name)
    return replace(
        recipe,
        model=recipe.model | {"backbone": str(write_backbone(key, folder / "backbone")), "grid": 6},
        data=recipe.data | {"crops": [80], "made_up": 0.0},
        objective=recipe.objective | {"points": 128, "near": 0.02},
        batch_size=1,
        warmup_steps=1,
        learning_rate=5e-3,
        validation_batches=1,
    )


def test_smooth_ap_equals_the_authors_and_is_0_without_positives():
    expected = {name: torch.tensor(array) for name, array in np.load(VECTORS / "smoothap.npz").items()}
    descriptors = expected["desc1"].requires_grad_(), expected["desc2"]
    assert abs(smooth_ap(*descriptors, expected["xyz1"], expected["xyz2"]) - expected["loss"]) < 1e-6
    (loss := smooth_ap(*descriptors, expected["xyz1"], expected["xyz2"] + 5)).backward()
    assert loss == 0
    assert not descriptors[0].grad.any()


@pytest.mark.parametrize(
    ("name", "key"),
    [("dinov2.paper", "small"), *(("dinov2.oma", key) for key in ("small", "reg-giant", "mae", "clip", "deit"))],
)
def test_every_backbone_fits_a_pair_of_one_object(name, key, one_mesh, tmp_path):
    recipe = tiny_recipe(name, key, tmp_path)
    model, source = build_model(recipe, None, None, 0), build(recipe.data, folder=one_mesh)
    trainer = Trainer(recipe, model, source, build(recipe.objective), 0)
    batch = trainer.draw(np.random.default_rng(0), held_back=True)
    trainer.draw = lambda *_, **__: batch
    trainer.validate()
    for _ in range(20):
        trainer.take_step()
    trainer.validate()
    before, after = trainer.history
    assert after["held_back"] > 1.2 * before["held_back"]
    assert all(adapter.up.weight.any() for adapter in model.adapters)

    nothing = replace(batch, visible=0 * batch.visible, masks=0 * batch.masks)
    assert trainer.objective.losses(model, nothing, 0)["smooth_ap"] == trainer.objective.score(model, nothing) == 0


def test_a_run_loads_back_and_mistakes_are_named(one_mesh, tmp_path):
    recipe = tiny_recipe("dinov2.oma", "small", tmp_path)
    model = oma.load(oma.train(recipe, one_mesh, tmp_path / "run", steps=2, progress=False).folder)
    assert (model.config["rank"], model.config["grid"]) == (16, 6)
    for cause, change in {
        "no adapters to train": {"model": recipe.model | {"rank": 0}},
        "cannot train a lanet": {"model": {"family": "lanet", "architecture": "small"}},
        "positives are": {"objective": {"kind": "smooth-ap", "positives": "all"}},
        "far is above": {"objective": {"kind": "smooth-ap", "far": 0.001}},
    }.items():
        with pytest.raises(oma.InputError, match=cause):
            oma.train(replace(recipe, **change), one_mesh, tmp_path / "other", steps=1, progress=False)


def hues(side):
    x, y = np.meshgrid(*[np.linspace(20, 250, side)] * 2)
    return np.dstack([x, y, np.full_like(x, 130)]).astype(np.uint8)


def test_an_ideal_descriptor_scores_well_on_a_mesh_and_a_blind_one_badly(tmp_path):
    corners = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])
    visual = trimesh.visual.TextureVisuals(uv=0.01 + 0.98 * corners, image=Image.fromarray(hues(128)))
    trimesh.Trimesh(corners @ [[30, 0, 9], [0, 30, 0]], [[0, 1, 2], [0, 2, 3]], visual=visual).export(
        tmp_path / "a.glb"
    )
    ideal, blind = (
        oma.evaluate_equivariance(tmp_path, Hue(), views=3),
        oma.evaluate_equivariance(tmp_path / "a.glb", Place(), views=3),
    )
    assert (ideal["pairs"], list(blind["scenes"])) == (6, ["a.glb"])
    assert ideal["ape"] < 1
    assert ideal["pcdp0.05"] > 95
    assert blind["ape"] > 10
    assert blind["pcdp0.05"] < blind["pcdp0.1"] < blind["pcdp0.2"] < 70


@pytest.fixture
def sliding(tmp_path):
    """A plate 1 m away that moves 3 px a frame, for 45 frames. Its surface is its middle, and a hidden copy."""
    folder, poses = tmp_path / "videos" / "plate", {}
    put(folder / "intrinsics.txt", K)
    with av.open(folder / "video.mp4", "w") as file:
        stream = file.add_stream("libx264rgb", options={"crf": "0", "preset": "ultrafast"})
        stream.cctx.width, stream.cctx.height, stream.cctx.pix_fmt = *SIZE, "rgb24"
        for number in range(45):
            frame = np.zeros((*SIZE[::-1], 3), np.uint8)
            frame[84:212, 100 + 3 * number : 228 + 3 * number] = hues(128)
            file.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
            put(folder / f"masks/{number:06}.png", frame[..., 2])
            poses[f"{number:06}.jpg"] = np.column_stack([np.eye(3), [(3 * number - 40) / K[0, 0], 0, 1]])
        file.mux(stream.encode())
    write_truth(folder / "truth", poses)
    front = np.insert(np.mgrid[-0.08:0.08:40j, -0.08:0.08:40j].reshape(2, -1).T, 2, 0, 1)
    trimesh.PointCloud(np.vstack([front, 0.8 * front + [0, 0, 0.02]])).export(folder / "truth" / "surface.ply")
    return folder


def test_a_videos_error_is_in_short_sides_over_the_points_that_show(sliding, cli):
    assert oma.evaluate_equivariance(sliding, Hue())["ape"] < 0.3
    blind = oma.evaluate_equivariance(sliding.parent, Place())
    assert (blind["pairs"], blind["points"]) == (2, 2 * 1600 // 8)
    assert blind["ape"] == pytest.approx(100 * 18 / SIZE[1], abs=0.05)
    assert (blind["pcdp0.05"], blind["pcdp0.1"]) == (0, 100)
    scores = json.loads(cli("evaluate", "equivariance", sliding, "--descriptor", "lanet.oma-small", "--json")[1])
    assert list(scores["scenes"]["plate"]) == ["ape", "pcdp0.05", "pcdp0.1", "pcdp0.2"]


def test_what_a_set_lacks_is_named(sliding, tmp_path):
    with pytest.raises(oma.InputError, match=r"does not pose 000045\.jpg"):
        PosedVideo(sliding).pose(45)
    with pytest.raises(oma.InputError, match=r"Expected in .*nothing meshes"):
        oma.evaluate_equivariance(tmp_path / "nothing", Hue())
    with pytest.raises(oma.InputError, match="views must be"):
        oma.evaluate_equivariance(sliding, Hue(), views=1)
    for cause, damage in {
        "No two views of plate": lambda: put(sliding / "intrinsics.txt", K * [[1, 1, 9], [1, 1, 1], [1, 1, 1]]),
        r"000006\.png": (sliding / "masks" / "000006.png").unlink,
        "as a cloud": lambda: (sliding / "truth" / "surface.ply").write_text("ply"),
        "has no masks": lambda: shutil.rmtree(sliding / "masks"),
    }.items():
        damage()
        with pytest.raises(oma.InputError, match=cause):
            oma.evaluate_equivariance(sliding, Hue())

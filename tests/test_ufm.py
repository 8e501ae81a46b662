"""UFM's package is not on PyPI, so a stand-in with its documented calls checks our side of the adapter."""

import sys
from dataclasses import replace
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
import trimesh

import oma_features as oma
from oma_features.training.recipes import read_recipe


class StandIn(torch.nn.Module):
    """Says that the whole picture moves right by a tenth of its width."""

    inference_resolution = ((56, 42), (42, 56))
    encoder = SimpleNamespace(data_norm_type="dinov2")

    def __init__(self):
        super().__init__()
        self.logit, self.step = torch.nn.Parameter(torch.tensor(3.0)), torch.nn.Parameter(torch.tensor([0.1, 0]))
        self.seen = []

    @classmethod
    def from_pretrained(cls, repo):
        assert repo == "infinity1096/UFM-Refine"
        return cls()

    def forward(self, view1, view2):
        assert view1["img"].shape == view2["img"].shape
        assert (view1["symmetrized"], view1["data_norm_type"]) == (False, "dinov2")
        self.seen.append(view1["img"])
        count, _, height, width = view1["img"].shape
        return SimpleNamespace(
            flow=SimpleNamespace(flow_output=(self.step * width)[:, None, None].expand(count, 2, height, width)),
            covisibility=SimpleNamespace(logits=self.logit.expand(count, 1, height, width)),
        )


@pytest.fixture
def installed(monkeypatch):
    models, colours = ModuleType("ufm"), ModuleType("image_normalizations")
    models.UniFlowMatchClassificationRefinement = StandIn
    colours.IMAGE_NORMALIZATION_DICT = {
        "dinov2": SimpleNamespace(mean=torch.full((3,), 0.5), std=torch.full((3,), 0.25))
    }
    monkeypatch.setitem(sys.modules, "uniflowmatch.models.ufm", models)
    monkeypatch.setitem(sys.modules, "uniception.models.encoders.image_normalizations", colours)


def test_without_its_package_the_error_says_where_to_get_it():
    with pytest.raises(oma.WeightsError, match=r"github\.com/UniFlowMatch/UFM"):
        oma.load("ufm")


@pytest.mark.usefixtures("installed")
def test_its_flow_comes_back_in_the_pixels_of_each_image(image):
    model = oma.load("ufm")
    flow = model.flow(image, image[::2, ::2])
    y, x = np.indices((304, 400))
    expected = np.stack([(x + 0.5 + 40) / 2 - 0.5 - x, (y + 0.5) / 2 - 0.5 - y])
    np.testing.assert_allclose(flow.forward, expected, atol=1e-2)
    np.testing.assert_allclose(flow.certainty1, torch.tensor(3.0).sigmoid(), atol=1e-5)
    assert model.net.seen[0].shape == (1, 3, 42, 56)
    assert model.checkpoint.name == "ufm.refine"

    model.flow(image, image, np.hypot(x - 200, y - 150) < 100)
    assert model.net.seen[2][0, :, 0, 0].tolist() == pytest.approx([-2] * 3)  # The background is black.


@pytest.mark.usefixtures("installed")
def test_the_masked_fine_tuning_trains_it(tmp_path):
    trimesh.creation.box([1, 0.7, 0.5]).export(tmp_path / "box.ply")
    recipe = replace(read_recipe("ufm.finetune"), steps=12, learning_rate=0.1, warmup_steps=1, validation_batches=1)
    run = oma.train(replace(recipe, data=recipe.data | {"crops": [64]}), tmp_path, tmp_path / "run", start_from="ufm")
    state = torch.load(run.folder / "state.pt", weights_only=True)["model"]
    assert state["net.logit"] < 2.5  # Most pixels are not covisible.
    assert oma.load(run.folder).checkpoint.trained_by == "a user, from ufm.refine"

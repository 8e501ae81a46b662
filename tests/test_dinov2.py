"""The real small backbone, which is downloaded once, and tiny random ones of the other architectures."""

import copy
import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch

import oma_features as oma
from oma_features.zoo.backbones import STOCK, quiet_transformers
from oma_features.zoo.checkpoints import locate
from tests.stand_in import VECTORS, parity_images, seeded_tensor
from tests.tiny_backbones import TINY, write_backbone

EXPECTED = np.load(VECTORS / "dinov2_equivariant_small.npz")


@pytest.fixture(scope="module")
def authors_file(tmp_path_factory):
    """Stand-in adapters in a Lightning checkpoint. The small backbone is in the cache from here on."""
    try:
        locate(STOCK["small"])
    except oma.WeightsError as error:
        pytest.skip(str(error))
    layout = json.loads((VECTORS / "dinov2_equivariant_small.keys.json").read_text())
    state = {entry["name"]: seeded_tensor(layout["salt"], **entry) for entry in layout["keys"]}
    assert abs(sum(tensor.double().abs().sum() for tensor in state.values()) - layout["abs_sum"]) < 0.01
    conv = {name: state.pop(f"refine_conv.{name}") for name in ("weight", "bias")}
    lora = {name: torch.nn.Parameter(tensor) for name, tensor in state.items()}
    trainer = {"epoch": 9, "optimizer_states": [torch.optim.AdamW(lora.values()).state_dict()], "callbacks": {}}
    path = tmp_path_factory.mktemp("3dcorr") / "dinov2_small.ckpt"
    torch.save({"state_dict": {"refine_conv": conv}, **lora, **trainer}, path)
    return path


@pytest.mark.parametrize("resolution", [64, 128])
def test_descriptors_equal_the_authors(authors_file, resolution):
    model = oma.DINOv2.from_pretrained(authors_file, precision="float32", grid=resolution // 8)
    assert model.checkpoint.config == model.find_checkpoint("3dcorr-small").config
    # The authors' keypoints have the corner of the first pixel at (0, 0).
    found = model.describe(parity_images(), EXPECTED["keypoints"] - 0.5).descriptors
    np.testing.assert_allclose(found, EXPECTED[f"descriptors_res{resolution}"], atol=1e-4, rtol=0)
    if resolution == 128:
        x, y = EXPECTED["dense_pixels"].T
        np.testing.assert_allclose(model.dense(parity_images())[:, y, x].T, EXPECTED["dense_res128"], atol=1e-4, rtol=0)


def test_the_stock_backbone_equals_the_reference_and_bfloat16_stays_close(authors_file, capfd):
    exact, fast = (oma.load("dinov2.stock", grid=16, precision=precision) for precision in ("float32", "bfloat16"))
    assert capfd.readouterr() == ("", "")
    assert "dinov2.stock, trained by Meta" in repr(exact)
    row = exact.encode(parity_images()).maps[0, :, 5].T
    np.testing.assert_allclose(row, EXPECTED["backbone_row5_res128"], atol=1e-3, rtol=0)
    agreement = (exact.dense(parity_images(), 8) * fast.dense(parity_images(), 8)).sum(0)
    assert 0.99 < agreement.min() < 1 - 1e-6


@pytest.mark.pitfall(23)
def test_a_fetched_folder_works_offline(authors_file, offline, tmp_path, cli, monkeypatch):
    folder = tmp_path / "weights"
    (folder / "dinov2.3dcorr-small").mkdir(parents=True)
    shutil.copy(authors_file, folder / "dinov2.3dcorr-small")
    assert cli("fetch", "dinov2.3dcorr-small", "--to", folder)[1].split()[-1].endswith("dinov2.stock/model.safetensors")
    offline()
    with pytest.raises(oma.WeightsError, match=r"`oma fetch dinov2\.stock --to DIR`"):
        oma.DINOv2()
    assert oma.DINOv2(weights=folder).checkpoint.name == "dinov2.oma"
    assert oma.fetch("dinov2", to=folder)[-1] == folder / "dinov2.stock" / "model.safetensors"
    assert oma.DINOv2(rank=0, weights=folder).checkpoint.name == "dinov2.stock"
    named = oma.load("dinov2.3dcorr-small", weights=folder)
    assert oma.load(named.save_pretrained(tmp_path / "saved"), weights=folder).fingerprint() == named.fingerprint()
    monkeypatch.setenv("OMA_WEIGHTS", str(folder))
    assert oma.DINOv2.from_pretrained("facebook/dinov2-small").checkpoint.name == "dinov2.stock"


def test_only_the_name_of_an_authors_file_tells_its_backbone(authors_file, offline, tmp_path):
    offline()
    for name, message in {"dinov2_reg_small": "fetch dinov2.stock-reg-small", "clip": "timm's backbones"}.items():
        with pytest.raises(oma.WeightsError, match=message):
            oma.DINOv2.from_pretrained(shutil.copy(authors_file, tmp_path / f"{name}.ckpt"))


def test_a_detectors_keypoints_match_across_three_views_but_not_into_another_picture(authors_file, rendered):
    assert oma.load("lanet+dinov2").checkpoint.name == "lanet.oma+dinov2.oma"
    model = oma.Compose(oma.load("lanet.oma-small"), oma.load("dinov2", grid=28))
    first, middle, last = (model.extract(path, max_keypoints=400) for path in rendered.paths[:3])
    before, after = (oma.NearestMatcher(ratio=1).match(middle, other) for other in (first, last))
    rows = [each.indices[oma.verify(each, threshold_px=2).inliers, 0] for each in (before, after)]
    assert len(np.intersect1d(*rows)) > 20
    unrelated = oma.match(rendered.paths[0], VECTORS / "input.png", extractor=model)
    assert len(unrelated) < 3
    assert oma.verify(unrelated).num_inliers == 0


def test_adapters_train_and_are_saved_without_the_backbone(tmp_path):
    folder, images = write_backbone("small", tmp_path / "backbone"), parity_images()
    options = {"backbone": folder, "grid": 6, "precision": "float32"}
    model, stock = oma.DINOv2(pretrained="backbone", rank=2, **options).train(), oma.DINOv2(**options)
    torch.testing.assert_close(model.dense(images, 16), stock.dense(images, 16))
    untrained = copy.deepcopy(model)
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 0.01)
    for _ in range(2):
        model.sample(model.encode(images), oma.Points(torch.tensor([[[9.0, 9], [90, 60]]]))).prod(1).sum().backward()
        optimizer.step()
    saved = safetensors.torch.load_file(model.save_pretrained(tmp_path / "saved") / "model.safetensors")
    assert sum(tensor.numel() for tensor in saved.values()) == 16 * 2 * 64 + 64 * 64 * 9 + 64
    assert not any(torch.equal(saved[name], tensor) for name, tensor in untrained.state_dict().items())
    torch.testing.assert_close(oma.load(tmp_path / "saved").dense(images, 16), model.dense(images, 16))
    torch.testing.assert_close(untrained.dense(images, 16), stock.dense(images, 16))
    assert (model.dense(images, 16) - stock.dense(images, 16)).abs().max() > 0.01


@pytest.mark.parametrize("key", ["reg-giant", "mae", "clip", "deit"])
def test_each_token_lies_on_its_patch(key, tmp_path):
    model = oma.DINOv2.from_pretrained(write_backbone(key, tmp_path), grid=8, precision="float32")
    changed = parity_images()
    changed[..., 32:48, 80:96] = 1 - changed[..., 32:48, 80:96]
    agreement = (model.dense(parity_images(), 16) * model.dense(changed, 16)).sum(0)
    assert divmod(int(agreement.argmin()), 8) == (2, 5)


def test_the_picture_half_of_a_whole_clip_model_loads(tmp_path):
    from transformers import CLIPConfig, CLIPModel

    text = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    whole = CLIPModel(CLIPConfig(text_config=text, vision_config=TINY))
    with quiet_transformers():
        whole.save_pretrained(tmp_path)
    loaded = oma.DINOv2(backbone=tmp_path).backbone.net
    torch.testing.assert_close(loaded.state_dict(), whole.vision_model.state_dict())


def test_a_backbone_folder_is_checked_and_fingerprinted(tmp_path):
    first, second = (oma.DINOv2(backbone=write_backbone("small", tmp_path, seed)).fingerprint() for seed in (0, 1))
    assert first != second
    config = json.loads((tmp_path / "config.json").read_text())
    for change, message in [({"mlp_ratio": 2}, "does not fit"), ({"model_type": "bert"}, "holds a bert model")]:
        (tmp_path / "config.json").write_text(json.dumps(config | change))
        with pytest.raises(oma.WeightsError, match=message):
            oma.DINOv2(backbone=tmp_path)
    with pytest.raises(oma.WeightsError, match=r"Unknown backbone .*tiny: give one of small, base"):
        oma.DINOv2(backbone="tiny")


def test_the_default_has_a_third_less_error_than_stock_on_a_test_object(authors_file, data):
    video = data / "rendered" / "cracker_box_dynamic"
    stock, ours = (oma.evaluate_equivariance(video, oma.load(name, grid=28)) for name in ("dinov2.stock", "dinov2"))
    assert ours["ape"] < 2 / 3 * stock["ape"]

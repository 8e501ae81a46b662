"""Figures, what a notebook shows, and the guard against plotting over a picture."""

import json
import re
import runpy
import shutil
import sys
from dataclasses import replace
from io import BytesIO

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from PIL import Image

import oma_features as oma
from oma_features.core.types import Flow
from oma_features.viz.figures import Plot, check_plot_file, saved
from tests.helpers import ROOT, SIZE, write_truth


def test_a_keypoint_is_drawn_on_its_pixel():
    large = np.zeros((600, 2400), np.uint8)  # Shown shrunk.
    large[380:421, 1780:1821] = 255
    figure = oma.plot_keypoints(large, oma.keypoints_from_numpy([[1800, 400]], (2400, 600)))
    drawn = np.array(Image.open(BytesIO(figure._repr_png_())).convert("RGB"))
    x, y = np.rint(figure.axes[0].transData.transform([1800, 400]) * 80 / figure.dpi).astype(int)
    around = drawn[-y - 15 : -y + 15, x - 15 : x + 15].astype(int)
    square, dot = (np.argwhere(each).mean(0) for each in (around.min(2) > 200, np.ptp(around, axis=2) > 100))
    assert np.abs(square - dot).max() < 1.5  # matplotlib moves markers and images to whole pixels of the screen.
    assert figure.axes[0].images[0].get_extent() == [-0.5, 2399.5, 599.5, -0.5]
    with pytest.raises(oma.InputError, match="give their own image"):
        oma.plot_keypoints(large, oma.keypoints_from_numpy([], SIZE))


def test_inliers_are_apart(image):
    matches = oma.matches_from_numpy([[1, 2], [3, 4], [5, 6]], [[7, 8]] * 3, SIZE, SIZE)
    axes = oma.plot_matches(image, image, matches, np.array([True, False, True])).axes[0]
    drawn = {tuple(lines.get_color()[0]): len(lines.get_segments()) for lines in axes.collections[1::2]}
    assert drawn == {(1, 0, 0, 1): 1, (0, 1, 0, 1): 2}
    with pytest.raises(oma.InputError, match="each of the 3 matches"):
        oma.plot_matches(image, image, matches, torch.tensor([0, 2]))


def test_a_true_flow_warps_each_image_onto_the_other(image):
    images, step = (image[:200, :300], image[:180, 30:350]), torch.tensor([-30.0, 0])[:, None, None]
    certain = torch.zeros(200, 300), torch.zeros(180, 320)
    certain[0][:180, 30:], certain[1][:, :270] = 1, 1
    figure = oma.plot_flow(*images, Flow(step * certain[0], -step * certain[1], *certain))
    for row, (own, chance, colour) in enumerate(zip(images, certain, [(0, 1, 1), (1, 0, 0)], strict=True)):
        _, warped, wheel, shades = (axes.images[0].get_array() for axes in figure.axes[4 * row : 4 * row + 4])
        np.testing.assert_allclose(255 * warped, own * chance.numpy()[..., None], atol=0.01)
        np.testing.assert_allclose(wheel[50, 50], colour, atol=1e-5)
        np.testing.assert_array_equal(shades, chance)


def test_colours_stand_below_their_images(image):
    images = [image[:96, :128], image[100:228, 100:196]]
    colours = oma.pca_colours(images, "lanet.oma-small")
    for axes, pixels in zip(oma.plot_pca_colours(images, colours).axes, images + colours, strict=True):
        np.testing.assert_array_equal(axes.images[0].get_array(), pixels)


@pytest.mark.parametrize("suffix", [".png", ".JPG", ".svg", ".pdf"])
def test_only_an_earlier_plot_is_replaced(tmp_path, suffix):
    ours, theirs = tmp_path / f"ours{suffix}", tmp_path / f"theirs{suffix}"
    for _ in range(2):
        saved(Plot((1, 1)), ours, [np.zeros(3), None])
    Figure((1, 1)).savefig(theirs)
    before = theirs.read_bytes()
    with pytest.raises(oma.InputError, match="did not draw"):
        saved(Plot((1, 1)), theirs, [])
    assert theirs.read_bytes() == before
    (tmp_path / "link").symlink_to(ours)
    for given in (str(ours), tmp_path / "link", tmp_path):
        with pytest.raises(oma.InputError, match="replace the input"):
            check_plot_file(ours, [given])


def test_a_notebook_shows_tables_in_which_names_stay_text(image):
    features = replace(oma.SIFT().extract(image, max_keypoints=7), checkpoint="<b>")
    assert re.search(r"7 Features.*descriptors</th><td>\(7, 128\) float32.*&lt;b&gt;", features._repr_html_())
    assert "0 Features" in features[:0]._repr_html_()
    comparison = oma.Comparison("scene", {"a|b": {"auc5": 50, "intervals": {"auc5": (40, 60)}}}, "stereo")
    assert r"| a\|b |  | 50.0 (40.0 to 60.0) |" in comparison._repr_markdown_()


def test_the_guide_runs(image, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    crops = image[70:198, 90:250], image[80:208, 100:260]
    for name, crop in zip(("a.png", "b.png"), crops, strict=True):
        Image.fromarray(crop).save(name)
    images0, images1 = (torch.tensor(crop).permute(2, 0, 1)[None] / 255 for crop in crops)
    names = {"images0": images0, "images1": images1, "masks0": torch.ones(1, 128, 160)}
    exec("\n".join(re.findall(r"```python\n(.*?)```", (ROOT / "docs/interop.md").read_text(), re.DOTALL)), names)
    assert min(len(names["found"]["confidence"]), names["geometry"].num_inliers) > 30
    assert (tmp_path / "matches.pdf").exists()


def test_the_example_compares_models(rendered, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(rendered.images, "scene/images")
    write_truth(tmp_path / "scene/truth", dict(list(rendered.poses.items())[:3]))
    monkeypatch.setattr(sys, "argv", ["", "scene", "sift", "lanet.oma-small"])
    runpy.run_path(str(ROOT / "examples" / "compare_models.py"))
    results = json.loads((tmp_path / "scores/scores.json").read_text())["results"]
    assert [scores["auc20"] > 70 for scores in results.values()] == [True, True]
    assert "| lanet.oma-small |" in capsys.readouterr().out
    assert np.array(Image.open("matches.png")).std() > 20

import numpy as np
import pillow_heif
import pytest
import torch
from PIL import Image

import oma_features as oma
from oma_features.core.folders import list_images
from oma_features.core.images import load_mask, load_picture
from oma_features.core.orientation import to_stored, turn_upright
from oma_features.core.photos import read_photos
from tests.helpers import STORING, save_tagged


@pytest.mark.pitfall(1)
@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif", ".webp"])
@pytest.mark.parametrize("tag", range(10))
def test_images_load_upright_and_invalid_tags_mean_upright(image, tmp_path, tag, suffix):
    path = save_tagged(image, tmp_path / f"a{suffix}", tag)
    picture, (photo,) = load_picture(path), read_photos(path)[0]
    assert picture.size == photo.size == (400, 304)
    assert photo.orientation == (tag if 1 <= tag <= 8 else 1)
    assert np.abs(picture.pixels.astype(int) - image).mean() < 4


@pytest.mark.pitfall(1)
@pytest.mark.parametrize("tag", STORING)
def test_points_and_masks_turn_with_the_pixels(image, tag):
    stored = np.array(Image.fromarray(image).transpose(STORING[tag]))
    xy = np.random.default_rng(tag).integers((400, 304), size=(50, 2))
    x, y = to_stored(xy, (400, 304), tag).astype(int).T
    np.testing.assert_array_equal(stored[y, x], image[xy[:, 1], xy[:, 0]])
    np.testing.assert_array_equal(turn_upright(stored, tag), image)


@pytest.mark.pitfall(3)
@pytest.mark.parametrize("size", [(4000, 3000), (4001, 2999)])
@pytest.mark.parametrize("tag", [1, 6])
def test_a_large_jpeg_shrinks_without_shifting(tmp_path, size, tag):
    pixels = np.zeros(size[::-1], np.uint8)
    pixels[2800:2900, 3700:3900] = 255
    picture = load_picture(save_tagged(pixels, tmp_path / "a.jpg", tag), max_size=900)
    weights = picture.pixels[..., 0].astype(float)
    centre = [(np.arange(n) * weights.sum(axis)).sum() / weights.sum() for axis, n in enumerate(weights.shape[::-1])]
    assert (picture.size, picture.pixels.shape[1]) == (size, 900)
    np.testing.assert_allclose(picture.to_image(np.array(centre)), [3799.5, 2849.5], atol=0.1)
    np.testing.assert_allclose(picture.to_working(picture.to_image(np.array(centre))), centre)


def test_other_kinds_of_pixels(image, tmp_path):
    pillow_heif.from_pillow(Image.fromarray(image)).save(tmp_path / "a.HEIC", quality=95)
    Image.fromarray(image).convert("CMYK").save(tmp_path / "cmyk.jpg", quality=98)
    Image.fromarray(image).convert("RGBA").save(tmp_path / "alpha.png")
    Image.fromarray(image).quantize().save(tmp_path / "palette.png")
    for path in tmp_path.iterdir():
        assert np.abs(load_picture(path).bytes.astype(int) - image).mean() < 5, path
    Image.fromarray(image[..., 0].astype(np.uint16) * 257).save(tmp_path / "deep.png")
    np.testing.assert_array_equal(load_picture(tmp_path / "deep.png").bytes, image[..., [0, 0, 0]])


@pytest.mark.pitfall(16)
def test_every_way_to_save_a_mask_means_the_same(tmp_path):
    mask = np.zeros((32, 48), np.uint8)
    mask[8:24, 16:40] = 1
    palette = Image.fromarray(mask).convert("P")
    palette.putpalette([0, 0, 0, 128, 0, 0])
    cut_out = np.dstack([255 * (1 - mask)] * 3 + [255 * mask])
    files = {
        "ones.png": mask,
        "white.png": 255 * mask,
        "lossy.jpg": 255 * mask,
        "bits.png": mask > 0,
        "cut.png": cut_out,
    }
    files |= {"deep.png": mask.astype(np.uint16) * 65535, "opaque.png": np.dstack([255 * mask] * 3 + [255 + 0 * mask])}
    for name, pixels in files.items():
        Image.fromarray(pixels).save(tmp_path / name)
    palette.save(tmp_path / "palette.png")
    for form in [*tmp_path.iterdir(), palette, mask > 0, mask * 0.9, torch.tensor(mask)[None]]:
        np.testing.assert_array_equal(load_mask(form, (48, 32)), mask > 0, str(form))


def test_unreadable_files_are_named_with_the_cause(image, tmp_path):
    whole = save_tagged(image, tmp_path / "whole.jpg").read_bytes()
    cases = {
        "empty.jpg": (b"", "is empty"),
        "page.jpg": (b"<html>", "no image"),
        "cut.jpg": (whole[:9000], "truncated"),
    }
    for name, (content, cause) in cases.items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(oma.ImageError, match=f"{name}.*{cause}"):
            load_picture(tmp_path / name)
    with pytest.raises(oma.ImageError, match=r"absent\.jpg: No such file"):
        load_picture(tmp_path / "absent.jpg")


@pytest.mark.parametrize(
    "array",
    [
        np.zeros((0, 5)),
        np.zeros((3, 20, 20)),
        np.full((9, 9), 200.0),
        np.full((9, 9), np.nan),
        np.ones((9, 9), int),
        None,
    ],
)
def test_arrays_that_are_no_images_are_refused(array):
    with pytest.raises(oma.InputError):
        load_picture(array)


def test_folders_list_in_natural_order_without_hidden_files(tmp_path):
    for name in ["b10.jpg", "b2.JPG", "._b2.JPG", ".DS_Store", "notes.txt", "a é/1.png", ".cache/1.png"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert list_images(tmp_path) == ["a é/1.png", "b2.JPG", "b10.jpg"]


@pytest.mark.pitfall(1, 16)
def test_masks_follow_their_turned_image_under_both_names(image, tmp_path):
    mask = np.zeros((304, 400), np.uint8)
    mask[:100, :50] = 255
    (masks := tmp_path / "masks").mkdir()
    save_tagged(image, tmp_path / "ours.jpg", 6)
    save_tagged(image, tmp_path / "colmap.jpg", 6)
    Image.fromarray(mask).save(masks / "ours.PNG")
    Image.fromarray(mask).transpose(STORING[6]).save(masks / "colmap.jpg.png")
    photos, _ = read_photos(tmp_path, masks)
    assert [photo.name for photo in photos] == ["colmap.jpg", "ours.jpg"]
    for photo in photos:
        np.testing.assert_array_equal(photo.picture(200).mask, mask > 0)


def test_an_empty_cut_out_and_labels_beside_white():
    assert not load_mask(Image.new("RGBA", (8, 6), (200, 200, 200, 0)), (8, 6)).any()
    labels = np.tile(np.array([0, 1, 2, 255], np.uint8), (3, 1))
    np.testing.assert_array_equal(load_mask(Image.fromarray(labels), (4, 3)), labels > 0)


def test_linked_folders_are_followed_once(tmp_path):
    for name in ("photos/a.jpg", "other/b.jpg"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()
    (tmp_path / "photos/second").symlink_to(tmp_path / "other")
    (tmp_path / "other/circle").symlink_to(tmp_path / "photos")
    assert list_images(tmp_path / "photos") == ["a.jpg", "second/b.jpg"]

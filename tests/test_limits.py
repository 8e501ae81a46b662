"""What users bring is taken, and more is refused before any work."""

import re
import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

import oma_features as oma
from oma_features.core import folders, images, limits
from oma_features.core.photos import read_photos
from oma_features.core.video import read_frames
from oma_features.pipelines.scanner import MAX_FRAMES
from oma_features.sfm.pairs import PairChooser
from tests.helpers import ROOT
from tests.messy import encoded, png_header


def test_the_stated_limits_are_the_real_ones():
    section = (ROOT / "docs/conventions.md").read_text().partition("## Limits")[2].partition("\n## ")[0]
    stated = {int(number.replace(",", "")) for number in re.findall(r"^\|[^|]+\| ([\d,]+) \|", section, re.MULTILINE)}
    assert stated == {MAX_FRAMES, *(value for name, value in vars(limits).items() if name.startswith("MAX_"))}


@pytest.mark.pitfall(7)
@pytest.mark.filterwarnings("error")
def test_a_200_megapixel_photo_is_read_and_pillow_keeps_its_own_limit(tmp_path):
    photo, before = Image.new("L", (16320, 12240)), Image.MAX_IMAGE_PIXELS
    photo.paste(255, (15000, 11000, 16000, 12000))
    photo.save(tmp_path / "a.jpg")
    photo.save(tmp_path / "a.tif", compression="packbits")
    for each in read_photos(tmp_path)[0]:
        weights = (picture := each.picture(1024)).pixels[..., 0].astype(float)
        centre = [np.average(np.arange(n), weights=weights.sum(axis)) for axis, n in enumerate(weights.shape[::-1])]
        assert (picture.size, weights.shape) == (photo.size, (768, 1024))
        np.testing.assert_allclose(picture.to_image(np.array(centre)), [15499.5, 11499.5], atol=1.5)
        each.path.unlink()
    assert not list(tmp_path.iterdir())
    assert before == Image.MAX_IMAGE_PIXELS


def test_too_many_pixels_are_refused_from_the_header(tmp_path):
    (tmp_path / "a.png").write_bytes(png_header(40_000, 25_001))
    jpeg = encoded(np.zeros((17, 19), np.uint8), "JPEG")
    (tmp_path / "b.jpg").write_bytes(jpeg.replace(struct.pack(">HH", 17, 19), struct.pack(">HH", 65_000, 65_000)))
    photos, unreadable = read_photos(tmp_path)
    assert (photos, len(unreadable)) == ([], 2)
    assert all("limit of 1,000,000,000 pixels: shrink it" in reason for reason in unreadable.values())
    with pytest.raises(oma.ImageError, match="40000×25001, over the limit"):
        images.load_picture(tmp_path / "a.png")


def test_a_hundred_thousand_images_are_taken_and_the_listing_stops_at_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(folders, "user_files", lambda _: (f"{n}.jpg" for n in range(100_000)))
    assert PairChooser("auto", names := folders.list_images(tmp_path)).listed is None
    assert len(names) == 100_000
    monkeypatch.setattr(folders, "user_files", lambda _: iter(lambda: "endless.jpg", None))
    with pytest.raises(oma.InputError, match="limit of 500,000 images: give a part"):
        oma.reconstruct(tmp_path, tmp_path / "out")


@pytest.mark.pitfall(8)
@pytest.mark.parametrize("command", [["reconstruct"], ["match"], ["export", "hloc"]])
def test_all_pairs_of_a_huge_folder_are_refused_before_a_file_is_opened(tmp_path, monkeypatch, cli, command):
    PairChooser("exhaustive", [f"{n}.jpg" for n in range(4472)])
    monkeypatch.setattr(folders, "user_files", lambda _: (f"{n}.jpg" for n in range(4473)))
    monkeypatch.setattr(Image, "open", lambda *_: pytest.fail("An image was opened"))
    code, _, message = cli(*command, tmp_path, "--pairs", "exhaustive", "--out", tmp_path / "out.h5")
    assert code == 1
    assert "4,473 images gives 10,001,628 pairs, over the limit of 10,000,000: use --pairs auto" in message
    assert not list(tmp_path.iterdir())


def test_a_list_of_too_many_pairs_is_refused_before_it_is_parsed(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_PAIRS", 2)
    (tmp_path / "pairs.txt").write_text("unknown.jpg b.jpg\n" * 3)
    with pytest.raises(oma.InputError, match="3 pairs, over the limit of 2"):
        PairChooser(tmp_path / "pairs.txt", ["a.jpg", "b.jpg"])


@pytest.mark.parametrize(("last", "refused"), [(108_000, False), (1_100_000, True)])
def test_a_video_is_refused_by_the_length_in_its_header(tmp_path, last, refused):
    with av.open(tmp_path / "a.mkv", "w") as file:
        stream = file.add_stream("ffv1", 30, width=16, height=16)
        for number in (0, 1, 2, last):
            frame = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))
            frame.pts, frame.time_base = number, Fraction(1, 30)
            file.mux(stream.encode(frame))
    if refused:
        with pytest.raises(oma.InputError, match="limit of 1,000,000 frames: cut it shorter"):
            next(read_frames(tmp_path / "a.mkv"))
    else:
        assert len(list(read_frames(tmp_path / "a.mkv"))) == 4

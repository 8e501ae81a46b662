from fractions import Fraction

import av
import numpy as np
import pytest
from PIL import Image

import oma_features as oma
from oma_features.core.video import decode, expected_frames, read_frames


def write_video(path, frames, milliseconds, rotation=0, aspect=1, **options):
    with av.open(f"file:{path}", "w", options=options) as container:
        stream = container.add_stream("libx264", options={"crf": "10", "preset": "veryfast", "g": "16"})
        stream.codec_context.height, stream.codec_context.width = frames[0].shape[:2]
        stream.time_base = stream.codec_context.time_base = Fraction(1, 1000)
        stream.codec_context.sample_aspect_ratio = Fraction(aspect)
        stream.set_display_rotation(rotation)
        for pixels, time in zip(frames, milliseconds, strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
            frame.pts = time
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


@pytest.fixture
def marked():
    """A red top-left corner."""
    pixels = np.zeros((48, 64, 3), np.uint8)
    pixels[:16, :16, 0] = 255
    return pixels


# The tag is the turn anticlockwise that a player gives the stored picture. Phones held upright write -90.
@pytest.mark.parametrize(
    ("rotation", "size", "corner"),
    [(0, (64, 48), (0, 0)), (-90, (48, 64), (0, -1)), (90, (48, 64), (-1, 0)), (180, (64, 48), (-1, -1))],
)
def test_frames_come_upright_with_their_own_times(marked, tmp_path, rotation, size, corner):
    path = write_video(tmp_path / "a 12:30.mp4", [marked] * 4, [200, 240, 500, 520], rotation)
    frames = list(read_frames(path))
    assert [frame.time for frame in frames] == pytest.approx([0, 0.04, 0.3, 0.32])
    assert expected_frames(path) == 4
    assert frames[0].picture.size == size
    np.testing.assert_allclose(frames[0].picture.pixels[corner], [255, 0, 0], atol=10)


def test_wide_pixels_are_made_square(marked, tmp_path):
    assert next(read_frames(write_video(tmp_path / "a.mp4", [marked], [0], aspect=1.5))).picture.size == (96, 48)


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.mp4", "libx264", {"x264-params": "keyint=8:open-gop=1:b-adapt=0:scenecut=0"}),
        ("a.mov", "libx265", {"x265-params": "keyint=8:b-adapt=0:scenecut=0:log-level=none"}),
        ("a.ts", "libx264", {"g": "8"}),
        ("a.avi", "mpeg4", {"g": "8", "bf": "2"}),
        ("a.webm", "libvpx-vp9", {"g": "8"}),
    ],
)
def test_decoding_goes_on_from_a_bookmark_with_the_same_frames(tmp_path, name, codec, options):
    texture = np.random.default_rng(0).integers(256, size=(64, 100, 3), dtype=np.uint8)
    with av.open(tmp_path / name, "w") as container:
        stream = container.add_stream(codec, 25, options, width=64, height=64)
        for x in range(30):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(texture[:, x : x + 64].copy(), "rgb24")))
        container.mux(stream.encode())

    def facts(frames):
        return [(frame.number, frame.time, frame.bookmark, frame.pixels().tobytes()) for frame in frames]

    whole = facts(decode(tmp_path / name))
    bookmarks = {bookmark for _, _, bookmark, _ in whole}
    assert len(whole) == 30
    assert len(bookmarks) > 2
    for bookmark in bookmarks:
        assert facts(decode(tmp_path / name, bookmark, threads=2)) == whole[bookmark.number :]


def test_hdr_keeps_its_highlights_and_is_not_washed_out(tmp_path):
    # In PQ and BT.2020: greys of 4, 200 and 600 cd/m², and the brick red that is (186, 90, 65) in sRGB.
    signal = np.array([[0.234] * 3, [0.579] * 3, [0.696] * 3, [0.472, 0.379, 0.320]])
    pixels = np.rint(65535 * signal).astype(np.uint16)[None].repeat(32, 0).repeat(32, 1)
    with av.open(tmp_path / "a.mp4", "w") as container:
        stream = container.add_stream("libx264", 25, {"crf": "5"}, width=128, height=32, pix_fmt="yuv420p10le")
        stream.cctx.color_trc, stream.cctx.color_primaries, stream.cctx.colorspace = 16, 9, 9
        frame = av.VideoFrame.from_ndarray(pixels, "rgb48le").reformat(format="yuv420p10le", dst_colorspace="bt2020")
        container.mux([*stream.encode(frame), *stream.encode(frame), *stream.encode()])
    shadow, white, highlight, red = list(read_frames(tmp_path / "a.mp4"))[1].picture.pixels[16, 16::32].astype(int)
    assert shadow.max() < 45  # Taken for sRGB, the signal would give 60, and a red of (119, 96, 80).
    assert highlight.min() > white.max() + 20
    assert red[0] / red[1] == pytest.approx(186 / 90, rel=0.15)


def test_a_folder_is_read_in_the_order_of_its_numbers(tmp_path):
    for number in (10, 9, 100):
        Image.new("L", (8, 6), number).save(tmp_path / f"frame{number}.png")
    assert [frame.picture.pixels[0, 0, 0] for frame in read_frames(tmp_path)] == [9, 10, 100]
    Image.new("L", (6, 8)).save(tmp_path / "frame200.png")
    with pytest.raises(oma.InputError, match=r"changes size .* at frame 3"):
        list(read_frames(tmp_path))


def test_what_is_no_video_is_named(marked, tmp_path):
    whole = write_video(tmp_path / "whole.mp4", [marked] * 3, [0, 40, 80]).read_bytes()
    for name, content in {"empty.mp4": b"", "page.mp4": b"<html>", "cut.mp4": whole[: len(whole) // 2]}.items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(oma.InputError, match=f"{name} is damaged"):
            list(read_frames(tmp_path / name))
    for video, message in [(tmp_path / "absent.mp4", "does not exist"), ([], "no frames")]:
        with pytest.raises(oma.InputError, match=message):
            list(read_frames(video))


@pytest.mark.parametrize(("name", "options"), [("a.mp4", {"movflags": "faststart"}), ("a.mp4", {}), ("a.mkv", {})])
def test_a_video_that_was_cut_off_is_not_taken_for_a_short_one(tmp_path, name, options):
    frames = np.random.default_rng(0).integers(256, size=(40, 48, 64, 3), dtype=np.uint8)
    path = write_video(tmp_path / name, frames, range(0, 4000, 100), **options)
    assert len(list(read_frames(path))) == 40
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(oma.InputError, match="cut off"):
        list(read_frames(path))

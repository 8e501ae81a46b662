"""Folders as people bring them give the clean folder's result."""

import json
import os
import shutil
import unicodedata
from itertools import combinations

import cv2
import matplotlib.image
import numpy as np
import pycolmap
import pytest
from PIL import ExifTags, Image

import oma_features as oma
from oma_features.colmap.reading import read_cameras, read_poses
from oma_features.core.files import read_text
from oma_features.core.folders import list_images
from oma_features.core.images import load_mask, load_picture
from oma_features.core.photos import read_photos
from oma_features.evaluation.kaggle.tables import read_table
from oma_features.formats.calibrated_pairs import read_calibrated_pairs
from oma_features.formats.pair_lists import read_pairs
from oma_features.pipelines.outputs import digest_of, staged
from oma_features.synthetic.scenes import orbit
from tests.helpers import ROOT, SIZE, STORING, K, model_poses, pose_errors, save_tagged, write_truth
from tests.messy import deep, encoded, png_chunk

NFC, NFD = (unicodedata.normalize(form, "café 한") for form in ("NFC", "NFD"))


def put(path, content=b""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
    return path


def difference(path, pixels):
    return np.abs(load_picture(path).bytes.astype(int) - pixels).mean()


def noise():
    return np.random.default_rng(0).integers(0, 256, (240, 320, 3), np.uint8)


@pytest.mark.filterwarnings("ignore:Corrupt EXIF", "ignore:Truncated File")
@pytest.mark.parametrize(
    ("kind", "options", "endings"),
    [
        ("JPEG", {}, ["zeros", "marker"]),
        ("JPEG", {"progressive": True}, ["zeros"]),
        ("PNG", {}, ["zeros"]),
        ("TIFF", {}, []),
        ("TIFF", {"compression": "tiff_lzw"}, ["zeros"]),
        ("WEBP", {"quality": 95, "method": 0}, ["zeros"]),
        ("HEIF", {"quality": 60, "enc_params": {"preset": "ultrafast"}}, ["zeros"]),
        ("AVIF", {"quality": 95, "speed": 10}, ["zeros"]),
    ],
)
def test_a_failed_copy_is_never_half_read(tmp_path, kind, options, endings):
    whole = encoded(noise(), kind, **options)
    assert load_picture(put(tmp_path / "a.jpg", whole)).size == (320, 240)
    broken = [whole[:length] for length in (12, 150, len(whole) // 2, len(whole) - 40)]
    half = whole[: len(whole) // 2]
    broken += [{"zeros": half.ljust(len(whole), b"\0"), "marker": half + b"\xff\xd9"}[each] for each in endings]
    for content in broken:
        with pytest.raises(oma.ImageError, match=r"Cannot read .*a\.jpg"):
            load_picture(put(tmp_path / "a.jpg", content))


@pytest.mark.parametrize("options", [{}, {"progressive": True}, {"subsampling": 0, "restart_marker_rows": 1}])
def test_a_whole_jpeg_may_end_in_grey_and_carry_a_video_or_padding(image, tmp_path, options):
    pixels = image.copy()
    pixels[200:] = 128
    for trailer in (noise().tobytes(), bytes(50_000)):
        assert difference(put(tmp_path / "a.jpg", encoded(pixels, "JPEG", **options) + trailer), pixels) < 6


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("suffix", [".png", ".tif", ".pnm"])
@pytest.mark.parametrize("grey", [True, False])
def test_sixteen_bit_files_that_use_fewer(image, tmp_path, bits, suffix, grey):
    path = put(tmp_path / f"a{suffix}", deep(image[..., 1] if grey else image, bits, suffix))
    assert difference(path, image[..., [1, 1, 1]] if grey else image) == 0


@pytest.mark.pitfall(1)
@pytest.mark.parametrize("tag", STORING)
def test_twelve_bit_colour_is_turned_like_any_other(image, tmp_path, tag):
    stored, exif = np.array(Image.fromarray(image).transpose(STORING[tag])), Image.Exif()
    exif[ExifTags.Base.Orientation] = tag
    png, tiff = deep(stored, 12, ".png"), deep(stored, 12, ".tif")
    png = png[:33] + png_chunk(b"eXIf", exif.tobytes()[6:]) + png[33:]
    # The tag takes the place of the planar configuration, which has its default value.
    tiff = tiff.replace(b"\x1c\x01\x03\0\1\0\0\0\1\0", b"\x12\x01\x03\0\1\0\0\0" + bytes([tag, 0]))
    assert difference(put(tmp_path / "a.png", png), image) == difference(put(tmp_path / "a.tif", tiff), image) == 0


@pytest.mark.pitfall(1)
@pytest.mark.parametrize("tag", [3, 6, 7])
@pytest.mark.parametrize(
    ("kind", "options"),
    [("HEIF", {"enc_params": {"preset": "ultrafast"}}), ("AVIF", {"speed": 10}), ("TIFF", {"compression": "tiff_lzw"})],
)
def test_other_formats_are_turned_once(image, tmp_path, tag, kind, options):
    upright, exif = image[100:164, 150:246], Image.Exif()
    exif[ExifTags.Base.Orientation] = tag
    stored = np.array(Image.fromarray(upright).transpose(STORING[tag]))
    options = options if kind == "TIFF" else options | {"quality": 95}
    path = put(tmp_path / "a.jpg", encoded(stored, kind, exif=exif.tobytes(), **options))
    assert read_photos(path)[0][0].size == (96, 64)
    assert difference(path, upright) < 5


@pytest.mark.filterwarnings("ignore:Corrupt EXIF", "ignore:Truncated File")
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("exif", [b"Exif\0\0nonsense", b"Exif\0\0II*\0", b"Exif\0\0II*\0\x08\0\0\0\x09\0\x12\x01"])
def test_damaged_exif_does_not_cost_the_photo(image, tmp_path, kind, exif):
    (photo,), _ = read_photos(put(tmp_path / "a.jpg", encoded(image, kind, exif=exif, quality=98)))
    assert difference(photo.path, image) < 4


def test_what_is_transparent_is_not_seen(image, tmp_path):
    alpha = np.full((304, 400, 1), 255, np.uint8)
    alpha[:, 200:] = 0
    cut_out, seen = np.dstack([image, alpha]), image * (alpha > 0)
    files = encoded(cut_out, "PNG"), encoded(cut_out, "TIFF"), encoded(cut_out, "WEBP", lossless=True, exact=True)
    for content in (*files, deep(cut_out, 16, ".png")):
        assert difference(put(tmp_path / "a.png", content), seen) == 0
    assert difference(put(tmp_path / "a.png", encoded(cut_out[..., 2:], "PNG")), seen[..., [2, 2, 2]]) == 0
    assert difference(put(tmp_path / "unset.png", encoded(np.dstack([image, 0 * alpha]), "PNG")), image) == 0


@pytest.mark.parametrize("levels", [np.float32([[-9999, 300]]), np.int32([[0, 70_000]]), np.int32([[-5, 5]])])
def test_a_height_map_is_named_and_not_taken_for_a_photo(tmp_path, levels):
    with pytest.raises(oma.ImageError, match=r"dem\.tif holds"):
        load_picture(put(tmp_path / "dem.tif", encoded(levels, "TIFF")))


@pytest.mark.pitfall(16)
def test_masks_from_labelling_and_plotting_tools(tmp_path):
    mask = np.zeros((32, 48), np.uint8)
    mask[8:24, 16:40] = 1
    Image.frombytes("P", (48, 32), mask.tobytes()).save(tmp_path / "no palette.png")
    clear = Image.frombytes("P", (48, 32), mask.tobytes())
    clear.putpalette([255, 255, 255, 0, 0, 0])
    clear.save(tmp_path / "clear palette.png", transparency=0)
    Image.fromarray(np.dstack([0 * mask, 255 * mask])).save(tmp_path / "grey and alpha.png")
    Image.fromarray(mask.astype(np.uint16)).save(tmp_path / "deep ones.png")
    Image.fromarray(mask.astype(np.float32)).save(tmp_path / "floats.tif")
    Image.fromarray(255 * mask).convert("RGB").save(tmp_path / "rough.jpg", quality=60)
    matplotlib.image.imsave(tmp_path / "viridis.png", mask)
    for path in tmp_path.iterdir():
        np.testing.assert_array_equal(load_mask(path, (48, 32)), mask > 0, path.name)
    assert load_mask(Image.new("L", (48, 32), 255).convert("P"), (48, 32)).all()
    assert load_mask(Image.fromarray(mask + 1), (48, 32)).all()


def test_clutter_and_our_own_results_are_no_photos(tmp_path, caplog):
    photos = ["a.JPG", "export/mine.jpg", "foreign/masks/a.png", "z/b.HIF"]
    clutter = ["__MACOSX/a.JPG", "z/@eaDir/b.HIF/SYNOPHOTO_THUMB_XL.jpg", "#recycle/a.jpg", "$RECYCLE.BIN/a.jpg"]
    ours = ["export/images/a.jpg", "scan/masks/a.png", "scan/preview.png"]
    for name in (*photos, *clutter, *ours, "Thumbs.db", "a.MOV", "a.DNG", "b.jxl", "jpg"):
        put(tmp_path / "in" / name)
    for name, generator, listed in [
        ("export/export.json", "oma_features", {"entries": ["images"]}),
        ("scan/summary.json", "oma_features", {"files": {"masks": "", "preview.png": ""}}),
        ("foreign/summary.json", "other", {"files": ["masks"]}),
    ]:
        (tmp_path / "in" / name).write_text(json.dumps({"generator": generator} | listed))
    put(tmp_path / "beside.jpg")
    for link, target in {"up": tmp_path, "again": "z", "z/back": "..", "circle": "circle"}.items():
        (tmp_path / "in" / link).symlink_to(target)
    assert list_images(tmp_path / "in") == photos
    assert "3 videos and pictures in RAW or other formats, such as a.DNG" in caplog.text
    assert f"Passing over {tmp_path / 'in/export/images'}, which an earlier job wrote" in caplog.text
    with pytest.raises(oma.InputError, match=r"no images.*convert the pictures"):
        list_images(put(tmp_path / "raw/a.NEF").parent)


def test_frames_and_masks_stay_ours_under_later_results(tmp_path):
    def run(files=()):
        with staged(tmp_path, files) as staging:
            listed = {name: digest_of(put(staging / name / "0.png").parent) for name in files}
            (staging / "summary.json").write_text(json.dumps({"generator": "oma_features", "files": listed}))

    put(tmp_path / "a.jpg")
    for files in (["images", "masks"], ["images"], [], []):
        run(files)
        assert list_images(tmp_path) == ["a.jpg"]
    assert list_images(tmp_path / "images") == list_images(tmp_path / "masks") == ["0.png"]
    with pytest.raises(oma.InputError, match="images may be the last run's input"):
        run(["images"])


def test_a_folder_that_cannot_be_listed_is_named(tmp_path, monkeypatch, caplog):
    def scandir(path, real=os.scandir):  # Permissions do not bind root.
        if os.fspath(path).endswith("locked"):
            raise PermissionError(13, "Permission denied", path)
        return real(path)

    for name in ("a.jpg", "locked/b.jpg"):
        put(tmp_path / name)
    monkeypatch.setattr(os, "scandir", scandir)
    assert list_images(tmp_path) == ["a.jpg"]
    assert "locked: Permission denied. It is left out" in caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_text_in_the_encodings_of_editors_and_spreadsheets(tmp_path, encoding, end):
    names = [
        "é.jpg",
        "ÄÖÜ ß.jpg",
        "½°€.jpg",
        "café/a.png",
        "IMG_€2889.JPG",
        *["写真.jpg", "фото.jpg", f"{NFD}.jpg"] * (encoding != "cp1252"),
    ]
    for pair in combinations(names, 2):
        path = put(tmp_path / "pairs.csv", f"{';'.join(pair)}{end}".encode(encoding))
        assert (read_text(path), read_pairs(path, names)) == (f"{';'.join(pair)}\n", [pair])


@pytest.mark.parametrize(("separator", "cell"), [(";", "{}"), ("\t", "{}"), (",", '"{}"')])
def test_decimal_commas_in_lists_of_numbers(tmp_path, separator, cell):
    K = [500.5, 0, 320, 0, 501, 240, 0, 0, 1]
    numbers = [cell.format(str(n).replace(".", ",")) for n in (*K, *K, 1, 0, 0, 0, 1, 0, 0, 0, 1, 0.5, 0, -1.5)]
    (pair,) = read_calibrated_pairs(put(tmp_path / "a.csv", separator.join(["a.jpg", "b.jpg", *numbers]).encode()))
    assert (pair.K1.ravel().tolist(), pair.cam1_from_cam0[:, 3].tolist()) == (K, [0.5, 0, -1.5])
    if separator != ",":
        table = put(tmp_path / "b.csv", f"pair{separator}covisibility\né,1{separator}0,25".encode("cp1252"))
        (row,) = read_table(table, ["pair"])
        assert (row["pair"], row.numbers("covisibility").tolist()) == ("é,1", [0.25])


@pytest.mark.pitfall(12)
@pytest.mark.parametrize(("on_disk", "written"), [(NFC, NFD), (NFD, NFC)])
def test_a_model_finds_its_images_in_the_other_unicode_form(rendered, tmp_path, on_disk, written):
    on_disk, written, numbers = on_disk.replace(" ", ""), written.replace(" ", ""), range(4)
    files = [f"{on_disk}/{n}/{on_disk}.png" for n in numbers]
    names = [f"{written}/{n}/{written}.png" for n in numbers]
    for file, path in zip(files, rendered.paths, strict=False):
        put(tmp_path / "images" / file, path.read_bytes())
    write_truth(tmp_path / "model", dict(zip(names[:3], rendered.poses.values(), strict=False)))
    poses = read_poses(tmp_path / "model", files)
    assert pose_errors(poses, dict(zip(files[:3], rendered.poses.values(), strict=False))).max() < 1e-4
    assert len(read_cameras(tmp_path / "model", files)) == 4
    options = {"max_keypoints": 300, "growth_rounds": 1}
    oma.colmap_triangulate(tmp_path / "model", tmp_path / "images", tmp_path / "old", **options)
    scene = oma.colmap_extend(tmp_path / "old", tmp_path / "images", tmp_path / "new", intrinsics=K, **options)
    assert sorted(scene.poses) == sorted([*names[:3], files[3]])
    assert not scene.left_out


@pytest.mark.parametrize(
    ("copies", "options"),
    [
        ([1, 0, 3, 0, 0, 0], {"intrinsics": K, "mapper": "global"}),
        ([1, 0, 3, 0, 0, 0], {}),
        ([0, 0, 9, 0, 0, 0], {"intrinsics": K, "pairs": "sequential"}),
        ([0, 0, 11, 0, 0, 0], {"intrinsics": K, "pairs": "retrieval"}),
        ([1, 1], {"intrinsics": K}),
    ],
)
def test_copies_get_the_pose_of_their_original_and_do_no_harm(rendered, tmp_path, copies, options):
    originals = {f"{n} ({copy}).png": f"{n}.png" for n, count in enumerate(copies) for copy in range(count + 1)}
    for name, original in originals.items():
        put(tmp_path / "photos" / name, (rendered.images / original).read_bytes())
    oma.reconstruct(tmp_path / "photos", tmp_path / "out", max_keypoints=300, **options)
    found = model_poses(tmp_path / "out/sparse/0")
    assert found.keys() == originals.keys()
    for pick in (min, max):
        one_each = {each: found[pick(n for n in originals if originals[n] == each)] for each in originals.values()}
        errors = pose_errors(one_each, {name: rendered.poses[name] for name in one_each})
        assert errors.max() < (0.3 if "intrinsics" in options else 2)


def test_a_broken_frame_may_not_shift_a_prompt_and_does_not_stop_locating(photos, tmp_path, cli):
    put(photos / "2.png")
    with pytest.raises(oma.InputError, match=r"2\.png: the file is empty\. Replace that frame"):
        oma.reconstruct_object(photos, tmp_path / "out", prompts={3: oma.Prompt(box=(10, 10, 90, 90))})
    _, _, log = cli("locate", ROOT / "tests/stored/1/scan", put(tmp_path / "queries/a.jpg").parent)
    assert log.endswith("a.jpg: the file is empty. It is left out\n")


def test_the_folders_own_name_need_not_be_utf8(photos, tmp_path):
    folder = photos.rename(tmp_path / os.fsdecode(b"\xe9t\xe9"))
    assert len(oma.reconstruct(folder, folder / "out", intrinsics=K, max_keypoints=200).poses) == 6


@pytest.mark.pitfall(1, 5, 12, 16)
@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_one_messy_folder(rendered, tmp_path, cli):
    folder, masks = tmp_path / "Fotos é", tmp_path / "Fotos é/masks"
    names = [
        "IMG 1.JPG",
        f"{NFD}.png",
        "день 1/a,b.TIF",
        "день 1/写真.webp",
        "phone.HEIC",
        "print.jpeg",
        "x/y.png",
        "x-y.png",
    ]
    truth, pixels = dict(zip(names, orbit(8, 84, np.random.default_rng(0)), strict=True)), {}
    for number, (name, pose) in enumerate(truth.items()):
        (width, height), focal = [((400, 304), 430), ((360, 360), 400), ((480, 272), 520)][number % 3]
        camera = np.array([[focal, 0, (width - 1) / 2], [0, focal, (height - 1) / 2], [0, 0, 1]])
        pixels[name] = rendered.renderer.render(camera, pose, (width, height))
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    save_tagged(pixels[names[0]], folder / names[0], 6, focal_35mm=37)
    put(folder / names[1], deep(pixels[names[1]], 12, ".png"))
    put(folder / names[2], deep(cv2.cvtColor(pixels[names[2]], cv2.COLOR_RGB2GRAY), 10, ".tif"))
    save_tagged(pixels[names[3]], folder / names[3], 8)
    put(folder / names[4], encoded(pixels[names[4]], "HEIF", quality=90, enc_params={"preset": "ultrafast"}))
    Image.fromarray(pixels[names[5]]).convert("CMYK").save(folder / names[5], quality=98)
    Image.fromarray(pixels[names[6]]).quantize().save(folder / names[6])
    Image.fromarray(pixels[names[7]]).convert("RGBA").save(folder / names[7])
    shutil.copy(folder / names[0], folder / "IMG 1 copy.JPG")
    Image.new("RGB", SIZE).save(folder / "lens cap.jpg")

    broken = {f"cut{name[name.rindex('.') :]}": (folder / name).read_bytes() for name in names[:5]}
    broken = {name: content[: len(content) // 2] for name, content in broken.items()} | {"empty.jpg": b""}
    broken[os.fsdecode(b"caf\xe9.png")] = (folder / names[7]).read_bytes()
    clutter = [".DS_Store", "._IMG 1.JPG", "__MACOSX/._IMG 1.JPG", "Thumbs.db", "@eaDir/a.jpg", "a.MOV", "a.CR2"]
    for name, content in (broken | dict.fromkeys(clutter, b"\0\5\x16\7")).items():
        put(folder / name, content)
    (folder / "x/again").symlink_to(folder)
    (folder / "circle.jpg").symlink_to("circle.jpg")

    # Each mask hides the upright picture's 40 left columns.
    for number, photo in enumerate(photos := read_photos(folder)[0]):
        mask = np.ones(photo.size[::-1], np.uint8)
        mask[:, :40] = 0
        saved = Image.fromarray([mask, 255 * mask, np.dstack([0 * mask, 255 * mask])][number % 3])
        name = unicodedata.normalize("NFC", photo.name)
        if number % 2 or name.startswith("cut"):
            saved = saved.transpose(STORING[photo.orientation]) if photo.orientation > 1 else saved
        else:
            name = name.rpartition(".")[0]
        (masks / name).parent.mkdir(parents=True, exist_ok=True)
        saved.save(masks / f"{name}.png")
    listed = [unicodedata.normalize("NFC", photo.name).replace("/", "\\") for photo in photos]
    rows = ["My pairs;", "", *(";".join(pair) for pair in combinations(listed, 2))]
    put(folder / "pairs.csv", "\r\n".join(rows).encode("utf-16"))

    options = "--masks", masks, "--pairs", folder / "pairs.csv", "--max-keypoints", 500
    code, output, log = cli("reconstruct", folder, "--out", folder / "out", *options)
    assert code == 0, log
    assert "Posed 9 of 18 images" in output
    summary, poses = (json.loads((folder / "out" / name).read_text()) for name in ("summary.json", "poses.json"))
    assert summary["left_out"].keys() == {*broken, "circle.jpg", "lens cap.jpg"}
    assert all(ascii(name)[1:-1] in log for name in summary["left_out"])
    found = {name: np.array(pose["cam_from_world"]) for name, pose in poses.items()}
    for first in ("IMG 1.JPG", "IMG 1 copy.JPG"):
        assert pose_errors(found | {"IMG 1.JPG": found[first]}, truth).max() < 1
    model = pycolmap.Reconstruction(folder / "out/sparse/0")
    assert {image.name for image in model.images.values()} == {*names, "IMG 1 copy.JPG"}

    assert cli("export", "splat", folder / "out", "--out", folder / "splat")[0] == 0
    assert cli("match", folder, "--out", folder / "out/matches.h5", *options)[0] == 0
    assert len(oma.read_matches(folder / "out/matches.h5")) == 45
    assert cli("extract", folder, "--out", folder / "out/features.h5", *options[:2], *options[4:])[0] == 0
    features = oma.read_features(folder / "out/features.h5")
    assert features.keys() == {*poses, "lens cap.jpg"}
    assert all(39.5 <= features[name].keypoints[:, 0].min() < 60 for name in poses)

"""Every row of the list of pitfalls has a test, marked `pitfall(ROW)`. Here are those that belong in no other file."""

import ast
import json
import re
import tomllib
import tracemalloc

import cv2
import h5py
import numpy as np
import pycolmap
import pytest
import torch
from PIL import Image

import oma_features as oma
from oma_features.colmap.native import check_version
from oma_features.core.images import load_picture
from oma_features.core.video import read_frames
from oma_features.formats import hdf5, hloc
from tests.conftest import downloaded
from tests.helpers import OWN_EXTRACTORS, ROOT, model_poses, pose_errors
from tests.test_video import write_video

ROLLS = {
    name: int(degrees)
    for names, degrees in re.findall(r"^\| (`.*`) \| (\d+)° \|$", (ROOT / "docs/matching.md").read_text(), re.MULTILINE)
    for name in re.findall("`(.*?)`", names)
}


def marked_rows():
    """Read from the source, since pytest knows only the tests that it was asked to run."""
    for path in (ROOT / "tests").glob("test_*.py"):
        for node in ast.parse(path.read_bytes()).body:
            for mark in node.decorator_list if getattr(node, "name", "").startswith("test_") else ():
                if isinstance(mark, ast.Call) and ast.unparse(mark.func) == "pytest.mark.pitfall":
                    yield from map(ast.literal_eval, mark.args)


def test_every_row_has_a_test(data):
    if not (path := data.parent / "pitfalls.md").is_file():
        pytest.skip(f"The list of pitfalls is not at {path}, beside the folder that OMA_DATA names")
    rows = re.findall(r"^\| *(\d+) *\|", path.read_text(encoding="utf-8"), re.MULTILINE)
    assert set(marked_rows()) == set(map(int, rows))


@pytest.mark.pitfall(2)
@pytest.mark.parametrize("name", sorted({*ROLLS, *OWN_EXTRACTORS}))
def test_each_model_takes_the_roll_that_is_stated_and_no_more(name, data, request):
    peer = name.partition(".")[0] in ("aliked", "disk", "xfeat")
    model = oma.load(name, weights=request.getfixturevalue("peer_weights")) if peer else downloaded(name)
    disc, right = np.hypot(*np.indices((256, 256)) - 127.5) < 120, ([], [])
    for way, scene in [(1, "fountain-P11"), (-1, "fox"), (1, "reichstag")]:
        pixels = load_picture(min((data / "scenes" / scene / "images").iterdir()), max_size=640).pixels
        y, x = np.array(pixels.shape[:2]) // 2 - 128
        upright = model.extract(middle := pixels[y : y + 256, x : x + 256], disc, max_keypoints=300)
        for found, degrees in zip(right, (ROLLS[name], ROLLS[name] + 15), strict=True):
            warp = cv2.getRotationMatrix2D((127.5, 127.5), way * degrees, 1)
            rolled = model.extract(
                cv2.warpAffine(middle, warp, (256, 256), flags=cv2.INTER_CUBIC), disc, max_keypoints=300
            )
            matches = oma.NearestMatcher().match(upright, rolled)
            errors = matches.keypoints0.numpy() @ warp[:, :2].T + warp[:, 2] - matches.keypoints1.numpy()
            found.extend(np.linalg.norm(errors, axis=1) < 3)
    # Three quarters, give or take another processor's rounding.
    assert np.mean(right[0]) > 0.7
    assert np.mean(right[1]) < 0.8 or ROLLS[name] == 180


@pytest.mark.pitfall(5)
def test_a_blank_image_goes_through_storage_and_export(photos, tmp_path, caplog):
    for path in sorted(photos.iterdir())[3:]:
        path.unlink()
    Image.new("RGB", (400, 304)).save(photos / "blank.png")
    oma.extract_folder(photos, tmp_path / "features.h5", max_keypoints=300)
    oma.match_folder(photos, tmp_path / "matches.h5", pairs="exhaustive", max_keypoints=300)
    assert "blank.png has no keypoints" in caplog.text
    features = oma.read_features(tmp_path / "features.h5")
    assert features["blank.png"].descriptors.shape == (0, features["0.png"].descriptors.shape[1])
    assert oma.read_matches(tmp_path / "matches.h5")["0.png", "blank.png"].keypoints1.shape == (0, 2)
    oma.export_hloc(photos, tmp_path / "hloc", max_keypoints=300)
    with h5py.File(tmp_path / "hloc/features.h5") as file:
        assert file["blank.png/keypoints"].shape == (0, 2)
        assert len(file["0.png/keypoints"]) > 100


@pytest.mark.pitfall(7)
def test_a_4k_image_is_capped_and_too_little_memory_names_the_options(image, rendered, cli, monkeypatch):
    sizes, encode = [], oma.LANet.encode
    monkeypatch.setattr(oma.LANet, "encode", lambda self, images: sizes.append(images.shape) or encode(self, images))
    assert oma.load("lanet.oma-small").extract(cv2.resize(image, (4096, 1024))).keypoints[:, 0].max() > 3000
    assert max(shape[-1] for shape in sizes) == 1024
    monkeypatch.setattr(oma.LANet, "encode", lambda *_: np.empty(2**60, np.uint8))
    code, _, message = cli("match", *rendered.paths[:2])
    assert (code, "--max-size" in message) == (1, True)


@pytest.mark.pitfall(9)
def test_a_scan_holds_nothing_of_the_frames_between_keyframes(image, dense, tmp_path):
    frames = [np.roll(image, number % 2, 1).repeat(2, 0).repeat(2, 1) for number in range(16)]
    video, held = write_video(tmp_path / "a.mp4", frames, range(0, 640, 40)), []
    scanner, mask = oma.ObjectScanner(intrinsics=None, matcher=dense, preset="fast"), np.zeros((608, 800), bool)
    mask[250:400, 300:450] = True
    for number, (picture, _) in enumerate(read_frames(video, None)):
        if number == 3:  # What loads on first use has.
            tracemalloc.start()
        state = scanner.add(picture, mask=mask)
        held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert state.keyframes == 1
    assert held[-1] < 4 * frames[0].nbytes
    assert (held[-1] - held[-11]) / 10 < frames[0].nbytes / 20


@pytest.mark.pitfall(13)
def test_coordinates_keep_their_fractions_under_mixed_precision_and_on_disk(image, tmp_path):
    Image.fromarray(image[100:164].repeat(13, 1)).save(tmp_path / "wide.png")
    model = oma.load("lanet.oma-small", precision="bfloat16")
    with torch.autocast("cpu", torch.bfloat16):
        found = model.extract(tmp_path / "wide.png", max_size=5200)
    oma.extract_folder(tmp_path, tmp_path / "ours.h5", extractor=model, max_size=5200)
    with h5py.File(oma.hloc_extract(tmp_path, tmp_path, extractor=model, max_size=5200)) as file:
        exported = file["wide.png/keypoints"][:]
    expected = model.extract(tmp_path / "wide.png", max_size=5200).keypoints.numpy()
    for xy in (
        found.keypoints.numpy(),
        stored := oma.read_features(tmp_path / "ours.h5")["wide.png"].keypoints.numpy(),
        exported,
    ):
        assert xy.dtype == np.float32
        far = xy[xy[:, 0] > 4096, 0]  # There, half precision has steps of 4 px.
        assert len(np.unique(np.round(far % 1, 1))) > 5
    np.testing.assert_array_equal(stored, expected)
    np.testing.assert_allclose(exported, expected, atol=1e-3)


@pytest.mark.pitfall(13)
def test_indices_beyond_16_bits_survive_matching_and_both_kinds_of_file(tmp_path):
    descriptors = torch.nn.functional.normalize(torch.randn(70_000, 16, generator=torch.Generator().manual_seed(0)))
    many = oma.Features(descriptors[:, :2], descriptors[:, 0], (9, 9), descriptors=descriptors, checkpoint="test")
    matches, expected = oma.NearestMatcher().match(many[-2:], many), [[0, 69_998], [1, 69_999]]
    hdf5.write_matches(tmp_path / "ours.h5", [(("a", "b"), matches)])
    assert oma.read_matches(tmp_path / "ours.h5")["a", "b"].indices.tolist() == expected
    with hloc.writing(tmp_path / "hloc.h5", hloc.MATCHES) as file:
        hloc.write_matches(file, ("a", "b"), 2, matches.indices.numpy(), matches.scores.numpy())
    with h5py.File(tmp_path / "hloc.h5") as file:
        assert file["a/b/matches0"][:].tolist() == [69_998, 69_999]


@pytest.mark.pitfall(16)
def test_one_misnamed_or_wrong_sized_mask_stops_the_job(rendered, tmp_path):
    for name in [*list(rendered.poses)[:5], "5_mask.png"]:
        Image.new("L", (400, 304), 255).save(tmp_path / name)
    with pytest.raises(oma.InputError, match=r"5\.png has no mask"):
        oma.reconstruct(rendered.images, tmp_path / "out", masks=tmp_path)
    Image.new("L", (304, 400), 255).save(tmp_path / "5.png")
    with pytest.raises(oma.InputError, match=r"5\.png is 304×400 but its image is 400×304"):
        oma.reconstruct(rendered.images, tmp_path / "out", masks=tmp_path)


@pytest.mark.pitfall(19)
def test_each_image_keeps_its_own_given_camera_at_its_own_size(rendered, tmp_path):
    model, focals = pycolmap.Reconstruction(), dict(zip(rendered.poses, [400, 520, 430], strict=False))
    (tmp_path / "model").mkdir()
    for number, (name, focal) in enumerate(focals.items(), 1):
        camera = np.array([[focal, 0, 199.5], [0, focal, 151.5], [0, 0, 1]])
        Image.fromarray(rendered.renderer.render(camera, rendered.poses[name], (400, 304))).save(tmp_path / name)
        model.add_camera_with_trivial_rig(
            pycolmap.Camera.create_from_model_name(number, "PINHOLE", 2 * focal, 800, 608)
        )
        model.add_image_with_trivial_frame(
            pycolmap.Image(name=name, camera_id=number, image_id=number), pycolmap.Rigid3d()
        )
    model.write(tmp_path / "model")
    scene = oma.reconstruct(tmp_path, tmp_path / "out", intrinsics=tmp_path / "model", max_keypoints=500)
    assert {name: pose.K[:2].tolist() for name, pose in scene.poses.items()} == {
        name: [[focal, 0, 199.5], [0, focal, 151.5]] for name, focal in focals.items()
    }
    assert (
        pose_errors(model_poses(tmp_path / "out/sparse/0"), {name: rendered.poses[name] for name in focals}).max() < 0.3
    )


@pytest.mark.pitfall(21)
def test_one_folder_touches_pycolmap_and_the_declared_range_is_the_checked_one():
    sources = (ROOT / "oma_features").rglob("*.py")
    users = [path for path in sources if re.search(rb"(?m)^\s*(import|from) pycolmap", path.read_bytes())]
    assert {path.parent.name for path in users} == {"colmap"}
    needs = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    (declared,) = (each for each in needs if each.startswith("pycolmap"))
    lowest, beyond = re.fullmatch(r"pycolmap>=([\d.]+),<(\d+)", declared).groups()
    check_version(lowest)
    with pytest.raises(oma.OmaError, match=f"pip install '{declared}'"):
        check_version(f"{beyond}.0")


@pytest.mark.pitfall(29)
def test_a_saved_score_says_how_it_was_made(rendered, tmp_path, cli):
    options = "--max-keypoints", 150, "--max-size", 300, "--threshold-px", 1.25, "--seed", 4, "--no-refine"
    assert cli("evaluate", "stereo", rendered.folder, *options, "--out", tmp_path)[0] == 0
    (scores,) = json.loads((tmp_path / "scores.json").read_text())["results"].values()
    assert scores["settings"].items() >= {"max_keypoints": 150, "max_size": 300, "seed": 4, "refine": False}.items()
    assert scores["checkpoints"]["extractor"]["name"] == "lanet.oma-small"
    assert scores["protocol"]["threshold_px"] == 1.25
    assert scores["protocol"]["name"] == "exact"
    assert scores["protocol"]["estimator"]

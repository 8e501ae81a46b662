"""hloc's files, written and read here by its rules. `zoo/bridges.py` runs hloc itself."""

import json
import shutil
from itertools import combinations

import cv2
import h5py
import numpy as np
import pycolmap
import pytest
import torch
from PIL import Image

import oma_features as oma
from tests.helpers import SIZE, K, contents, motion, pose_errors, save_tagged

FAST = {"preset": "fast", "max_keypoints": 512}
TAGS = {"db/a_0.png": 1, "db/a_1.png": 6, "db/a_2.png": 1, "query.png": 8}
# The stored picture's axes, and the corner that its origin is in, of the upright one.
GRIDS = {1: ([[1, 0], [0, 1]], [0, 0]), 6: ([[0, 1], [-1, 0]], [1, 0]), 8: ([[0, -1], [1, 0]], [0, 1])}


@pytest.fixture(scope="module")
def phone(rendered, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hloc") / "images"
    (folder / "db").mkdir(parents=True)
    for path, (name, tag) in zip(rendered.paths, TAGS.items(), strict=False):
        save_tagged(np.array(Image.open(path)), folder / name, tag)
    (folder.parent / "pairs.txt").write_text("\n".join(map(" ".join, combinations(TAGS, 2))))
    return folder, dict(zip(TAGS, rendered.poses.values(), strict=False))


def upright(xy, name):
    axes, corner = GRIDS[TAGS[name]]
    return xy @ np.array(axes) + np.subtract(SIZE, 1) * corner


def key(*names, separator="/"):
    return separator.join(name.replace("/", "-") for name in names)


def epipolar_errors(features, matches, pair, truth):
    with h5py.File(features) as points, h5py.File(matches) as file:
        partners = file[key(*pair)]["matches0"][:]
        assert len(partners) == len(file[key(*pair)]["matching_scores0"]) == len(points[pair[0]]["keypoints"])
        rows = np.flatnonzero(partners != -1), partners[partners != -1]
        assert len(set(rows[1])) == len(rows[1])
        xy0, xy1 = (upright(points[name]["keypoints"][:][row], name) for name, row in zip(pair, rows, strict=True))
    pose = motion(*(truth[name][:3] for name in pair))
    F = np.linalg.inv(K).T @ np.cross(pose[:, 3], pose[:, :3].T).T @ np.linalg.inv(K)
    lines = np.c_[xy0, np.ones(len(xy0))] @ F.T
    return (lines * np.c_[xy1, np.ones(len(xy1))]).sum(1) / np.hypot(*lines.T[:2])


def test_the_stand_ins_write_true_matches_in_the_stored_grid(phone, tmp_path):
    (images, truth), pairs = phone, phone[0].parent / "pairs.txt"
    (tmp_path / "list.txt").write_text("# queries\nquery.png SIMPLE_PINHOLE 304 400 430 150 200\n")
    features = oma.hloc_extract(images, tmp_path, image_list=list(TAGS)[:3], **FAST)
    oma.hloc_extract(images, image_list=tmp_path / "list.txt", feature_path=features, overwrite=True, **FAST)
    before = features.read_bytes()
    matches = oma.hloc_match(pairs, features, tmp_path)
    assert features.read_bytes() == before
    with h5py.File(features) as file:
        group = file["db/a_1.png"]
        assert (group["keypoints"].dtype, group["keypoints"].attrs["uncertainty"]) == (np.float32, 1)
        assert group["image_size"][:].tolist() == [304, 400]
        assert group["descriptors"].shape[1] == len(group["scores"]) == 512
    for pair in list(combinations(TAGS, 2))[::5]:
        errors = epipolar_errors(features, matches, pair, truth)
        assert len(errors) > 80
        assert (np.mean(np.abs(errors) < 2.5) > 0.97, abs(np.median(errors)) < 0.15) == (True, True)

    found, matched = oma.read_hloc(images, features, matches)
    direct = oma.load("lanet.oma-small").extract(images / "query.png", max_keypoints=512)
    assert torch.allclose(found["query.png"].keypoints, direct.keypoints, atol=1e-3)
    assert torch.allclose(found["query.png"].descriptors, direct.descriptors, atol=2e-3)
    assert len(matched["db/a_2.png", "query.png"]) == len(errors)

    # Other settings are refused for the features; with new features, no old match is taken for done.
    with pytest.raises(oma.InputError, match="other weights or settings"):
        oma.hloc_extract(images, tmp_path, extractor="sift")
    oma.hloc_extract(images, tmp_path, extractor="sift", overwrite=True)
    errors = epipolar_errors(features, oma.hloc_match(pairs, features, tmp_path), pair, truth)
    assert np.mean(np.abs(errors) < 2.5) > 0.97
    read, direct = oma.read_hloc(images, features)[0]["query.png"], oma.SIFT().extract(images / "query.png")
    assert (read.orientations - direct.orientations).cos().min() > 0.999


def test_listed_images_are_found_however_they_are_written(phone, tmp_path):
    images = shutil.copytree(phone[0], tmp_path / "images")
    (tmp_path / "day.txt").write_text("./query.png\n")
    (tmp_path / "night.txt").write_text("db\\a_0.png\nquery.png\n")
    (pairs := tmp_path / "pairs").write_text("query.png db/a_0.png\nquery.png db/a_2.png")
    for listed in (tmp_path / "*.txt", [images / "db/a_2.png"]):
        features = oma.hloc_extract(images, tmp_path, image_list=listed, **FAST)
    assert len(oma.read_hloc(images, features, oma.hloc_match(pairs, features, tmp_path))[1]) == 2
    for wrong in ("typo.png", phone[0] / "query.png", "../day.txt"):
        with pytest.raises(oma.InputError, match="paths below that folder"):
            oma.hloc_extract(images, tmp_path, image_list=["query.png", wrong], **FAST)
    images.rename(tmp_path / "moved")
    with pytest.raises(oma.InputError, match="as image_dir"):
        oma.hloc_match(pairs, features, tmp_path)


def test_pycolmap_maps_the_export_as_hloc_would(phone, tmp_path, cli):
    (images, truth), database = phone, tmp_path / "database.db"
    code, stdout, _ = cli("export", "hloc", images, "--out", tmp_path, "--preset", "fast", "--json")
    assert (code, json.loads(stdout)["counts"]["verified_pairs"]) == (0, 6)
    pairs = [line.split() for line in (tmp_path / "pairs.txt").read_text().splitlines()]
    for pair in pairs:
        assert np.median(np.abs(epipolar_errors(tmp_path / "features.h5", tmp_path / "matches.h5", pair, truth))) < 0.1
    pycolmap.Database.open(database).close()
    pycolmap.import_images(database, images)
    with (
        pycolmap.Database.open(database) as opened,
        h5py.File(tmp_path / "features.h5") as features,
        h5py.File(tmp_path / "matches.h5") as matches,
    ):
        ids = {image.name: image.image_id for image in opened.read_all_images()}
        for name, image_id in ids.items():
            opened.write_keypoints(image_id, features[name]["keypoints"][:] + 0.5)
        for pair in pairs:
            partners = matches[key(*pair)]["matches0"][:]
            opened.write_matches(*map(ids.get, pair), np.c_[np.arange(len(partners)), partners][partners != -1])
    pycolmap.verify_matches(database, tmp_path / "pairs.txt")
    (model,) = pycolmap.incremental_mapping(database, images, tmp_path / "sfm", {"num_threads": 1}).values()
    assert model.num_reg_images() == 4

    # Its descriptors serve to match a query later.
    query = oma.hloc_extract(images, tmp_path / "query", image_list=["query.png"], **FAST)
    (tmp_path / "query.txt").write_text("query.png db/a_2.png")
    matches = oma.hloc_match(tmp_path / "query.txt", query, tmp_path, features_ref=tmp_path / "features.h5")
    with h5py.File(matches) as file:
        assert (file["query.png/db-a_2.png/matches0"][:] >= 0).sum() > 80


@pytest.fixture(scope="module")
def theirs(phone, tmp_path_factory):
    """OpenCV's SIFT in hloc's narrow types, with pairs in either order and under either separator."""
    folder, found = tmp_path_factory.mktemp("theirs"), {}
    with h5py.File(folder / "features.h5", "w") as file:
        for name in TAGS:
            grey = cv2.imread(str(phone[0] / name), cv2.IMREAD_GRAYSCALE | cv2.IMREAD_IGNORE_ORIENTATION)
            points, found[name] = cv2.SIFT_create(enable_precise_upscale=True).detectAndCompute(grey, None)
            file[f"{name}/keypoints"] = np.array([point.pt for point in points], np.float16)
            file[f"{name}/descriptors"], file[f"{name}/image_size"] = found[name].T.astype(np.float16), grey.shape[::-1]
    with h5py.File(folder / "matches.h5", "w") as file:
        for number, pair in enumerate(combinations(TAGS, 2)):
            pair = pair[::-1] if number % 2 else pair
            partners = np.full(len(found[pair[0]]), -1, np.int16)
            for match in cv2.BFMatcher(crossCheck=True).match(*map(found.get, pair)):
                partners[match.queryIdx] = match.trainIdx
            group = file.create_group(key(*pair, separator="/" if number < 4 else "_"))
            group["matches0"], group["matching_scores0"] = partners, np.ones(len(partners), np.float16)
    return folder / "features.h5", folder / "matches.h5"


@pytest.mark.parametrize(("refine", "limit"), [(True, 0.2), (False, 1)])
def test_reconstructing_from_hlocs_files(phone, theirs, tmp_path, refine, limit):
    images = shutil.copytree(phone[0], tmp_path / "images")
    shutil.copy(images / "query.png", images / "later.png")
    pairs = "auto" if refine else phone[0].parent / "pairs.txt"
    scene = oma.reconstruct(images, tmp_path / "out", hloc=theirs, intrinsics=K, refine=refine, pairs=pairs)
    assert (scene.summary["counts"]["pairs"], scene.summary["settings"]["extractor"]) == (6, str(theirs[0]))
    assert "no keypoints of later.png" in scene.left_out["later.png"]
    assert str(theirs[0].parent) not in (tmp_path / "out/report.html").read_text(encoding="utf-8")
    truth = {name: pose[:3] for name, pose in phone[1].items()}
    assert pose_errors({name: pose.cam_from_world for name, pose in scene.poses.items()}, truth).max() < limit


def test_our_matcher_takes_hlocs_features(phone, theirs, tmp_path):
    (tmp_path / "pairs.txt").write_text(" ".join(pair := list(TAGS)[:2]))
    with pytest.raises(oma.InputError, match="give image_dir"):
        oma.hloc_match(tmp_path / "pairs.txt", theirs[0], tmp_path)
    matches = oma.hloc_match(tmp_path / "pairs.txt", theirs[0], tmp_path, image_dir=phone[0])
    errors = epipolar_errors(theirs[0], matches, pair, phone[1])
    assert (len(errors) > 100, np.abs(errors).max() < 3) == (True, True)


def test_wrong_files_are_named_and_kept(phone, theirs, tmp_path, cli):
    images, before = phone[0], contents(theirs[0].parent)
    with pytest.raises(oma.InputError, match="not a file of hloc features from oma_features"):
        oma.hloc_extract(images, feature_path=theirs[0], overwrite=True)
    with pytest.raises(oma.InputError, match="not a file of hloc matches"):
        oma.hloc_match(images.parent / "pairs.txt", theirs[0], matches=theirs[1])
    with h5py.File(shutil.copy(theirs[1], tmp_path / "far.h5"), "a") as file:
        file["db-a_0.png/db-a_1.png/matches0"][0] = 30000
    with h5py.File(shutil.copy(theirs[0], tmp_path / "resized.h5"), "a") as file:
        file["query.png/image_size"][0] = 640
    for arguments, message in [
        (theirs[::-1], "features, then its matches"),
        ((images / "query.png", theirs[1]), "no HDF5 file"),
        ((theirs[0], tmp_path / "far.h5"), "outside their keypoints"),
        ((tmp_path / "resized.h5", theirs[1]), "was 640×400"),
        ((*theirs, "--pairs", "retrieval"), "leave out --pairs"),
    ]:
        code, _, error = cli("reconstruct", images, "--out", tmp_path / "out", "--hloc", *arguments)
        assert (code, message in error) == (1, True), error
    assert contents(theirs[0].parent) == before


@pytest.mark.pitfall(12)
@pytest.mark.parametrize(("name", "message"), [("db-a_0.png", "cannot tell"), ("my photo.png", "space")])
def test_names_that_hloc_cannot_hold_are_refused_first(phone, tmp_path, name, message):
    images = shutil.copytree(phone[0], tmp_path / "images")
    (images / "query.png").rename(images / name)
    for job in (oma.export_hloc, oma.hloc_extract):
        with pytest.raises(oma.InputError, match=message):
            job(images, tmp_path / "out")
    assert not (tmp_path / "out").exists()

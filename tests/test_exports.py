"""The exports, read back by the rules of the tools that they are for."""

import json
import runpy
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import pycolmap
import pytest
import trimesh
from PIL import ExifTags, Image, ImageOps
from scipy.ndimage import map_coordinates

import oma_features as oma
from oma_features.colmap.rectified import shots_of
from oma_features.core.photos import read_photos
from oma_features.formats.bop import BOPScene
from oma_features.formats.ply import write_cloud
from tests.helpers import ROOT, STORING, K, contents, save_tagged

FORMATS = ("nerfstudio", "splat", "bop")
CAMERAS = {
    "PINHOLE": [200, 206, 101.3, 72.6],
    "SIMPLE_RADIAL": [200, 96, 76, -0.08],
    "OPENCV": [200, 206, 101.3, 72.6, 0.06, -0.02, 0.004, -0.007],
    "FULL_OPENCV": [200, 206, 93, 79, 0.06, -0.02, 0.004, -0.007, 0.01, 0.02, 0, 0],
    "OPENCV_FISHEYE": [200, 206, 101.3, 72.6, 0.25, -0.01, 0.004, 0.002],
}
DOTS = np.array([[-0.27, -0.2, 1], [0.3, -0.15, 1.1], [0.02, 0.03, 0.9], [-0.2, 0.22, 1.2], [0.25, 0.16, 1]])


@dataclass
class Frame:
    path: Path
    mask: Path
    pose: np.ndarray
    K: np.ndarray  # With the first pixel's centre at (0, 0).
    distortion: tuple = (0, 0, 0, 0)
    fisheye: bool = False

    def project(self, xyz):
        seen, project = xyz @ self.pose[:3, :3].T + self.pose[:3, 3], cv2.fisheye if self.fisheye else cv2
        assert np.linalg.det(self.pose[:3, :3]) == pytest.approx(1)
        assert (seen[:, 2] > 0).all()
        zero = np.zeros(3)
        return project.projectPoints(seen[None], zero, zero, self.K, np.array(self.distortion, float))[0].reshape(-1, 2)


def matrix(fx, fy, cx, cy):
    return np.array([[fx, 0, cx - 0.5], [0, fy, cy - 0.5], [0, 0, 1]])


def read_nerfstudio(out):
    meta = json.loads((out / "transforms.json").read_text())
    for frame in meta["frames"]:
        f, fisheye = frame | meta, meta["camera_model"] == "OPENCV_FISHEYE"
        assert Image.open(out / f["file_path"]).size == (f["w"], f["h"])
        pose = np.diag([1, -1, -1, 1]) @ np.linalg.inv(f["transform_matrix"])
        terms = [f[key] for key in ("k1", "k2", *(("k3", "k4") if fisheye else ("p1", "p2")))]
        lens = matrix(f["fl_x"], f["fl_y"], f["cx"], f["cy"]), terms, fisheye
        yield Frame(out / f["file_path"], out / f.get("mask_path", "none"), pose, *lens)


def read_splat(out):
    for image in pycolmap.Reconstruction(out / "sparse/0").images.values():
        camera, path = image.camera, out / "images" / image.name
        assert (camera.model_name, Image.open(path).size) == ("PINHOLE", (camera.width, camera.height))
        lens = matrix(*camera.params[:2], camera.width / 2, camera.height / 2)  # Trainers ignore the principal point.
        yield Frame(path, out / "masks" / f"{path.stem}.png", image.cam_from_world().matrix(), lens)


def read_bop(out):
    cameras = json.loads((out / "scene_camera.json").read_text())
    for key, (truth,) in json.loads((out / "scene_gt.json").read_text()).items():
        (path,) = out.glob(f"rgb/{int(key):06}.*")
        pose = np.column_stack([np.reshape(truth["cam_R_m2c"], (3, 3)), truth["cam_t_m2c"]])
        yield Frame(path, out / f"mask_visib/{path.stem}_000000.png", pose, np.reshape(cameras[key]["cam_K"], (3, 3)))


def exported(kind, source, out, **options):
    """The frames by their names in the model."""
    names = getattr(oma, f"export_{kind}")(source, out, **options)["names"]
    frames = {frame.path.name: frame for frame in globals()[f"read_{kind}"](out)}
    assert len(frames) == len(names)
    return {name: frames[new] for name, new in names.items()}


def dotted_run(folder, camera_models, tags, pattern="{}.png"):
    """An output folder whose pictures show a dot at each projection of sparse/0's points, and whose masks hold one."""
    model, rng = pycolmap.Reconstruction(), np.random.default_rng(0)
    for number, name in enumerate(camera_models, 1):
        camera = pycolmap.Camera(camera_id=number, model=name, width=192, height=152, params=CAMERAS[name])
        model.add_camera_with_trivial_rig(camera)
    pixels = np.stack(np.meshgrid(np.arange(192), np.arange(152)), 2) + 0.5
    for number, tag in enumerate(tags, 1):
        name, camera = pattern.format(3 * number), model.camera(number % len(camera_models) + 1)
        pose = pycolmap.Rigid3d(pycolmap.Rotation3d(rng.normal(0, 0.01, 3)), rng.normal(0, 0.01, 3))
        xy = camera.img_from_cam(pose * DOTS)
        model.add_image_with_trivial_frame(pycolmap.Image(name, xy, camera.camera_id, number), pose)
        dots = np.exp(-((pixels[:, :, None] - xy) ** 2).sum(3) / (2 * 2.5**2))
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = tag
        for kind, levels in ("images", dots.sum(2)), ("masks", dots[..., 0] > 0.1):
            path = folder / kind / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path = path if kind == "images" else path.with_suffix(".png")
            Image.fromarray(np.rint(255 * levels).astype(np.uint8)).convert("RGB").save(path, exif=exif)
            if kind == "masks":
                ImageOps.exif_transpose(Image.open(path)).save(path)
    for row, xyz in enumerate(DOTS):
        model.add_point3D(xyz, pycolmap.Track([pycolmap.TrackElement(number, row) for number in model.images]))
    (folder / "sparse/0").mkdir(parents=True)
    model.write(folder / "sparse/0")
    (folder / "summary.json").write_text('{"generator": "oma_features", "job": "object"}')
    return folder


def as_shown(stored, tag):
    picture = Image.fromarray(stored.astype(np.float32))
    picture.getexif()[ExifTags.Base.Orientation] = tag
    return np.array(ImageOps.exif_transpose(picture))


def centroid(levels, near):
    left, top = np.rint(near).astype(int) - 11
    patch = levels[top : top + 23, left : left + 23].astype(float)
    return [left + patch.sum(0) @ np.arange(23) / patch.sum(), top + patch.sum(1) @ np.arange(23) / patch.sum()]


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("cameras", [*zip(CAMERAS), ("PINHOLE", "OPENCV"), ("OPENCV", "OPENCV_FISHEYE")], ids=",".join)
def test_points_project_onto_their_dots_in_every_orientation(kind, cameras, tmp_path):
    run = dotted_run(tmp_path / "run", cameras, range(1, 9))
    frames, given = exported(kind, run, tmp_path / "out"), pycolmap.Reconstruction(run / "sparse/0")
    unmixed = kind == "nerfstudio" and cameras != ("OPENCV", "OPENCV_FISHEYE")
    lenses = "opencv" if unmixed else "centred" if kind == "splat" else "pinhole"
    shots = shots_of(given, read_photos(run / "images")[0], lenses)
    assert len(frames) == len(shots) == 8
    for shot in shots:
        frame = frames[name := shot.view.photo.name]
        picture, xy = Image.open(frame.path), frame.project(DOTS)
        assert picture.getexif().get(ExifTags.Base.Orientation, 1) == 1
        # Resampled dots of 8 bits tell their places only this well. Planes of floats, redrawn alike, tell more.
        assert np.abs([centroid(np.array(picture)[..., 0], near) - near for near in xy]).max() < 0.03
        planes = [shot.redrawn(as_shown(plane, shot.view.photo.orientation)) for plane in np.mgrid[:152, :192] + 0.5]
        stored = np.transpose([map_coordinates(plane, xy.T[::-1], order=1) for plane in planes[::-1]])
        assert np.abs(stored - [point.xy for point in given.find_image_with_name(name).points2D]).max() < 0.001
        mask, (x, y) = np.array(Image.open(frame.mask)), np.rint(xy).astype(int).T
        assert (mask.shape, mask[y, x].tolist()) == (picture.size[::-1], [255, 0, 0, 0, 0])
        upright = np.array(Image.open(tmp_path / "run/masks" / name))[..., 0]
        assert np.nonzero(upright)[0].mean() / len(upright) == pytest.approx(y[0] / len(mask), abs=0.06)
    if kind == "splat":
        model = pycolmap.Reconstruction(tmp_path / "out/sparse/0")
        model.update_point_3d_errors()
        assert (model.compute_num_observations(), model.compute_mean_reprojection_error() < 1e-4) == (40, True)


@pytest.fixture(scope="module")
def phone_run(rendered, tmp_path_factory):
    """A reconstruction of JPEG photos, which a phone stored in four ways."""
    folder, tags = tmp_path_factory.mktemp("phone"), {"0.jpg": 1, "1.jpg": 6, "2.jpg": 3, "3.jpg": 8}
    (folder / "photos").mkdir()
    for path, (name, tag) in zip(rendered.paths, tags.items(), strict=False):
        save_tagged(np.array(Image.open(path)), folder / "photos" / name, tag)
    oma.reconstruct(folder / "photos", folder / "run", intrinsics=K, preset="fast")
    return folder / "run", tags


@pytest.mark.parametrize("kind", FORMATS)
def test_phone_photos_reproject_as_in_sparse_0(kind, phone_run, tmp_path):
    (run, tags), model = phone_run, pycolmap.Reconstruction(phone_run[0] / "sparse/0")
    xyz, frames = np.array([point.xyz for point in model.points3D.values()]), exported(kind, run, tmp_path)
    assert frames.keys() == tags.keys()
    for name, frame in frames.items():
        image = model.find_image_with_name(name)
        stored = image.camera.img_from_cam(image.cam_from_world() * xyz)
        # Pillow says which upright pixel is stored where.
        planes = [Image.fromarray(plane.astype(np.float32)) for plane in np.mgrid[:304, :400][::-1]]
        planes = np.stack([p.transpose(STORING[tags[name]]) if tags[name] > 1 else p for p in planes], 2)
        steps = np.array([planes[0, 1], planes[1, 0]]) - planes[0, 0]
        expected, centre = (planes[0, 0] + (xy - 0.5) @ steps for xy in (stored, image.camera.params[2:]))
        crop = centre - frame.K[:2, 2] if kind == "splat" else 0
        assert np.abs(frame.project(xyz) + crop - expected).max() < 0.01
    if kind == "nerfstudio":
        assert frames["0.jpg"].path.read_bytes() == (run.parent / "photos/0.jpg").read_bytes()
        assert len(trimesh.load(tmp_path / "points.ply").vertices) == len(xyz)


def test_a_scan_keeps_its_frame_numbers_and_dense_cloud_in_millimetres(tmp_path, cli):
    run, out = dotted_run(tmp_path / "run", ["PINHOLE"], [1, 1], "{:06}.jpg"), tmp_path / "out"
    write_cloud(run / "points.ply", trimesh.creation.box([1, 2, 2]).vertices, np.zeros((8, 3), np.uint8))
    code, stdout, _ = cli("export", "bop", run, "--out", out, "--mm-per-unit", 50, "--json")
    assert (code, json.loads(stdout)["names"]) == (0, {"000003.jpg": "000003.jpg", "000006.jpg": "000006.jpg"})
    frame, image = next(read_bop(out)), pycolmap.Reconstruction(run / "sparse/0").image(1)
    assert frame.project(50 * DOTS) + 0.5 == pytest.approx(np.array([point.xy for point in image.points2D]))
    assert BOPScene(out).instances["cam_from_object"][0] == pytest.approx(frame.pose)
    assert BOPScene(out).mask_file(3) == frame.mask
    info = json.loads((out / "models/models_info.json").read_text())["1"]
    assert (info["diameter"], info["min_x"], info["size_y"]) == pytest.approx((150, -25, 100))
    y, x = np.nonzero(Image.open(frame.mask))
    extent = {"bbox_visib": [x.min(), y.min(), np.ptp(x) + 1, np.ptp(y) + 1], "px_count_visib": len(x)}
    assert json.loads((out / "scene_gt_info.json").read_text())["3"] == [extent]


def exported_points(source, out):
    oma.export_nerfstudio(source, out)
    return np.unique(trimesh.load(out / "points.ply").vertices, axis=0)


@pytest.mark.parametrize("encoding", ["binary", "ascii"])
def test_a_scans_cloud_may_be_edited_and_serves_only_its_own_model(tmp_path, encoding):
    run, out = dotted_run(tmp_path / "run", ["PINHOLE"], [1, 1]), tmp_path / "out"
    # With alpha, 15 points have as many bytes as 16 of ours.
    xyz, dots = np.arange(45.0).reshape(15, 3), np.unique(DOTS, axis=0)
    trimesh.PointCloud(xyz, np.tile([10, 20, 30, 255], (15, 1))).export(run / "points.ply", encoding=encoding)
    assert exported_points(run, out) == pytest.approx(xyz)
    assert (trimesh.load(out / "points.ply").colors[:, :3] == [10, 20, 30]).all()
    assert exported_points(shutil.copytree(run / "sparse", run / "aligned"), out) == pytest.approx(dots)
    (run / "points.ply").write_text("notes")
    with pytest.raises(oma.InputError, match="save it as PLY"):
        oma.export_nerfstudio(run, out)
    # A reconstruction's points.ply goes stale when COLMAP adjusts the model.
    (run / "summary.json").write_text('{"generator": "oma_features"}')
    assert exported_points(run, out) == pytest.approx(dots)


def test_the_masks_are_those_that_the_run_used(tmp_path):
    run, out = dotted_run(tmp_path / "run", ["PINHOLE"], [1, 1]), tmp_path / "out"

    def masked(folder):
        (run / "summary.json").write_text(json.dumps({"generator": "oma_features", "mask_folder": folder}))
        return oma.export_splat(run, out)["masks"]

    assert not masked(None)
    assert masked(str(tmp_path / "before the move/masks"))
    (run / "masks").rename(tmp_path / "used")
    with pytest.raises(oma.InputError, match="give --masks"):
        masked(str(run / "masks"))
    (run / "masks").mkdir()
    assert masked(str(tmp_path / "used"))
    assert tmp_path.name not in (out / "export.json").read_text()


@pytest.mark.pitfall(12)
def test_awkward_names_become_flat_and_stay_apart(tmp_path):
    run = dotted_run(tmp_path / "run", ["PINHOLE"], [1, 1], "day 1/a.{}.png")
    model = pycolmap.Reconstruction(run / "sparse/0")
    (run / "images" / model.image(2).name).rename(run / "images/day 1_a_3.png")
    model.image(2).name = "day 1_a_3.png"
    (tmp_path / "plain").mkdir()
    model.write_binary(tmp_path / "plain")
    frames = exported("splat", tmp_path / "plain", tmp_path / "out", images=run / "images")
    assert sorted(frame.path.name for frame in frames.values()) == ["day 1_a_3.png", "day 1_a_3_.png"]


def test_an_export_replaces_only_itself(tmp_path, cli):
    run, out = dotted_run(tmp_path / "run", ["PINHOLE"], [1, 6]), tmp_path / "out"
    assert cli("export", "splat", run, "--out", out)[:2] == (0, f"2 images with masks are in {out}\n")
    (out / "trained.ply").write_text("mine")
    before = contents(tmp_path)
    for arguments, message in [
        (("splat", run, "--out", run), "did not write"),
        (("splat", out, "--out", out), "its own input"),
        (("nerfstudio", run, "--out", out), "an export for splat"),
        (("splat", run, "--out", out, "--images", tmp_path), "3.png"),
        (("splat", run, "--out", out, "--images", out / "images"), "mask"),
        (("splat", run, "--out", out, "--images", run / "images/3.png"), "give their folder"),
        (("splat", run / "images", "--out", out), "not a COLMAP model"),
        (("bop", run, "--out", tmp_path / "bop", "--mm-per-unit", 0), "above 0"),
    ]:
        code, _, error = cli("export", *arguments)
        assert (code, message in error) == (1, True), error
    assert contents(tmp_path) == before
    shutil.rmtree(run / "masks")
    oma.export_splat(run, out)
    assert sorted(path.name for path in out.glob("[!.]*")) == ["export.json", "images", "sparse", "trained.ply"]


def test_the_example_makes_a_folder_for_splatting(rendered, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["example", str(rendered.images)])
    runpy.run_path(str(ROOT / "examples" / "colmap_to_splat.py"))
    assert "6 images" in capsys.readouterr().out
    assert len(list(read_splat(tmp_path / "work/splat"))) == 6

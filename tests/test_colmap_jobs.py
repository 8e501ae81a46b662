"""`oma colmap`, on databases and models that pycolmap made."""

import json
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pycolmap
import pytest
from PIL import Image

import oma_features as oma
from oma_features.sfm import pairs, screening
from tests.helpers import SIZE, K, contents, model_poses, open_as_colmap_3, pose_errors, save_tagged, write_truth

FAST = {"preset": "fast", "max_keypoints": 512}
PINHOLE = {"camera_model": "PINHOLE", "camera_params": "430,436,204.5,148.5"}


def new_database(path, images, mode=pycolmap.CameraMode.SINGLE):
    pycolmap.Database.open(path).close()
    pycolmap.import_images(path, images, mode, options=PINHOLE)
    return path


def setup_of(path):
    with pycolmap.Database.open(path) as database:
        tables = (getattr(database, f"read_all_{table}")() for table in ("cameras", "rigs", "frames", "images"))
        return [[(repr(row), getattr(row, "params", np.zeros(0)).tolist()) for row in table] for table in tables]


def centre_error(found, truth):
    """Without any alignment, as a share of the distance between neighbouring cameras."""
    centres = [np.array([-poses[n][:3, :3].T @ poses[n][:3, 3] for n in truth]) for poses in (found, truth)]
    return np.linalg.norm(centres[0] - centres[1], axis=1).max() / np.linalg.norm(centres[1][0] - centres[1][1])


@pytest.fixture(scope="module")
def rigged(rendered, tmp_path_factory):
    """The views as three shots of a rig of two cameras: its images, its database and its true poses."""
    folder, truth = tmp_path_factory.mktemp("rigged"), {}
    scene = rendered.renderer
    right_from_left = pycolmap.Rigid3d(pycolmap.Rotation3d([0, 0.03, 0]), [-0.3, 0, 0])
    for number, pose in enumerate(list(rendered.poses.values())[:3]):
        left = pycolmap.Rigid3d(pose[:3])
        for side, each in ("left", left), ("right", right_from_left * left):
            (folder / "images" / side).mkdir(parents=True, exist_ok=True)
            truth[name := f"{side}/{number}.png"] = np.vstack([each.matrix(), [0, 0, 0, 1]])[: len(pose)]
            Image.fromarray(scene.render(K, truth[name], SIZE)).save(folder / "images" / name)
    path = new_database(folder / "rig.db", folder / "images", pycolmap.CameraMode.PER_FOLDER)
    cameras = [pycolmap.RigConfigCamera(ref_sensor=True, image_prefix="left/")]
    cameras.append(pycolmap.RigConfigCamera(image_prefix="right/", cam_from_rig=right_from_left))
    with pycolmap.Database.open(path) as database:
        pycolmap.apply_rig_config([pycolmap.RigConfig(cameras=cameras)], database)
        for image_id in (1, 2):  # As if another extractor and matcher had run.
            database.write_keypoints(image_id, np.ones((9000, 2), np.float32))
        database.write_matches(1, 2, np.array([[8999, 8999]], np.uint32))
    return folder / "images", path, truth


def test_a_rig_is_filled_mapped_triangulated_and_extended(rigged, rendered, tmp_path, cli):
    (images, database, truth), filled = rigged, tmp_path / "filled.db"
    before = database.read_bytes()
    code, stdout, _ = cli("colmap", "fill", database, images, "--out", filled, "--preset", "fast", "--json")
    assert (code, json.loads(stdout)["counts"]["verified_pairs"], database.read_bytes() == before) == (0, 15, True)
    assert setup_of(filled) == setup_of(shutil.copy(database, tmp_path))
    options = {"ba_refine_focal_length": False, "ba_refine_sensor_from_rig": False, "num_threads": 1, "random_seed": 0}
    (model,) = pycolmap.incremental_mapping(filled, images, tmp_path / "sparse", options).values()
    known = model_poses(tmp_path / "sparse/0")
    assert (model.num_rigs(), model.num_frames()) == (1, 3)
    assert pose_errors(known, truth).max() < 0.5

    images = shutil.copytree(images, tmp_path / "images")
    shutil.copy(rendered.paths[3], images)
    same = oma.colmap_triangulate(tmp_path, images, tmp_path / "same", **FAST)
    more = oma.colmap_extend(tmp_path, images, tmp_path / "more", intrinsics=K, **FAST)
    for scene in (same, more):
        found = model_poses(scene.folder / "sparse/0")
        assert all(np.abs(found[name] - known[name]).max() < 1e-12 for name in known)
        assert scene.models[0].find_image_with_name("right/0.png").frame.rig.num_sensors() == 2
    assert pose_errors(found, truth | {"3.png": rendered.poses["3.png"]}).max() < 0.5


def test_filling_in_place_follows_exif_and_names_missing_images(rendered, tmp_path):
    (photos := tmp_path / "photos").mkdir()
    for number, tag in enumerate([1, 3, 1, 1]):
        save_tagged(np.array(Image.open(rendered.paths[number])), photos / f"photo {number}.jpg", tag)
    database = new_database(tmp_path / "database.db", photos)
    (photos / "photo 3.jpg").unlink()
    summary = oma.colmap_fill(database, photos, in_place=True, **FAST)
    assert list(summary["left_out"]) == ["photo 3.jpg"]
    with pycolmap.Database.open(database) as opened:
        ids = [opened.read_image_with_name(f"photo {number}.jpg").image_id for number in (0, 1)]
        rows = opened.read_two_view_geometry(*ids).inlier_matches.T
        xy0, xy1 = (opened.read_keypoints(image_id)[row] for image_id, row in zip(ids, rows, strict=True))
    pose0, pose1 = (rendered.poses[name] for name in ("0.png", "1.png"))
    x, y = (xy0 - 0.5).round().astype(int).T
    rays = np.c_[xy0 - 0.5, np.ones(len(x))] @ np.linalg.inv(K).T * rendered.renderer.depth(K, pose0, SIZE)[y, x, None]
    seen = ((rays - pose0[:3, 3]) @ pose0[:3, :3] @ pose1[:3, :3].T + pose1[:3, 3]) @ K.T
    assert np.abs(np.median(seen[:, :2] / seen[:, 2:] + 0.5 - (SIZE - xy1), 0)).max() < 0.05


def test_filling_leaves_an_older_database_in_its_own_form(rendered, tmp_path):
    database = new_database(tmp_path / "database.db", rendered.images)
    (tmp_path / "pairs.txt").write_text("0.png 1.png")
    with closing(sqlite3.connect(database)) as connection:
        connection.executescript("""
            DROP TABLE pose_priors;
            CREATE TABLE pose_priors (image_id INTEGER PRIMARY KEY, position BLOB, coordinate_system INTEGER);
            INSERT INTO pose_priors VALUES (1, zeroblob(24), 0);
            ALTER TABLE two_view_geometries DROP COLUMN tvec;
            PRAGMA user_version = 3900;
        """)
        queries = "SELECT sql FROM sqlite_master", "SELECT * FROM pose_priors", "PRAGMA user_version"
        before = [connection.execute(query).fetchall() for query in queries]
        oma.colmap_fill(database, rendered.images, in_place=True, pairs=tmp_path / "pairs.txt", **FAST)
        assert [connection.execute(query).fetchall() for query in queries] == before
        assert connection.execute("SELECT rows > 100 FROM two_view_geometries").fetchall() == [(1,)]


def test_triangulated_points_lie_on_the_true_surface(rendered, tmp_path, cli):
    code, *_ = cli("colmap", "triangulate", rendered.folder / "truth", rendered.images, "--out", tmp_path)
    model = pycolmap.Reconstruction(tmp_path / "sparse/0")
    assert (code, centre_error(model_poses(tmp_path / "sparse/0"), rendered.poses) < 1e-9) == (0, True)
    assert model.camera(1).params.tolist() == [430, 436, 204.5, 148.5]
    image = model.find_image_with_name("2.png")
    seen = image.get_observation_points2D()
    points, (x, y) = [model.point3D(each.point3D_id) for each in seen], np.array([each.xy for each in seen], int).T
    depths = (image.cam_from_world() * np.array([point.xyz for point in points]))[:, 2]
    assert len(points) > 500
    assert np.median(np.abs(depths / rendered.renderer.depth(K, rendered.poses["2.png"], SIZE)[y, x] - 1)) < 0.002
    colours = np.array(Image.open(rendered.images / "2.png"))[y, x].astype(int)
    assert np.median(np.abs(colours - [point.color for point in points])) < 6
    open_as_colmap_3(tmp_path / "database.db")
    assert (tmp_path / "report.html").exists()
    assert oma.export_splat(tmp_path, tmp_path / "splat")["images"] == 6


@pytest.fixture(scope="module")
def sift_model(rendered, tmp_path_factory):
    """COLMAP's own SIFT points, in the true poses of the first four views."""
    folder, poses = tmp_path_factory.mktemp("sift"), dict(list(rendered.poses.items())[:4])
    write_truth(folder / "truth", poses)
    one, database = {"num_threads": 1}, folder / "database.db"
    pycolmap.extract_features(
        database, rendered.images, [*poses], pycolmap.CameraMode.SINGLE, reader_options=PINHOLE, extraction_options=one
    )
    pycolmap.match_exhaustive(database, matching_options=one)
    pycolmap.triangulate_points(pycolmap.Reconstruction(folder / "truth"), database, rendered.images, folder)
    return folder


@pytest.mark.parametrize(("options", "cameras", "limit"), [({}, 1, 0.01), ({"single_camera": True}, 2, 0.3)])
def test_extending_adds_true_poses_and_changes_nothing(sift_model, rendered, photos, tmp_path, options, cameras, limit):
    Image.new("RGB", SIZE).save(photos / "blank.png")
    scene = oma.colmap_extend(sift_model, photos, tmp_path / "out", **FAST, **options)
    old, new = pycolmap.Reconstruction(sift_model), pycolmap.Reconstruction(tmp_path / "out/sparse/0")
    assert (list(scene.left_out), scene.summary["counts"]["added"], new.num_cameras()) == (["blank.png"], 2, cameras)
    assert centre_error(model_poses(tmp_path / "out/sparse/0"), rendered.poses) < limit
    assert new.camera(1).params.tolist() == old.camera(1).params.tolist()
    assert new.num_points3D() > old.num_points3D() > 100
    for point_id, point in old.points3D.items():
        assert (new.point3D(point_id).xyz == point.xyz).all()
        assert new.point3D(point_id).track == point.track
    new.update_point_3d_errors()
    assert new.is_valid()
    assert new.compute_mean_reprojection_error() < 0.4
    with pycolmap.Database.open(tmp_path / "out/database.db") as database:
        assert all(database.num_keypoints_for_image(i) == image.num_points2D() for i, image in new.images.items())


@pytest.mark.parametrize("listed", [False, True])
def test_extending_with_retrieved_or_listed_pairs(sift_model, rendered, tmp_path, monkeypatch, listed):
    monkeypatch.setattr(pairs, "MATCH_ALL_UP_TO", 2)
    monkeypatch.setattr(pairs, "SCREEN_ALL_UP_TO", 2)
    monkeypatch.setattr(screening, "PARTNERS", 2)
    monkeypatch.setattr(pairs, "RETRIEVED", 2)
    (tmp_path / "pairs.txt").write_text("2.png 4.png\n3.png 4.png\n4.png 5.png\n3.png 5.png\n")
    how = tmp_path / "pairs.txt" if listed else "auto"
    scene = oma.colmap_extend(sift_model, rendered.images, tmp_path / "out", pairs=how, **FAST)
    assert scene.summary["counts"]["pairs"] < 15
    assert centre_error(model_poses(tmp_path / "out/sparse/0"), rendered.poses) < 0.02


def test_a_model_is_extended_though_an_old_photo_is_gone(sift_model, photos, tmp_path):
    (photos / "0.png").unlink()
    scene = oma.colmap_extend(sift_model, photos, tmp_path / "out", **FAST)
    assert (list(scene.left_out), scene.models[0].num_reg_images()) == (["0.png"], 6)
    assert "1 image could not be read" in (tmp_path / "out/report.html").read_text(encoding="utf-8")


@pytest.mark.pitfall(20)
def test_a_database_is_not_filled_with_pairs_that_were_not_verified(tmp_path):
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (2, *SIZE[::-1]), np.uint8)):
        Image.fromarray(pixels).save(tmp_path / f"{number}.png")
    before = (database := new_database(tmp_path / "database.db", tmp_path)).read_bytes()
    with pytest.raises(oma.ReconstructionError, match="None of the 1 pairs tried could be verified"):
        oma.colmap_fill(database, tmp_path, in_place=True, **FAST)
    assert database.read_bytes() == before


@pytest.mark.pitfall(20)
def test_bad_input_is_named_and_changes_nothing(rendered, photos, tmp_path, cli):
    database, out = new_database(tmp_path / "database.db", photos), tmp_path / "out"
    pycolmap.Database.open(tmp_path / "empty.db").close()
    shutil.copytree(rendered.folder / "truth", tmp_path / "run/sparse/0")
    small = shutil.copytree(photos, tmp_path / "small")
    Image.open(photos / "1.png").reduce(2).save(small / "1.png")
    before = contents(tmp_path)
    for arguments, message in [
        (("fill", database, photos), "either --out"),
        (("fill", database, photos, "--out", database), "exists already: give another --out, or --in-place"),
        (("fill", tmp_path / "none.db", photos, "--in-place"), "no database"),
        (("fill", photos / "0.png", photos, "--in-place"), "as a COLMAP database"),
        (("fill", tmp_path / "empty.db", photos, "--in-place"), "has no images"),
        (("fill", database, tmp_path, "--in-place"), "0.png"),
        (("fill", database, small, "--in-place"), "200×152"),
        (("triangulate", photos, photos, "--out", out), "not a COLMAP model"),
        (("triangulate", tmp_path / "run", photos, "--out", tmp_path / "run"), "would replace the model"),
        (("extend", tmp_path / "run", photos, "--out", out), "that the model lacks"),
    ]:
        code, _, error = cli("colmap", *arguments)
        assert (code, message in error) == (1, True), error
    assert contents(tmp_path) == before


def test_an_unrelated_photo_is_not_added(sift_model, photos, tmp_path):
    (photos / "5.png").unlink()
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (304, 400, 3), np.uint8)).save(photos / "4.png")
    with pytest.raises(oma.ReconstructionError, match=r"4\.png: It matches none"):
        oma.colmap_extend(sift_model, photos, tmp_path / "out", **FAST)
    assert not (tmp_path / "out/sparse/0").exists()

from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pycolmap
import pytest

import oma_features as oma
from oma_features.colmap.cameras import make_views
from oma_features.colmap.database import VerifiedPair, write_database
from oma_features.colmap.native import quiet_colmap
from oma_features.core.orientation import STORED_AXES
from oma_features.core.photos import Lens, Photo
from oma_features.formats.intrinsics import Calibration
from tests.helpers import SIZE, K


def photo(name="a.jpg", size=SIZE, orientation=1, **lens):
    return Photo(name, Path(name), size, orientation, Lens(**lens), name)


@pytest.mark.pitfall(1, 3)
@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize(
    ("terms", "fisheye"),
    [
        ((), False),
        ((-0.1, 0.02, 0.004, -0.007), False),
        ((-0.1, 0, 0.004, 0, 0.01), False),
        ((0.05, -0.01, 0, 0), True),
    ],
)
def test_cameras_project_as_opencv_does(orientation, terms, fisheye):
    points = np.random.default_rng(orientation).uniform([-1, -1, 3], [1, 1, 5], (30, 3))
    project = cv2.fisheye.projectPoints if fisheye else cv2.projectPoints
    xy = project(points[None], np.zeros(3), np.zeros(3), K, np.array(terms or [0.0] * 4))[0].reshape(-1, 2)
    (view,) = make_views([photo(orientation=orientation)], Calibration(K, terms, fisheye))
    stored_from_upright = np.eye(4)[:3]
    stored_from_upright[:2, :2] = STORED_AXES[orientation]
    np.testing.assert_allclose(view.camera.img_from_cam(points @ stored_from_upright[:, :3].T), view.to_colmap(xy))
    upright_K, pose = view.upright(stored_from_upright)
    np.testing.assert_allclose(upright_K, K)
    np.testing.assert_allclose(pose, np.eye(4)[:3])


@pytest.mark.pitfall(19)
def test_intrinsics_rescale_with_the_image():
    (view,) = make_views([photo(size=(200, 152))], Calibration(K, size=SIZE))
    np.testing.assert_allclose(view.camera.params, [215, 218, 102.25, 74.25])


def test_portrait_and_landscape_shots_share_a_camera():
    photos = [photo("a.jpg", SIZE[::-1], 6), photo("b.jpg"), photo("c.jpg", orientation=3)]
    assert [view.camera.params.tolist() for view in make_views(photos, K)] == [[430, 436, 204.5, 148.5]] * 3
    assert {view.camera.camera_id for view in make_views(photos, K)} == {1}


def test_cameras_are_shared_by_exif_and_size():
    def ids(photos, **options):
        return [view.camera.camera_id for view in make_views(photos, **options)]

    phones = [photo(name, camera="X", focal_35mm=focal) for name, focal in zip("abc", (26, 52, 26), strict=True)]
    bare = [photo("d"), photo("e")]
    assert ids(phones + bare) == [1, 2, 1, 3, 3]
    assert ids([*bare, photo("f", (640, 480))]) == [1, 2, 3]
    assert ids(phones, shared=True) == [1, 1, 1]
    assert ids(phones, shared=False) == [1, 2, 3]
    (view,) = make_views([photo(size=(3600, 2400), focal_35mm=50)])
    assert (view.source, view.camera.focal_length) == ("exif", pytest.approx(5000))


def test_a_lone_cameras_file_serves(tmp_path):
    (tmp_path / "cameras.txt").write_bytes(b"# list\r\n7 SIMPLE_RADIAL 800 608 900 400 304 0.1\r\n")
    assert make_views([photo()], tmp_path)[0].camera.params.tolist() == [450, 200, 152, 0.1]


@pytest.mark.parametrize(
    ("photos", "options", "cause"),
    [
        ([photo(), photo("b.jpg", (300, 300))], {"intrinsics": K}, "b.jpg is stored as 300×300"),
        ([photo(size=(100, 76))], {"intrinsics": K}, "another size"),
        ([photo(size=(1600, 1216))], {"intrinsics": K}, "another size"),
        ([photo()], {"intrinsics": K, "model": "OPENCV"}, "stay fixed"),
        ([photo()], {"model": "WIDE"}, "Unknown camera model"),
        ([photo(), photo("b.jpg", (300, 300))], {"shared": True}, "One camera cannot"),
    ],
)
def test_cameras_that_cannot_be_right_are_refused(photos, options, cause):
    with pytest.raises(oma.InputError, match=cause):
        make_views(photos, **options)


GOOD = VerifiedPair(0, 1, np.array([[0, 1], [2, 2]]), np.eye(3))


@pytest.mark.pitfall(20)
@pytest.mark.parametrize(
    "pairs",
    [
        [replace(GOOD, indices=np.array([[0, 3]]))],
        [replace(GOOD, indices=np.array([[-1, 0]]))],
        [replace(GOOD, indices=np.array([[0, 1], [0, 1]]))],
        [replace(GOOD, image1=0)],
        [replace(GOOD, image1=2)],
        [GOOD, replace(GOOD, image0=1, image1=0)],
    ],
)
def test_bad_matches_never_reach_colmap(tmp_path, pairs):
    with pytest.raises(oma.InputError):
        write_database(tmp_path / "db", make_views([photo("a"), photo("b")]), [np.zeros((3, 2))] * 2, pairs)
    assert not (tmp_path / "db").exists()


@pytest.mark.pitfall(3, 20)
def test_a_database_has_colmaps_frame_and_is_never_overwritten(tmp_path):
    arguments = tmp_path / "db", make_views([photo("a"), photo("b")], K), [np.zeros((3, 2))] * 2, [GOOD]
    write_database(*arguments)
    with pycolmap.Database.open(tmp_path / "db") as database:
        assert database.read_keypoints(1).tolist() == [[0.5, 0.5]] * 3
        assert database.read_two_view_geometry(1, 2).config == pycolmap.TwoViewGeometryConfiguration.CALIBRATED
        assert (database.num_frames(), database.num_rigs(), database.num_inlier_matches()) == (2, 1, 2)
    with pytest.raises(oma.InputError, match="exists already"):
        write_database(*arguments)


@pytest.mark.pitfall(21)
@pytest.mark.parametrize("version", ["3.13.0", "4.1.9", "5.0.0.dev0"])
def test_an_untested_pycolmap_is_refused(monkeypatch, version):
    monkeypatch.setattr(pycolmap, "__version__", version)
    with pytest.raises(oma.OmaError, match=f"pycolmap {version} is installed"), quiet_colmap():
        pass


@pytest.mark.parametrize("centre", [(400, 304), (100, 76), (152, 200), (304, 400)])
def test_a_matrix_for_a_resized_or_turned_copy_is_refused(centre):
    photo = Photo("a.jpg", Path("a.jpg"), SIZE, 1, Lens(), "")
    with pytest.raises(oma.InputError, match="another size"):
        make_views([photo], [[400, 0, centre[0]], [0, 400, centre[1]], [0, 0, 1]])
    cropped = make_views([photo], [[400, 0, 180], [0, 400, 110], [0, 0, 1]])[0]
    np.testing.assert_allclose(cropped.K[:2, 2], [180.5, 110.5])


def test_the_sensors_matrix_fits_photos_that_are_all_tagged_as_turned():
    (view,) = make_views([Photo("a.jpg", Path("a.jpg"), SIZE[::-1], 6, Lens(), "")], K)
    np.testing.assert_allclose(view.camera.params, [430, 436, 204.5, 148.5])

import json

import cv2
import numpy as np
import pytest

import oma_features as oma
from oma_features.formats.intrinsics import read_calibration
from oma_features.formats.pair_lists import read_pairs
from oma_features.pipelines.settings import Settings

K = [[500.5, 0, 320.25], [0, 501, 240], [0, 0, 1]]
DISTORTION = (-0.1, 0.02, 0.001, -0.002, 0.003)
ROS = f"""image_width: 640
image_height: 480
camera_name: front
camera_matrix:
  rows: 3
  cols: 3
  data: {np.ravel(K).tolist()}
distortion_model: plumb_bob
distortion_coefficients:
  rows: 1
  cols: 5
  data: {list(DISTORTION)}
"""
NAMES = ["a.jpg", "b c.jpg", "sub/d,e.PNG"]


def saved(tmp_path, text, name="file.txt"):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return tmp_path / name


@pytest.mark.parametrize(
    "text",
    [
        "500.5 0 320.25\n0 501 240\n0 0 1",
        "\ufeffCamera 2\r\n\r\n500.5,0,320.25,\r\n0,501,240,\r\n0,0,1,\r\n,,,\r\n",
        "500,5;0;320,25\r0;501;240\r0;0;1",
        "500,5\t0\t320,25\n0\t501\t240\n0\t0\t1",
        '"500,5","0","320,25"\n"0","501","240"\n"0","0","1"',
        "# 640 480\nK = [5.005e+02, 0, 320.25; 0, 501, 240; 0, 0, 1]",
        str(np.array(K)),
        repr(np.array(K)),
        json.dumps(K, indent=1),
        json.dumps({"cam_K": np.ravel(K).tolist()}),
        json.dumps({"FX": 500.5, "fy": 501, "cx": 320.25, "cy": 240}),
    ],
)
def test_a_matrix_as_people_save_it(tmp_path, text):
    calibration = read_calibration(saved(tmp_path, text))
    assert calibration.K.tolist() == K
    assert not any(calibration.distortion)


@pytest.mark.parametrize("name", ["opencv.yml", "opencv.xml", "opencv.json", "ros.yaml", "ros.txt"])
def test_calibration_files(tmp_path, name):
    if name.startswith("ros"):
        saved(tmp_path, ROS, name)
    else:
        storage = cv2.FileStorage(str(tmp_path / name), cv2.FILE_STORAGE_WRITE)
        content = {"image_width": 640, "image_height": 480, "camera_matrix": np.array(K)}
        for key, value in (content | {"distortion_coefficients": np.array(DISTORTION)}).items():
            storage.write(key, value)
        storage.release()
    calibration = read_calibration(tmp_path / name)
    assert (calibration.K.tolist(), calibration.distortion, calibration.size) == (K, DISTORTION, (640, 480))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "3×3"),
        ("500 500 320 240", "3×3"),
        ("500 0 320\n0 500 240\n0 0 1\n-0.1 0.02 0 0", "3×3"),
        ("500 0 0\n0 500 0\n320 240 1", "transposed"),
        ("-500 0 320\n0 500 240\n0 0 1", "positive"),
        ("500 9 320\n0 500 240\n0 0 1", "skew"),
        ('{"focal": 500}', "no camera matrix"),
        ('{"K": [500, 0', "not a calibration file"),
        (json.dumps({"K": K, "distortion_model": "division"}), "division"),
        (json.dumps({"K": K, "lens_distortion_terms": [0.1]}), "lens_distortion_terms"),
        (b"\x81\x8d\x8f", "save it as UTF-8"),
    ],
)
def test_bad_intrinsics_name_the_cause(tmp_path, text, cause):
    with pytest.raises(oma.InputError, match=cause):
        read_calibration(saved(tmp_path, text))


@pytest.mark.parametrize(
    "text",
    [
        "a.jpg b c.jpg\na.jpg sub/d,e.PNG\n",
        ',score,first,second\n0,0.5,a.jpg,b c.jpg\n1,0.25,a.jpg,"sub/d,e.PNG"\n',
        '\ufeffMy pairs\r\nfirst,second\r\n\r\na.jpg,b c.jpg\r\n,\r\n"a.jpg","sub/d,e.PNG"\r\n',
        "# x.jpg y.jpg\nA.JPG;B C.JPG;0.9\n./a.jpg;sub\\d,e.png;0.5\nb c.jpg;a.jpg;0.9\na.jpg;a.jpg;1",
    ],
)
def test_a_pair_list_as_people_save_it(tmp_path, text):
    assert read_pairs(saved(tmp_path, text), NAMES) == [("a.jpg", "b c.jpg"), ("a.jpg", "sub/d,e.PNG")]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no pairs"),
        ("a b", "no pairs"),
        ("a.jpg z.jpg", "line 1: 'z.jpg' is not"),
        ("a.jpg b c.jpg\na b", "line 2"),
    ],
)
def test_bad_pair_lists_name_the_line(tmp_path, text, cause):
    with pytest.raises(oma.InputError, match=cause):
        read_pairs(saved(tmp_path, text), NAMES)


@pytest.mark.parametrize(
    "text", ['{"preset": "fast", "seed": 3, "max_size": 64}', 'Preset="fast"\nseed=3\nmax-size=64']
)
def test_options_override_the_file_which_overrides_the_preset(tmp_path, text):
    settings = Settings.resolve({"settings": saved(tmp_path, text), "seed": 5, "max_size": None})
    assert (settings.seed, settings.max_size, settings.max_keypoints) == (5, 64, 1024)


@pytest.mark.parametrize(
    "options",
    [
        {"max_keypionts": 5},
        {"preset": "quick"},
        {"max_size": "big"},
        {"threads": 0},
        {"refine": "no"},
        {"extractor": 3},
    ],
)
def test_bad_options_are_named(options):
    with pytest.raises(oma.InputError, match=next(iter(options))):
        Settings.resolve(options)


@pytest.mark.parametrize("lens", [{"camera_model": "OPENCV_FISHEYE"}, {"model": "fisheye"}, {"fisheye": True}])
@pytest.mark.parametrize("size", ["resolution", "size", "DIM"])
def test_other_names_for_the_lens_and_the_size(tmp_path, lens, size):
    content = {"K": K, "coeffs": [0.1, 0.2, 0.3, 0.4], size: [640, 480]} | lens
    found = read_calibration(saved(tmp_path, json.dumps(content), "k.json"))
    assert (found.fisheye, found.size, found.distortion) == (True, (640, 480), (0.1, 0.2, 0.3, 0.4))
    with pytest.raises(oma.InputError, match="both its width and its height"):
        read_calibration(saved(tmp_path, json.dumps({"K": K, "width": 640}), "k.json"))


def test_another_matcher_leaves_out_a_files_ratio(tmp_path):
    path = saved(tmp_path, '{"ratio": 0.8}', "tuned.json")
    assert [Settings.resolve({"settings": path, "matcher": name}).ratio for name in (None, "adalam")] == [0.8, None]

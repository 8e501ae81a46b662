import json
import shutil
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import pycolmap
import pytest
from PIL import Image

import oma_features as oma
from oma_features.core import limits
from oma_features.pipelines import clips
from oma_features.pipelines.settings import Settings
from oma_features.synthetic.renderer import look_at
from tests.helpers import SIZE, K, auc5, contents, model_poses, write_truth
from tests.test_video import write_video

BLACK, PAUSE = range(3), range(21, 51)
QUICK = {"max_keypoints": 400, "growth_rounds": 0, "pairs": "sequential"}


@dataclass
class Film:
    video: Path
    angles: list
    poses: dict
    blurred: list
    seconds: np.ndarray


@pytest.fixture(scope="module")
def film(rendered, tmp_path_factory):
    """An arc of 81°, from a phone held upright. Its frame rate varies, and every other frame is blurred."""
    folder, rng = tmp_path_factory.mktemp("film"), np.random.default_rng(0)
    angles = [0] * len(BLACK) + [*np.arange(0, 27, 1.5), *[27] * len(PAUSE), *np.arange(28.5, 82, 1.5)]
    places = {a: np.array([2.7 * np.cos(np.radians(a)), 2.7 * np.sin(np.radians(a)), 1.8]) for a in angles}
    cameras = {angle: look_at(place, np.array([0, 0, 0.2])) for angle, place in places.items()}
    pictures = {angle: rendered.renderer.render(K, pose, SIZE, samples=1) for angle, pose in cameras.items()}
    frames = [cv2.GaussianBlur(pictures[a], (0, 0), 0.6) * np.uint8(i not in BLACK) for i, a in enumerate(angles)]
    blurred = [number for number in range(len(BLACK), len(frames)) if number % 2]
    for number in blurred:
        frames[number] = cv2.blur(frames[number], (9, 1) if number % 4 == 1 else (1, 9))
    milliseconds = np.cumsum(rng.integers(20, 60, len(frames)))
    write_video(folder / "video.mp4", [np.rot90(frame) for frame in frames], milliseconds.tolist(), rotation=-90)
    poses = {f"{number:06}.jpg": cameras[angle] for number, angle in enumerate(angles)}
    write_truth(folder / "truth", poses)
    return Film(folder / "video.mp4", angles, poses, blurred, (milliseconds - milliseconds[0]) / 1000)


@pytest.fixture(scope="module")
def scene(film, tmp_path_factory):
    return oma.reconstruct(film.video, tmp_path_factory.mktemp("model"), intrinsics=K, **QUICK)


def numbers_in(runs):
    ends = [[*map(int, run.split(" to "))] for run in runs.split(", ")]
    return [number for run in ends for number in range(run[0], run[-1] + 1)]


def frames_of(video, out, every=None):
    """The chosen files' content, and the notes on them."""
    (out / "staging").mkdir(parents=True, exist_ok=True)
    photos, _, notes = clips.Clip(video, out, None, every, Settings.resolve({})).write_frames(out / "staging", len)
    return {photo.name: photo.path.read_bytes() for photo in photos}, notes["video"]


def test_sharp_distinct_frames_are_kept_and_the_rest_accounted_for(film, scene):
    kept = sorted(int(path.stem) for path in (scene.folder / "images").iterdir())
    assert not {*kept} & {*film.blurred, *BLACK}
    assert len({*kept} & {*PAUSE}) <= 1
    assert np.diff([0, *(film.angles[number] for number in kept), 81]).max() <= 12
    assert len(kept) < 25
    passed = {reason: numbers_in(each["frames"]) for reason, each in scene.summary["video"]["passed_over"].items()}
    assert (passed["blank"], passed["blurred"]) == ([*BLACK], film.blurred)
    assert sorted([*kept, *BLACK, *film.blurred, *passed["similar"]]) == [*range(len(film.angles))]


def test_the_kept_frames_get_their_true_poses_and_times(film, scene):
    model, records = pycolmap.Reconstruction(scene.folder / "sparse/0"), (scene.folder / "poses.json").read_text()
    found = model_poses(scene.folder / "sparse/0")
    assert found.keys() == {path.name for path in (scene.folder / "images").iterdir()}
    assert auc5(found, {name: film.poses[name] for name in found}) > 93
    assert [(camera.width, camera.height) for camera in model.cameras.values()] == [SIZE]
    for name, record in json.loads(records).items():
        assert record["time_s"] == pytest.approx(film.seconds[int(name[:6])])
        np.testing.assert_allclose(record["K"], K)
    assert "data:image/jpeg" in (scene.folder / "report.html").read_text()


def test_a_moved_result_is_exported_and_scored(film, scene, tmp_path):
    moved = shutil.copytree(scene.folder, tmp_path / "moved")
    for export in (oma.export_nerfstudio, oma.export_splat, oma.export_bop):
        assert export(moved, tmp_path / export.__name__)["images"] == len(scene.poses)
    assert oma.evaluate_object(film.video.parent, moved)["posed"] == len(scene.poses)


def test_a_rerun_decodes_and_matches_nothing_and_spares_changed_frames(film, scene, tmp_path):
    out = shutil.copytree(scene.folder, tmp_path / "out")
    again = oma.reconstruct(shutil.copy(film.video, out / "inside.mp4"), out, intrinsics=K, **QUICK)
    assert (again.summary["video"]["decoded"], any(again.summary["computed"].values())) == (0, False)
    assert again.summary["files"] == scene.summary["files"]
    assert (out / "inside.mp4").read_bytes() == film.video.read_bytes()
    (out / "images" / "mine.txt").touch()
    with pytest.raises(oma.InputError, match="images was changed"):
        oma.reconstruct(film.video, out)


@pytest.mark.parametrize("every", [None, 7])
def test_a_killed_run_goes_on_and_gets_the_same_frames(film, tmp_path, monkeypatch, every):
    whole, notes = frames_of(film.video, tmp_path / "whole", every)
    record_of = clips.record_of

    def dying(choice, first):
        if first > 55:
            raise KeyboardInterrupt
        return record_of(choice, first)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(clips, "record_of", dying)
        frames_of(film.video, tmp_path / "killed", every)
    resumed, resumed_notes = frames_of(film.video, tmp_path / "killed", every)
    assert resumed == whole
    assert resumed_notes["passed_over"] == notes["passed_over"]
    assert resumed_notes["decoded"] <= notes["decoded"] - 32


def test_a_changed_video_is_not_taken_for_the_old(image, tmp_path):
    for pixels in (image, image[::-1]):
        frames_of(write_video(tmp_path / "a.mp4", [pixels] * 2, [0, 40]), tmp_path, every=1)
        assert np.abs(np.array(Image.open(tmp_path / "staging/images/000001.jpg"), int) - pixels).mean() < 4


def test_a_short_move_is_gone_through_again_in_finer_steps(image, tmp_path):
    video = write_video(tmp_path / "a.mp4", [image[:, x : x + 320] for x in range(30)], range(0, 1200, 40))
    assert len(frames_of(video, tmp_path)[0]) >= 3


def test_every_nth_frame_with_masks_and_one_estimated_camera(cli, film, tmp_path):
    (masks := tmp_path / "masks").mkdir()
    for number in range(0, len(film.angles), 12):
        Image.fromarray(np.tile(np.arange(SIZE[0]) >= 100, (SIZE[1], 1))).save(masks / f"{number:06}.png")
    code, text, _ = cli(
        "reconstruct", film.video, "--out", tmp_path, "--every", 12, "--masks", masks, "--max-keypoints", 400
    )
    assert code == 0
    assert "Kept 8 of 87 frames; passed over 79 skipped" in text
    assert "Left out 000000.jpg: No keypoints" in text
    model = pycolmap.Reconstruction(tmp_path / "sparse/0")
    assert [camera.mean_focal_length() for camera in model.cameras.values()] == [pytest.approx(K[0, 0], rel=0.05)]
    assert min(point.xy[0] for image in model.images.values() for point in image.points2D) > 98
    assert len([*masks.iterdir()]) == 8


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("absent.mp4 --out out", "absent.mp4 does not exist"),
        ("notes.txt --out out", "not a video"),
        ("still.mp4 --out out", "1 kept, 4 similar: film while"),
        ("still.mp4 --out out --every 0", "whole number"),
        ("still.mp4 --out out --every 1", "more than 3 frames"),
        ("still.mp4 --out out --pairs all", "exhaustive"),
        ("still.mp4 --out out --cluster nowhere", "is no cluster"),
        ("still.mp4 --out out --intrinsics notes.txt", "3×3"),
        ("still.mp4 --out out --masks own/images", "jpg has no mask"),
        ("still.mp4 --out own", "images that oma_features did not write"),
        ("own/images/.a.mp4 --out own", "which the run replaces"),
        ("own/images --out out --every 2", "frames of a video"),
    ],
)
def test_bad_input_is_named_and_nothing_is_lost(cli, image, tmp_path, monkeypatch, command, cause):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(clips, "MAX_KEPT", 3)
    Path("own/images").mkdir(parents=True)
    Image.fromarray(image).save("own/images/a.png")
    Path("notes.txt").write_text("Film it again")
    shutil.copy(write_video(tmp_path / "still.mp4", [image] * 5, range(0, 200, 40)), "own/images/.a.mp4")
    before = contents(tmp_path)
    code, _, error = cli("reconstruct", *command.split())
    assert code == 1
    assert cause in error
    assert before.items() <= contents(tmp_path).items()


def test_too_many_pairs_are_refused_before_a_frame_is_decoded(image, tmp_path, monkeypatch):
    video = write_video(tmp_path / "a.mp4", [image] * 4, range(0, 160, 40))
    monkeypatch.setattr(limits, "MAX_PAIRS", 5)
    monkeypatch.setattr(clips, "decode", lambda *_: pytest.fail("The video was decoded"))
    with pytest.raises(oma.InputError, match="6 pairs, over the limit"):
        oma.reconstruct(video, tmp_path / "out", every=1, pairs="exhaustive")

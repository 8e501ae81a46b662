import weakref

import cv2
import numpy as np
import pytest

from oma_features.core.video import decode
from oma_features.sfm.frame_choice import sharp_and_distinct
from oma_features.synthetic.renderer import Renderer, look_at
from oma_features.synthetic.scenes import random_texture
from oma_features.synthetic.videos import painted_object
from tests.test_video import write_video

WIDTH, HEIGHT = 480, 272


@pytest.fixture(scope="module")
def wall():
    texture = np.rint(255 * random_texture(1024, np.random.default_rng(0))).astype(np.uint8)
    return np.hstack([texture[:512], texture[512:]])


def view(wall, x, y=0):
    return wall[y : y + HEIGHT, x : x + WIDTH].copy()


def filmed(frames, tmp_path):
    return decode(write_video(tmp_path / "a.mp4", frames, range(0, 33 * len(frames), 33)))


def kept_of(frames, tmp_path):
    return [choice.kept.number for choice in sharp_and_distinct(filmed(frames, tmp_path), 1.0) if choice.kept]


@pytest.mark.parametrize(("speed", "count"), [(3, 100), (50, 20)])
def test_a_pan_gets_overlapping_frames_at_any_speed_whatever_a_logo_does(wall, tmp_path, speed, count):
    frames = [view(wall, speed * number) for number in range(count)]
    for frame in frames:
        frame[10:70, 10:110] = wall[400:460, :100]
    gaps = speed * np.diff(kept_of(frames, tmp_path)) / WIDTH
    assert gaps.min() > 0.04
    assert gaps.max() < 0.2
    assert gaps.sum() > 0.8 * speed * count / WIDTH


def test_a_shaky_pause_with_a_jolt_and_changing_light_costs_one_frame(wall, tmp_path):
    rng = np.random.default_rng(0)
    frames = [view(wall, *rng.integers(8, size=2)) * gain for gain in np.linspace(1, 0.5, 70)]
    frames = [(frame + rng.integers(6, size=(HEIGHT, WIDTH, 1))).clip(0, 255).astype(np.uint8) for frame in frames]
    frames[40:43] = [cv2.blur(frame, (35, 1)) for frame in frames[40:43]]
    assert len(kept_of(frames, tmp_path)) == 1


def test_each_shot_gets_a_sharp_frame_and_darkness_none(wall, tmp_path):
    dark = list(np.random.default_rng(0).integers(12, size=(5, HEIGHT, WIDTH, 3), dtype=np.uint8))
    shots = [[cv2.blur(view(wall, x), (1, 21))] * 2 + [view(wall, x)] * 8 for x in (0, 700, 1400)]
    kept = kept_of([*dark, *shots[0], *shots[1], *dark, *shots[2], *dark], tmp_path)
    assert np.digitize(kept, [7, 15, 17, 25, 32, 40]).tolist() == [1, 3, 5]


@pytest.mark.parametrize("shake", [1, 4])
def test_a_small_object_that_turns_before_a_still_wall_gets_enough_views(wall, tmp_path, shake):
    renderer, rng, frames = Renderer([painted_object()]), np.random.default_rng(0), []
    K = np.array([[400, 0, 48], [0, 400, 48], [0, 0, 1.0]])
    for angle in np.radians(np.arange(0, 120, 2)):
        pose, frame = look_at(np.array([np.cos(angle), np.sin(angle), 0.3]), np.zeros(3)), wall[:280, :490].copy()
        shown = np.isfinite(renderer.depth(K, pose, (96, 96)))
        frame[100:196, 200:296][shown] = renderer.render(K, pose, (96, 96))[shown]
        frames.append(view(frame, *rng.integers(shake, size=2)))
    assert shown.sum() < 0.04 * WIDTH * HEIGHT
    gaps_deg = 2 * np.diff([*kept_of(frames, tmp_path), len(frames)])
    assert gaps_deg.max() <= 20
    assert np.median(gaps_deg) >= 4


def test_only_a_few_frames_are_held_at_a_time(wall, tmp_path):
    held, most = weakref.WeakSet(), []

    def watched(frames):
        for frame in frames:
            held.add(frame)
            most.append(len(held))
            yield frame

    frames = [view(wall, 4 * max(0, number - 40)) for number in range(100)]
    assert sum(len(choice.reasons) for choice in sharp_and_distinct(watched(filmed(frames, tmp_path)), 1.0)) == 100
    assert max(most) <= 4

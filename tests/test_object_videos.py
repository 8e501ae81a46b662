import cv2
import numpy as np
import pycolmap
import pytest
import trimesh

import oma_features as oma
from oma_features.core.video import read_frames
from oma_features.geometry.absolute import project
from oma_features.synthetic.renderer import Renderer
from oma_features.synthetic.videos import painted_object, render_video
from tests.helpers import model_poses, motion
from tests.object_sets import misalignment

SIZE, FRAMES = (200, 150), 12


@pytest.mark.parametrize("kind", ["static", "dynamic"])
def test_a_video_agrees_with_its_truth(kind, tmp_path):
    jug = painted_object()  # Its origin is not the middle of its box, and its longest side is not 1.
    out = render_video(jug, tmp_path / "jug", kind, FRAMES, SIZE)
    assert list(tmp_path.iterdir()) == [out]
    assert (out / "mask.png").read_bytes() == (out / "masks/000000.png").read_bytes()
    K, poses = np.loadtxt(out / "intrinsics.txt"), model_poses(out / "truth")
    camera = pycolmap.Reconstruction(out / "truth").cameras[1]
    assert np.allclose(camera.params, [K[0, 0], K[1, 1], K[0, 2] + 0.5, K[1, 2] + 0.5])

    frames, renderer = [frame.picture.bytes for frame in read_frames(out / "video.mp4")], Renderer([jug])
    surface = trimesh.load(out / "truth/surface.ply").vertices
    hidden, sightings = [], np.zeros(len(surface))
    for number, frame in zip(range(FRAMES), frames, strict=True):
        pose, mask = poses[f"{number:06}.jpg"], cv2.imread(out / f"masks/{number:06}.png", 0) > 0
        depth = renderer.depth(K, pose, SIZE)
        outline = np.isfinite(depth)
        assert (mask & ~outline).sum() < 0.02 * mask.sum()
        if kind == "static":
            assert np.abs(np.argwhere(mask).mean(0) - np.argwhere(outline).mean(0)).max() < 0.25
        hidden.append(1 - mask[outline].mean())
        assert misalignment(frame, renderer.render(K, pose, SIZE), mask) == (0, 0)
        x, y = np.rint(project(surface, K, pose)).astype(int).T
        sightings += mask[y, x] & (surface @ pose[2, :3] + pose[2, 3] < cv2.dilate(depth, None)[y, x] + 0.002)
    assert np.mean(sightings >= 3) > 0.99
    assert len(surface) == 60_000
    turns = [motion(poses[f"{i:06}.jpg"], poses[f"{i + 1:06}.jpg"])[:, :3] for i in range(FRAMES - 1)]
    assert 280 < np.degrees(np.arccos((np.trace(turns, axis1=1, axis2=2) - 1) / 2)).sum() < 480
    corner_change = np.abs(np.diff(np.array(frames, float)[:, :20], axis=0)).mean()
    if kind == "static":
        assert max(hidden) < 0.01
        assert not np.any((surface[:, 2] < -0.079) & (np.abs(surface[:, :2]).max(1) < 0.02))  # Its base is never seen.
    else:
        assert 0.1 < np.mean(hidden) < 0.25
        assert corner_change < 20


def test_a_video_replaces_nothing(tmp_path):
    for message, options in {"exists": {}, "even sides": {"size": (201, 150)}, "static or": {"kind": "x"}}.items():
        with pytest.raises(oma.InputError, match=message):
            render_video(painted_object(), tmp_path, **options)

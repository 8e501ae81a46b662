"""A made-up object scan's folder: a ball, seen from a camera that circles it."""

import cv2
import numpy as np
import pycolmap

from oma_features.colmap.results import describe
from oma_features.core.files import write_json
from oma_features.synthetic.renderer import look_at

WIDTH, HEIGHT, FOCAL, DISTANCE = 320, 240, 300, 4
K = np.array([[FOCAL, 0, WIDTH / 2 - 0.5], [0, FOCAL, HEIGHT / 2 - 0.5], [0, 0, 1]])
RADIUS_PX = round(FOCAL / np.sqrt(DISTANCE**2 - 1))
SPARSE = 80


def on_ball(count, rng):
    points = rng.normal(size=(count, 3)).astype(np.float32)
    return points / np.linalg.norm(points, axis=1, keepdims=True)


def write_scan(folder, frames, points, *, keyframe_every, neighbours=2, lost=(), interpolated=(), problems=()):
    """Every keypoint is 0.5 px from its point's projection, but 3 px in frame 1. The ball's top half is red."""
    rng, shown = np.random.default_rng(0), [n for n in range(frames) if n not in lost]
    keyframes = [n for n in shown if n % keyframe_every == 0]
    for name in ("sparse/0", "images", "masks"):
        (folder / name).mkdir(parents=True)
    sparse, model, poses, keypoints = on_ball(SPARSE, rng), pycolmap.Reconstruction(), {}, {}
    camera = pycolmap.Camera.create_from_model_name(1, "SIMPLE_PINHOLE", FOCAL, WIDTH, HEIGHT)
    model.add_camera_with_trivial_rig(camera)
    mask = cv2.circle(np.zeros((HEIGHT, WIDTH), np.uint8), (WIDTH // 2, HEIGHT // 2), RADIUS_PX, 255, -1)
    picture = cv2.resize(rng.integers(60, 256, (60, 80, 3), np.uint8), (WIDTH, HEIGHT))
    jpeg, png = cv2.imencode(".jpg", picture)[1].tobytes(), cv2.imencode(".png", mask)[1].tobytes()
    for n in shown:
        name, angle, rise = f"{n:06}.jpg", 2 * np.pi * n / frames, 0.3 + 0.2 * np.sin(6 * np.pi * n / frames)
        place = DISTANCE * np.array([np.cos(angle) * np.cos(rise), np.sin(angle) * np.cos(rise), np.sin(rise)])
        pose = look_at(place, np.zeros(3))
        keypoints[n] = camera.img_from_cam(sparse @ pose[:, :3].T + pose[:, 3]) + np.array([3 if n == 1 else 0.5, 0])
        image = pycolmap.Image(name=name, keypoints=keypoints[n], camera_id=1, image_id=n + 1)
        model.add_image_with_trivial_frame(image, pycolmap.Rigid3d(pose))
        (folder / "images" / name).write_bytes(jpeg)
        (folder / "masks" / f"{n:06}.png").write_bytes(png)
        measured = n not in interpolated
        poses[name] = {"model": 0, "cam_from_world": pose.tolist(), "K": K.tolist(), "camera_id": 1}
        poses[name] |= {"inliers": SPARSE * measured, "time_s": n / 30, "measured": measured}
    for row, xyz in enumerate(sparse):
        model.add_point3D(
            xyz, pycolmap.Track([pycolmap.TrackElement(n + 1, row) for n in shown if n not in interpolated])
        )
    model.write(folder / "sparse/0")

    loop = [keyframes[0], keyframes[-1]]
    pairs = [(a, b) for i, a in enumerate(keyframes) for b in keyframes[i + 1 : i + 1 + neighbours]]
    with pycolmap.Database.open(folder / "database.db") as database, pycolmap.DatabaseTransaction(database):
        database.write_camera(camera, use_camera_id=True)
        for n in keyframes:
            database.write_image(pycolmap.Image(name=f"{n:06}.jpg", camera_id=1, image_id=n + 1), use_image_id=True)
            database.write_keypoints(n + 1, keypoints[n].astype(np.float32))
        for a, b in [*pairs, loop]:
            rows = np.arange(40 if [a, b] == loop else rng.integers(15, SPARSE), dtype=np.uint32)
            database.write_two_view_geometry(a + 1, b + 1, pycolmap.TwoViewGeometry(inlier_matches=np.c_[rows, rows]))

    dense = np.empty(points, [("xyz", "<f4", 3), ("rgb", "u1", 3)])
    dense["xyz"] = on_ball(points, rng)
    dense["rgb"] = np.where(dense["xyz"][:, 2:] > 0, [255, 0, 0], [0, 0, 255])
    model.export_PLY(folder / "points.ply")
    header = (folder / "points.ply").read_bytes().partition(b"end_header\n")
    (folder / "points.ply").write_bytes(
        header[0].replace(b"vertex %d" % SPARSE, b"vertex %d" % points) + header[1] + dense.tobytes()
    )

    counts = {"frames": frames, "posed": len(poses), "interpolated": len(interpolated), "keyframes": len(keyframes)}
    summary = {"generator": "oma_features", "version": "0.1.0", "format_version": 1, "job": "object"}
    summary |= {"settings": {"preset": "balanced"}, "checkpoints": {}, "models": [describe(model)], "left_out": {}}
    summary |= {
        "counts": counts | {"loop_closures": 1, "points": points},
        "seconds": {"masks": 2, "map": 1, "total": 3},
    }
    summary |= {"frames": [f"{n:06}.jpg" for n in range(frames)]}
    summary |= {"keyframes": keyframes, "lost_frames": list(lost), "loop_closures": [loop]}
    write_json(folder / "summary.json", summary | {"good": not problems, "problems": list(problems)})
    write_json(folder / "poses.json", poses)
    return folder

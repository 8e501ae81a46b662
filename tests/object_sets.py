"""Small BOP and NAVI folders, rendered, and COLMAP models of them."""

import json
from itertools import product

import cv2
import numpy as np
import trimesh
from PIL import Image
from scipy.spatial.transform import Rotation

from oma_features.synthetic.renderer import Renderer, look_at
from oma_features.synthetic.scenes import painted
from tests.helpers import save_tagged

SIZE, K = (200, 150), np.array([[260, 0, 103.0], [0, 264, 71.0], [0, 0, 1]])
BOX = np.array([120.0, 80, 100])  # In millimetres.


def placed(degrees, shift):
    matrix = np.eye(4)
    matrix[:3] = np.column_stack([Rotation.from_euler("z", degrees, degrees=True).as_matrix(), shift])
    return matrix


def circling(count, step_deg, distance=450, roll_deg=0):
    angles = np.radians(step_deg) * np.arange(count)
    places = distance * np.column_stack([0.8 * np.cos(angles), 0.8 * np.sin(angles), 0.6 + 0.1 * np.sin(3 * angles)])
    return [placed(roll_deg * i, 0 * BOX)[:3, :3] @ look_at(place, np.zeros(3)) for i, place in enumerate(places)]


def misalignment(image, other, mask):
    """The shift in whole pixels, up to 2, at which the fine detail of two images agrees best within the mask."""
    greys = (each.mean(2, dtype="f4") for each in (image, other))
    a, b = (cv2.GaussianBlur(grey, (0, 0), 0.8) - cv2.GaussianBlur(grey, (0, 0), 2.5) for grey in greys)
    inner = cv2.erode(mask.astype(np.uint8), np.ones((5, 5))) > 0
    return max(
        product(range(-2, 3), repeat=2), key=lambda by: np.corrcoef(a[inner], np.roll(b, by, (0, 1))[inner])[0, 1]
    )


def write_bop_scene(folder, frames, world=True):
    """`frames` has, by number, a camera and where the copies of the box stand. They are all object 3."""
    rng, files = np.random.default_rng(0), {"camera": {}, "gt": {}, "gt_info": {}}
    box = painted(trimesh.creation.box(BOX), 500, 128, rng)
    floor = painted(trimesh.creation.box([3000, 3000, 10]).apply_translation([0, 0, -56]), 900, 128, rng)
    for name in ("rgb", "depth", "mask_visib"):
        (folder / name).mkdir(parents=True)
    for number, (camera, places) in frames.items():
        copies = [type(box)(box.mesh.copy().apply_transform(place), box.uv, box.texture) for place in places]
        renderer = Renderer([floor, *copies])
        depth = renderer.depth(K, camera, SIZE)
        Image.fromarray(renderer.render(K, camera, SIZE, 1)).save(folder / f"rgb/{number:06}.jpg", quality=95)
        Image.fromarray(np.rint(10 * np.nan_to_num(depth, posinf=0)).astype("u2")).save(
            folder / f"depth/{number:06}.png"
        )
        entry = {"cam_R_w2c": camera[:, :3].ravel().tolist(), "cam_t_w2c": camera[:, 3].tolist()} if world else {}
        files["camera"][number] = {"cam_K": K.ravel().tolist(), "depth_scale": 0.1} | entry
        files["gt"][number], files["gt_info"][number] = [], []
        for index, (copy, pose) in enumerate(zip(copies, camera @ np.array(places), strict=True)):
            alone = Renderer([copy]).depth(K, camera, SIZE)
            mask = alone < np.minimum(depth + 0.01, 1e6)
            Image.fromarray(mask * np.uint8(255)).save(folder / f"mask_visib/{number:06}_{index:06}.png")
            turn, shift, count = pose[:, :3].ravel().tolist(), pose[:, 3].tolist(), int(mask.sum())
            files["gt"][number].append({"obj_id": 3, "cam_R_m2c": turn, "cam_t_m2c": shift})
            files["gt_info"][number].append({"px_count_visib": count, "visib_fract": count / np.isfinite(alone).sum()})
    for name, content in files.items():
        (folder / f"scene_{name}.json").write_text(json.dumps(content))
    return folder


def write_bop_models(root):
    (root / "models").mkdir(parents=True)
    trimesh.creation.box(BOX).export(root / "models/obj_000003.ply")
    sizes = dict(zip(["size_x", "size_y", "size_z"], BOX, strict=True))
    (root / "models/models_info.json").write_text(json.dumps({3: sizes}))


def write_navi_set(folder, poses, orientation=1):
    """Blank photos that are 41 wide and 60 high when upright, with palette masks."""
    for path in (folder / "images", folder / "masks", folder.parent / "3d_scan"):
        path.mkdir(parents=True, exist_ok=True)
    trimesh.creation.box(BOX).export(folder.parent / "3d_scan" / f"{folder.parent.name}.obj")
    mask, entries = Image.fromarray(np.pad(np.ones((20, 11), np.uint8), [(20,), (15,)])), []
    mask.putpalette([0, 0, 0, 128, 0, 0])
    for name, pose in poses.items():
        save_tagged(np.zeros((60, 41, 3), np.uint8), folder / "images" / name, orientation)
        mask.save(folder / "masks" / name.replace(".jpg", ".png"))
        x, y, z, w = Rotation.from_matrix(pose[:, :3]).as_quat()
        camera = {"q": [w, x, y, z], "t": pose[:, 3].tolist(), "focal_length": 70.0}
        entries.append({"filename": name, "image_size": [60, 41], "camera": camera})
    (folder / "annotations.json").write_text(json.dumps(entries[::-1]))
    return folder


def write_model(folder, poses, points=(), size=SIZE, observed=0):
    """A COLMAP text model, moved to a frame and scale of its own, and its points there.

    The first image observes the first `observed` points.
    """
    turn, shift, scale = Rotation.from_rotvec([0.4, -1.1, 2.0]).as_matrix(), np.array([3.0, -2, 5]), 0.037
    folder.mkdir(parents=True)
    (folder / "cameras.txt").write_text(f"1 SIMPLE_PINHOLE {size[0]} {size[1]} 100 50 50\n")
    lines = []
    for number, (name, pose) in enumerate(poses.items(), 1):
        rotation = pose[:, :3] @ turn.T
        values = *Rotation.from_matrix(rotation).as_quat(scalar_first=True), *(scale * pose[:, 3] - rotation @ shift)
        seen = " ".join(f"1 1 {i + 1}" for i in range(observed if number == 1 else 0))
        lines += [f"{number} {' '.join(map(str, values))} 1 {name}", seen]
    (folder / "images.txt").write_text("\n".join(lines) + "\n")
    moved = scale * np.reshape(points, (-1, 3)) @ turn.T + shift
    rows = [f"{i + 1} {x} {y} {z} 0 0 0 0 1 {i}\n" for i, (x, y, z) in enumerate(moved[:observed])]
    (folder / "points3D.txt").write_text("".join(rows))
    if len(moved):
        trimesh.PointCloud(moved).export(folder / "dense.ply")
    return folder

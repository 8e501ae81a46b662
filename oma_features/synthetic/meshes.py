"""Mesh files as surfaces to render, and pictures of one from all around."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import trimesh

from oma_features.core.errors import InputError
from oma_features.synthetic.renderer import Renderer, Surface, look_at

MESHES = (".glb", ".gltf", ".obj", ".ply")
PALETTE_WIDTH = 1024
DISTANCE = 5.0  # Of the cameras, in radii of the object.


def read_mesh(path: Path) -> trimesh.Trimesh:
    if not path.is_file():
        raise InputError(f"The mesh {path} does not exist")
    try:
        mesh = trimesh.load_mesh(path, process=False)
    except (ValueError, KeyError, IndexError, NotImplementedError) as error:
        raise InputError(f"Cannot read {path} as a mesh: {error}") from error
    if not len(mesh.faces):
        raise InputError(f"{path} has no triangles: give a mesh")
    return mesh


def read_surface(path: Path) -> Surface:
    """A mesh with its texture or, if it has none, with its faces' colours."""
    mesh = read_mesh(path)
    if isinstance(visual := mesh.visual, trimesh.visual.TextureVisuals):
        image = getattr(visual.material, "image", None) or getattr(visual.material, "baseColorTexture", None)
        if image is None or visual.uv is None or max(image.size) <= 2:  # trimesh stands in 2×2 pixels for a lost file.
            raise InputError(f"The texture of {path} is missing: put the image that it names beside it")
        return Surface(mesh, (visual.uv * [1, -1] + [0, 1])[mesh.faces], np.asarray(image.convert("RGB"), "f4") / 255)
    assert isinstance(visual, trimesh.visual.ColorVisuals)
    count = len(mesh.faces)
    palette = np.pad(visual.face_colors[:, :3], ((0, -count % PALETTE_WIDTH), (0, 0))).reshape(-1, PALETTE_WIDTH, 3)
    uv = (np.column_stack(np.divmod(np.arange(count), PALETTE_WIDTH)[::-1]) + 0.5) / palette.shape[1::-1]
    return Surface(mesh, uv[:, None].repeat(3, 1), palette.astype(np.float32) / 255)


def views_around(surface: Surface, count: int, side: int) -> Iterator[tuple[np.ndarray, ...]]:
    """The image, depth, K and `cam_from_object` of square views spread over a sphere: z up, lit from the camera."""
    centre = surface.mesh.bounds.mean(0)
    radius = np.linalg.norm(surface.mesh.vertices - centre, axis=1).max()
    # The renderer's tolerances are made for a scene of about one unit.
    unit = Surface(surface.mesh.copy().apply_translation(-centre).apply_scale(1 / radius), surface.uv, surface.texture)
    focal, middle = 0.45 * side * DISTANCE, (side - 1) / 2
    K = np.array([[focal, 0, middle], [0, focal, middle], [0, 0, 1]])
    for number in range(count):
        z, angle = 1 - (2 * number + 1) / count, number * np.pi * (3 - 5**0.5)
        direction = np.array([(1 - z**2) ** 0.5 * np.cos(angle), (1 - z**2) ** 0.5 * np.sin(angle), z])
        renderer, pose = Renderer([unit], direction.tolist()), look_at(DISTANCE * direction, np.zeros(3))
        image, depth = renderer.render(K, pose, (side, side)), radius * renderer.depth(K, pose, (side, side))
        yield image, depth, K, np.column_stack([pose[:, :3], radius * pose[:, 3] - pose[:, :3] @ centre])

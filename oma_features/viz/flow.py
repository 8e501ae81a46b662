"""A picture of a dense matcher's flow and certainty."""

import cv2
import numpy as np
from matplotlib.colors import hsv_to_rgb
from matplotlib.figure import Figure

from oma_features.core.files import PathLike
from oma_features.core.images import MAX_SIZE, ImageLike, load_picture
from oma_features.core.types import Flow
from oma_features.viz.figures import check_size, panels, saved, show
from oma_features.zoo.extractors import grid_points

CERTAIN = 0.5


def plot_flow(image0: ImageLike, image1: ImageLike, flow: Flow, *, path: PathLike | None = None) -> Figure:
    """A row for each image: itself, the other image warped onto it, its flow, and its certainty.

    The warp and the flow fade to black where they are uncertain. A wheel says which colour is which step.
    """
    pictures = load_picture(image0), load_picture(image1)
    figure = panels(2, 4, pictures[0].size)
    sides = (flow.forward, flow.certainty0), (flow.backward, flow.certainty1)
    for i, (row, (steps, certainty)) in enumerate(zip(figure.subplots(2, 4), sides, strict=True)):
        own, other = pictures[i], pictures[1 - i]
        check_size("flow and certainty", (steps.shape[2], steps.shape[1]), own.size)
        xy = grid_points(own.size, max(1, max(own.size) / MAX_SIZE)).round()
        x, y = np.moveaxis(xy.astype(int), 2, 0)
        step = np.moveaxis(steps.float().numpy(force=True)[:, y, x], 0, 2)
        chance = certainty.float().numpy(force=True)[y, x, None]
        warped = cv2.remap(other.bytes, np.ascontiguousarray(other.to_working(xy + step)), None, cv2.INTER_LINEAR)
        lengths = np.linalg.norm(step[chance[..., 0] > CERTAIN], axis=1)
        longest = max(1.0, np.percentile(lengths, 99)) if len(lengths) else 1.0

        show(row[0], own.pixels, own.size, f"image {i}")
        show(row[1], warped / 255 * chance, own.size, f"image {1 - i}, warped")
        show(row[2], wheel_colours(step / longest) * chance, own.size, f"flow; the wheel's rim is {longest:.0f} px")
        disc = grid_points((64, 64), 1) / 31.5 - 1
        key = np.dstack([wheel_colours(disc), np.linalg.norm(disc, axis=2) <= 1])
        show(row[2].inset_axes((0.8, 0.02, 0.2, 0.2)), key, (64, 64))
        shades = show(row[3], chance[..., 0], own.size, "certainty", vmin=0, vmax=1)
        figure.colorbar(shades, shrink=0.8)
    return saved(figure, path, [image0, image1])


def wheel_colours(steps: np.ndarray) -> np.ndarray:
    """RGB for steps (h, w, 2): the hue is the direction, red to the right, and a length of 1 is fully saturated."""
    hue = np.arctan2(steps[..., 1], steps[..., 0]) / (2 * np.pi) % 1
    return hsv_to_rgb(np.dstack([hue, np.linalg.norm(steps, axis=2).clip(max=1), np.ones_like(hue)]))

"""A picture of the matches between two images."""

import numpy as np
import torch
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure

from oma_features.core.errors import InputError
from oma_features.core.files import PathLike
from oma_features.core.images import ImageLike, load_picture
from oma_features.core.types import Matches
from oma_features.viz.figures import WIDTH, Plot, caption, check_size, saved

MAX_LINES = 150
GAP = 0.02  # Between the images, as a share of their height.


def plot_matches(
    image0: ImageLike,
    image1: ImageLike,
    matches: Matches,
    inliers: torch.Tensor | np.ndarray | None = None,
    *,
    path: PathLike | None = None,
) -> Figure:
    """The images side by side, with a dot on every match and lines for a sample: inliers green, outliers red."""
    pictures = load_picture(image0), load_picture(image1)
    check_size("matches", matches.image_size0, pictures[0].size)
    check_size("matches", matches.image_size1, pictures[1].size)
    widths = [picture.size[0] / picture.size[1] for picture in pictures]
    total = sum(widths) + GAP
    figure = Plot(figsize=np.array([total, 1]) * WIDTH / max(total, 1))
    axes = figure.add_axes((0, 0, 1, 1))
    ends = []
    for picture, xy, left, width in zip(
        pictures, (matches.keypoints0, matches.keypoints1), (0, widths[0] + GAP), widths, strict=True
    ):
        axes.imshow(picture.pixels, extent=(left, left + width, 1, 0))
        ends.append((xy.detach().cpu().numpy() + 0.5) / picture.size[1] + [left, 0])
    good = np.ones(len(matches), bool) if inliers is None else torch.as_tensor(inliers).numpy(force=True)
    if good.shape != (len(matches),) or good.dtype != bool:
        raise InputError(
            f"inliers must be True or False for each of the {len(matches)} matches, as `verify` gives them"
        )
    lines, stride = np.stack(ends, 1), len(matches) // MAX_LINES + 1
    for chosen, colour in ((lines[~good], "red"), (lines[good], "lime")):  # Inliers on top.
        axes.scatter(chosen[..., 0], chosen[..., 1], s=3, c=colour, linewidths=0)
        axes.add_collection(LineCollection([*chosen[::stride]], colors=colour, linewidths=0.5))
    caption(axes, f"{len(matches)} matches" + ("" if inliers is None else f", {good.sum()} inliers"))
    axes.set(xlim=(0, total), ylim=(1, 0))
    axes.set_axis_off()
    return saved(figure, path, [image0, image1])

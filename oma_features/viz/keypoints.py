"""A picture of an image's keypoints."""

import numpy as np
from matplotlib.collections import EllipseCollection, LineCollection
from matplotlib.figure import Figure

from oma_features.core.files import PathLike
from oma_features.core.images import ImageLike, load_picture
from oma_features.core.types import Keypoints
from oma_features.viz.figures import check_size, panels, saved, show


def plot_keypoints(image: ImageLike, keypoints: Keypoints, *, path: PathLike | None = None) -> Figure:
    """A dot on each keypoint, coloured by its score, and a circle and a radius for its scale and orientation."""
    picture = load_picture(image)
    check_size("keypoints", keypoints.image_size, picture.size)
    figure = panels(1, 1, picture.size)
    axes = figure.add_subplot()
    show(axes, picture.pixels, picture.size, f"{len(keypoints)} keypoints")
    rows = {name: values.numpy(force=True)[::-1] for name, values in keypoints.tensors().items()}  # The best on top.
    xy = rows["keypoints"]
    dots = axes.scatter(xy[:, 0], xy[:, 1], 14, rows["scores"], cmap="spring", edgecolors="black", lw=0.3, zorder=3)
    figure.colorbar(dots, label="score", shrink=0.5, pad=0.01)
    if (sizes := rows.get("scales")) is not None:
        style = {"edgecolors": "cyan", "facecolors": "none", "linewidths": 0.6}
        circles = EllipseCollection(sizes, sizes, 0, units="xy", offsets=xy, offset_transform=axes.transData, **style)
        axes.add_collection(circles)
        if (angles := rows.get("orientations")) is not None:
            tips = xy + (sizes / 2 * [np.cos(angles), np.sin(angles)]).T
            axes.add_collection(LineCollection([*np.stack([xy, tips], 1)], colors="cyan", linewidths=0.6))
    return saved(figure, path, [image])

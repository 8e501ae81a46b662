"""A picture of images above their descriptors' colours."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from oma_features.core.errors import InputError
from oma_features.core.files import PathLike
from oma_features.core.images import ImageLike, load_picture
from oma_features.viz.figures import check_size, panels, saved, show


def plot_pca_colours(
    images: Sequence[ImageLike], colours: Sequence[np.ndarray], *, path: PathLike | None = None
) -> Figure:
    """Each image, and below it what `pca_colours` gave for it."""
    if not isinstance(images, Sequence) or not len(images) == len(colours) > 0:
        raise InputError("Give a list of images, and the list that `pca_colours` gave for it")
    rows = [[load_picture(each) for each in row] for row in (images, colours)]
    figure = panels(2, len(images), rows[0][0].size)
    for column, *pictures in zip(figure.subplots(2, len(images), squeeze=False).T, *rows, strict=True):
        check_size("colours", pictures[1].size, pictures[0].size)
        for axes, picture in zip(column, pictures, strict=True):
            show(axes, picture.pixels, picture.size)
    return saved(figure, path, images)

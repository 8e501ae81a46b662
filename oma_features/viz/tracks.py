"""A picture of tracked points."""

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from oma_features.core.files import PathLike
from oma_features.core.video import VideoLike, read_frames
from oma_features.tasks.tracking import Tracks
from oma_features.viz.figures import panels, saved, show

PANELS, COLUMNS = 6, 3


def plot_tracks(video: VideoLike, tracks: Tracks, *, path: PathLike | None = None) -> Figure:
    """Some frames with each point's trail since the frame before: a dot where it is visible, a ring where hidden."""
    shown = np.unique(np.linspace(0, len(tracks.times) - 1, PANELS).round().astype(int)).tolist()
    rows = -(-len(shown) // COLUMNS)
    figure = panels(rows, COLUMNS, tracks.image_size)
    colours = colormaps["hsv"](np.linspace(0, 1, len(tracks.xy), endpoint=False))
    trails = np.where(tracks.visible[..., None], tracks.xy, np.nan)
    pictures = (frame.picture for number, frame in enumerate(read_frames(video)) if number in shown)
    for place, (number, picture) in enumerate(zip(shown, pictures, strict=False)):
        axes, seen = figure.add_subplot(rows, COLUMNS, place + 1), tracks.visible[:, number]
        show(axes, picture.pixels, tracks.image_size, f"frame {number}")
        axes.set_prop_cycle(color=colours)
        axes.plot(*trails[:, shown[max(place - 1, 0)] : number + 1].T, linewidth=1)
        x, y = tracks.xy[:, number].T
        axes.scatter(x[seen], y[seen], s=25, c=colours[seen], edgecolors="black", zorder=3)
        axes.scatter(x[~seen], y[~seen], s=25, facecolors="none", edgecolors=colours[~seen])
    return saved(figure, path, [video])

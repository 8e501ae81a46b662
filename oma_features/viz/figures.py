"""What the plots share: a figure that a notebook shows, image panels, and saving that destroys nothing."""

import os
from collections.abc import Iterable
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from oma_features.core.errors import InputError
from oma_features.core.files import PathLike, atomic
from oma_features.core.types import Size

WIDTH, DPI = 14, 110  # Inches, for the longer side.
MARK = "A plot by oma_features"
MARKING: dict[str, dict[str, Any]] = {
    ".png": {"metadata": {"Software": MARK}},
    ".jpg": {"pil_kwargs": {"comment": MARK, "quality": 90}},
    ".jpeg": {"pil_kwargs": {"comment": MARK, "quality": 90}},
    ".svg": {"metadata": {"Creator": MARK}},
    ".pdf": {"metadata": {"Creator": MARK}},
}
PDF_START = b"%PDF-1.4\n%\xac\xdc \xab\xba\n"  # matplotlib's.


class Plot(Figure):
    """A matplotlib figure that needs no pyplot, and no `%matplotlib`, to show in a notebook."""

    def _repr_png_(self) -> bytes:
        self.savefig(buffer := BytesIO(), format="png", dpi=80)
        return buffer.getvalue()


def panels(rows: int, columns: int, size: Size) -> Plot:
    """An empty figure for this many images of about this width and height."""
    shape = np.multiply(size, (columns, rows))
    return Plot(figsize=np.maximum(WIDTH * shape / shape.max(), 2), layout="constrained")


def show(axes: Axes, pixels: np.ndarray, size: Size, text: str = "", **style: Any) -> Any:
    """Draw pixels of any resolution so that the axes count the pixels of an image of this size."""
    drawn = axes.imshow(pixels, extent=(-0.5, size[0] - 0.5, size[1] - 0.5, -0.5), **style)
    axes.set_autoscale_on(False)
    axes.set_axis_off()
    if text:
        caption(axes, text)
    return drawn


def caption(axes: Axes, text: str) -> None:
    axes.annotate(
        text, (0, 1), (8, -8), "axes fraction", "offset points", color="white", backgroundcolor="black", va="top"
    ).set(parse_math=False, in_layout=False)


def check_size(what: str, size: Size, image_size: Size) -> None:
    if tuple(size) != tuple(image_size):
        raise InputError(f"The {what} are of an image of size {size}, not {image_size}: give their own image")


def saved(figure: Plot, path: PathLike | None, inputs: Iterable[object]) -> Plot:
    if path is not None:
        check_plot_file(path := Path(path), inputs)
        try:
            with atomic(path) as scratch:
                figure.savefig(scratch, dpi=DPI, **MARKING[path.suffix.lower()])
        except OSError as error:
            raise InputError(f"Cannot save a plot as {path}: {error.strerror}") from error
    return figure


def check_plot_file(path: Path, inputs: Iterable[object]) -> None:
    """Refuse to replace anything but an earlier plot of ours that is not among the `inputs`, or in their folders."""
    if path.suffix.lower() not in MARKING:
        raise InputError(f"Cannot save a plot as {path}: end its name in .png, .jpg, .svg or .pdf")
    if not path.exists():
        return
    names = [getattr(each, "filename", each) for each in inputs]  # A PIL image knows its file.
    given = [Path(name) for name in names if isinstance(name, str | os.PathLike) and name]
    if any(each.exists() and (each.samefile(path) or each.samefile(path.parent)) for each in given):
        raise InputError(f"The plot would replace the input {path}: give it another name")
    content = path.read_bytes() if path.is_file() else b""
    # The mark must be the file's own, and not that of a plot which a document contains.
    if MARK.encode() not in (content if content.startswith(PDF_START) else content[:1024]):
        raise InputError(f"The plot would replace {path}, which oma_features did not draw: give it another name")

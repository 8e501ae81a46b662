"""The shared options as the tasks take them, and tracking from files to files."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Unpack

from oma_features.core.devices import using_threads
from oma_features.core.errors import InputError
from oma_features.core.files import PathLike
from oma_features.formats.tracks import check_tracks_file, read_points, write_tracks
from oma_features.pipelines.settings import Options, Settings
from oma_features.tasks.search import DescriptorLike, as_descriptor
from oma_features.tasks.tracking import track
from oma_features.zoo.extractors import Descriptor


@dataclass(frozen=True)
class Run:
    model: Descriptor
    settings: Settings
    start: float

    def record(self) -> dict[str, Any]:
        """What a result says about how it was made, and the time that it has taken."""
        checkpoint = {key: getattr(self.model.checkpoint, key) for key in ("name", "trained_by", "licence")}
        plain = {name: getattr(self.settings, name) for name in ("max_size", "threads", "seed")}
        return {
            "settings": {"descriptor": checkpoint["name"], "device": str(self.model.device)} | plain,
            "checkpoints": {"descriptor": checkpoint | self.model.config},
            "seconds": round(time.perf_counter() - self.start, 2),
        }


@contextmanager
def describing(descriptor: DescriptorLike | None, options: Options, *also_used: str) -> Iterator[Run]:
    """Work with `descriptor`; else with the extractor that an option, a preset or a file names; else with dinov2."""
    given = {name for name, value in options.items() if value is not None}
    foreign = {"matcher", "ratio", "max_keypoints", "growth_rounds", "effort", "refine", "cluster"}
    if unused := given & foreign - {*also_used}:
        raise InputError(f"{min(unused)} has no part in this task: leave it out")
    if descriptor is not None and "extractor" in given:
        raise InputError("Give a descriptor or an extractor, not both")
    settings = Settings.resolve(options)
    choice = descriptor or (settings.extractor if given & {"extractor", "preset", "settings"} else "dinov2")
    with using_threads(settings.threads):
        yield Run(as_descriptor(choice, settings.device, weights=settings.weights), settings, time.perf_counter())


def track_file(
    video: PathLike,
    points: PathLike,
    out: PathLike,
    descriptor: DescriptorLike | None = None,
    *,
    plot: PathLike | None = None,
    **options: Unpack[Options],
) -> dict[str, Any]:
    """Track the points that a file lists into the CSV file `out`, and draw them into `plot`. Returns a summary."""
    from oma_features.viz.figures import check_plot_file
    from oma_features.viz.tracks import plot_tracks

    xy, frames = read_points(Path(points))
    check_tracks_file(Path(out))
    if plot is not None:
        check_plot_file(Path(plot), [video])
    with describing(descriptor, options) as run:
        tracks = track(
            video, xy, run.model, frames=frames, max_size=run.settings.max_size, progress=run.settings.progress
        )
    write_tracks(Path(out), tracks.xy, tracks.visible, tracks.times)
    if plot is not None:
        plot_tracks(video, tracks, path=plot)
    counts = {"points": len(xy), "frames": len(tracks.times), "visible": round(float(tracks.visible.mean()), 4)}
    return run.record() | counts

"""Extraction, matching and verification of a folder, with one and with two one-core workers."""

import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from tempfile import TemporaryDirectory

import oma_features as oma
from oma_features.colmap.cameras import make_views
from oma_features.colmap.native import quiet_colmap
from oma_features.core.devices import using_threads
from oma_features.core.photos import Photo, read_photos
from oma_features.pipelines.matching import collected
from oma_features.pipelines.settings import Settings
from oma_features.sfm.pairs import PairChooser
from oma_features.sfm.store import STORE
from oma_features.sfm.view_graph import build_view_graph

Row = dict[str, object]
WARM_UP_PHOTOS = 4


@dataclass(frozen=True)
class Workers:
    folder: Path

    def tables(self) -> dict[str, dict[str, Callable[[], Row]]]:
        labels = {"No cluster, one thread": 0, "One worker": 1, "Two workers": 2}
        return {"workers": {label: partial(self.row, count) for label, count in labels.items()}}

    def row(self, count: int) -> Row:
        start_up, extraction, matching, pairs, driver = measure(self.folder, count)
        return {
            "Start-up, s": f"{start_up:.1f}",
            "Extraction, s": f"{extraction:.1f}",
            "Matching and verification, s": f"{matching:.1f}",
            "Pairs": pairs,
            "The driver's CPU, s": f"{driver:.1f}",
            "Speed beside one worker": f"**{sum(measure(self.folder, 1)[1:3]) / (extraction + matching):.2f}×**",
        }


@cache
def measure(folder: Path, count: int) -> tuple[float, ...]:
    """Start-up is Ray's and the workers', with a few photos that make them load their model and compiled loops."""
    photos, start = read_photos(folder)[0], time.perf_counter()
    # A local cluster has as many cores as torch has threads.
    with using_threads(max(count, 1)), oma.Cluster(threads=1, device="cpu") if count else nullcontext() as cluster:
        settings = Settings.resolve({"cluster": cluster, "threads": 1, "device": "cpu", "progress": False})
        work(photos[:WARM_UP_PHOTOS], settings)
        start_up, used = time.perf_counter() - start, time.process_time()
        return start_up, *work(photos, settings), time.process_time() - used


def work(photos: list[Photo], settings: Settings) -> tuple[float, float, int]:
    """The seconds of extraction and of all that follows up to the view graph, and the pairs."""
    start = time.perf_counter()
    with (
        TemporaryDirectory() as scratch,
        quiet_colmap(),
        collected(photos, {}, settings, Path(scratch, STORE)) as found,
    ):
        extracted = time.perf_counter()
        build_view_graph(found, make_views(found.photos), PairChooser("auto", []), settings.seed)
        return extracted - start, time.perf_counter() - extracted, found.computed["pairs"]

"""What every protocol on pairs of photos does with a scene: open it, and settle its pairs and turns."""

import os
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from oma_features.core.errors import InputError
from oma_features.core.files import PathLike
from oma_features.core.photos import Photo
from oma_features.pipelines.matching import collected
from oma_features.pipelines.settings import Settings
from oma_features.sfm.collection import Collection, Pair, Records
from oma_features.sfm.pairs import PairChooser
from oma_features.sfm.turns import plan_pairs


class ListedPairs(PairChooser):
    """The pairs that a protocol prescribes, by the photos' names."""

    def __init__(self, pairs: Sequence[tuple[str, str]]) -> None:
        super().__init__("exhaustive", [])
        self.listed = list(pairs)


@contextmanager
def planned(
    photos: list[Photo], chooser: PairChooser, settings: Settings, store: PathLike | Records | None
) -> Iterator[tuple[Collection, list[Pair]]]:
    """All the photos with their features and turns, and the pairs to match."""
    with collected(photos, {}, settings, store) as collection:
        require_readable(collection.unreadable)
        yield collection, plan_pairs(collection, chooser)


def total(counts: Iterable[Counter[str]]) -> dict[str, int]:
    """Unlike `sum`, it keeps the zeros."""
    together = Counter[str]()
    for each in counts:
        together.update(each)
    return dict(together)


def name_of(folder: Path, up: int = 0, known: Container[str] = ()) -> str:
    """The name of the folder `up` levels above. A link keeps its own, unless only its target's is a `known` one."""
    given, target = (Path(os.path.normpath(p / ("../" * up))).name for p in (folder.absolute(), folder.resolve()))
    return target if target in known and given not in known else given


def require_readable(unreadable: dict[str, str]) -> None:
    """Leaving out an image's pairs would change the score without a word."""
    if unreadable:
        raise InputError(f"{next(iter(unreadable.values()))}. Repair it to get a score")

"""Choosing keyframes as the frames come, and linking each frame to the keyframes that it shares points with."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch

from oma_features.objects.cutouts import Cutout, carry, change_of_view, track
from oma_features.sfm.store import Arrays, Store, key_of
from oma_features.zoo.dense import DenseMatcher
from oma_features.zoo.sampling import Followed, follow

REVISION = 1  # As in `sfm/collection.py`.
MIN_MATCHABILITY = 0.5
MIN_ALIGNED_SHARE, MIN_ALIGNED = 0.4, 30
MIN_MATCHES = 15
MAX_CARRIED = 3  # Frames in a row.
MIN_REPEATS = 3
MAX_KEYFRAMES = 600


@dataclass(frozen=True, eq=False)
class Sighting:
    """Some anchors of the keyframe `host`, in the pixels of another frame."""

    host: int
    frame: int
    rows: np.ndarray
    xy: np.ndarray
    errors: np.ndarray
    aligned: np.ndarray
    loop: bool = False  # Whether the frames only look alike, and were not found by following the video.

    @classmethod
    def of(cls, host: Cutout, other: Cutout, found: Followed, loop: bool = False) -> "Sighting":
        xy, errors = other.crop.to_image(found.ends), found.errors * other.crop.zoom.mean()
        return cls(host.frame, other.frame, found.rows, xy, errors, found.aligned, loop)


class KeyframeGraph:
    """A frame stays with its source until the view has changed by `max_change`.

    With `every`, each so many-th frame is a keyframe, whatever it shows.
    """

    def __init__(self, matcher: DenseMatcher, store: Store, max_change: float = 0.2, every: int | None = None) -> None:
        self.matcher, self.store, self.max_change, self.every = matcher, store, max_change, every
        self.key = key_of("objects", REVISION, matcher.fingerprint(), str(matcher.compute_dtype))
        self.encoded = lru_cache(8)(lambda cutout: matcher.prepare(cutout.picture))
        self.keyframes: dict[int, Cutout] = {}
        self.gists: dict[int, torch.Tensor] = {}
        self.parents: dict[int, int] = {}  # The source that each keyframe had.
        self.sightings: list[Sighting] = []
        self.linked: set[frozenset[int]] = set()
        self.joined: dict[int, set[int]] = defaultdict(set)  # By links that are known to be true.
        self.closed_loops: Callable[[KeyframeGraph], Iterable[tuple[int, int]]] = lambda _: ()
        self.repeats, self.patience = 0, MIN_REPEATS  # When the first reaches the second, the loops are checked.
        self.source: Cutout | None = None
        self.last: tuple[Cutout, Followed] | None = None  # The latest frame, and the source's anchors in it.
        self.measured: tuple[Cutout, Followed] | None = None  # Likewise, of those matched to the source itself.
        self.computed = 0  # The pairs that the store did not have.

    @property
    def full(self) -> bool:
        """Views that no keyframe shows are then left out."""
        return len(self.keyframes) == MAX_KEYFRAMES

    def add(self, cutout: Cutout) -> float:
        """Link a frame to a source, or make it a keyframe. Returns its matchability: the share of anchors found."""
        if (source := self.source) is None or self.last is None:
            self.promote(cutout)
            return 1.0
        if len(self.last[1].rows) >= MIN_MATCHES and source.alignable >= MIN_ALIGNED:
            found = track(source, *self.last, cutout)
            if self.confirmed(source, found) and self.near(source, cutout, found):
                return self.attach(source, cutout, found, len(found.rows) / source.alignable)
        if (carried := self.carried(cutout)) is not None and self.near(source, cutout, carried):
            return self.attach(source, cutout, carried, len(carried.rows) / len(source.anchors), measured=False)
        found = self.follow(source, cutout)
        matchability = len(found.rows) / max(1, len(source.anchors))
        if (matchability >= MIN_MATCHABILITY or self.every) and self.near(source, cutout, found):
            return self.attach(source, cutout, found, matchability)

        if not self.every and (other := self.seen_before(source, cutout, lost=len(found.rows) < MIN_MATCHES)):
            self.link(other, source, loop=False)
            again = self.follow(other, cutout)
            return self.attach(other, cutout, again, len(again.rows) / len(other.anchors))
        self.promote(cutout)
        if self.repeats >= self.patience:
            self.patience = self.repeats + MIN_REPEATS if self.join(self.closed_loops(self)) else 2 * self.patience
        return matchability

    def seen_before(self, source: Cutout, cutout: Cutout, lost: bool) -> Cutout | None:
        """An earlier keyframe that can be the source.

        Two sides of a carton may be printed alike. Unless the source is lost, the video is therefore only followed to
        keyframes close to it, and a far one just counts as a repeat, until the poses have shown that the loop is true.
        """
        recent = self.lineage(source.frame, 2)
        nearby = {far for near in {source.frame, *self.joined[source.frame]} for far in self.joined[near]}
        alike = self.most_alike(cutout, without=recent)
        for frame in dict.fromkeys([*recent[1:], *[each for each in alike[:3] if each in nearby][:1], *alike[:1]]):
            found = self.follow(other := self.keyframes[frame], cutout)
            if self.confirmed(other, found) and self.near(other, cutout, found):
                if lost or frame in nearby:
                    return other
                self.repeats += 1
        return None

    def join(self, pairs: Iterable[tuple[int, int]]) -> bool:
        """Note that these keyframes truly are neighbours. Returns whether that is news."""
        news = [(first, second) for first, second in pairs if second not in self.joined[first]]
        for first, second in news:
            self.joined[first].add(second)
            self.joined[second].add(first)
        return bool(news)

    def carried(self, cutout: Cutout) -> Followed | None:
        """The last measured frame's points, if the view has hardly changed since."""
        assert self.measured is not None
        (earlier, seen), found = self.measured, None
        if cutout.frame - earlier.frame <= MAX_CARRIED and len(seen.rows) >= MIN_ALIGNED:
            found = carry(earlier, seen, cutout)
        if found is None or len(found.rows) < 0.9 * len(seen.rows):
            return None
        starts = earlier.crop.to_image(seen.ends[np.isin(seen.rows, found.rows)])
        return found if change_of_view(starts, cutout.crop.to_image(found.ends)) < self.max_change / 3 else None

    def confirmed(self, keyframe: Cutout, found: Followed) -> bool:
        return bool(found.aligned.sum() >= max(MIN_ALIGNED, MIN_ALIGNED_SHARE * keyframe.alignable))

    def near(self, keyframe: Cutout, cutout: Cutout, found: Followed) -> bool:
        if len(found.rows) < MIN_MATCHES:
            return False
        if self.every:
            return cutout.frame - keyframe.frame < self.every
        starts, ends = keyframe.crop.to_image(keyframe.anchors[found.rows]), cutout.crop.to_image(found.ends)
        return change_of_view(starts, ends) < self.max_change

    def attach(
        self, source: Cutout, cutout: Cutout, found: Followed, matchability: float, *, measured: bool = True
    ) -> float:
        self.source, self.last = source, (cutout, found)
        self.measured = self.last if measured else self.measured
        self.sightings.append(Sighting.of(source, cutout, found))
        return min(1.0, matchability)

    def promote(self, cutout: Cutout) -> None:
        """Make a keyframe, linked to the two that it descends from and to the one that looks most like it."""
        if self.full:
            return
        if self.source is not None:
            self.parents[cutout.frame] = self.source.frame
            recent = self.lineage(self.source.frame, 4)
            alike = self.most_alike(cutout, without=recent[:2])
            for frame in [*recent[:2], *alike[: 1 if set(alike[:1]) <= set(recent) else 2]]:
                self.link(self.keyframes[frame], cutout, loop=frame not in recent)
        self.keyframes[cutout.frame], self.gists[cutout.frame] = cutout, self.gist(cutout)
        self.source, self.last = cutout, (cutout, cutout.as_seen(cutout.anchors, np.eye(2), 0))
        self.measured = self.last

    def close(self) -> None:
        """The last frame may show a side that no keyframe does."""
        if self.last is not None and (cutout := self.last[0]).frame not in self.keyframes and not self.full:
            starts = self.keyframes[self.sightings[-1].host].anchors[self.last[1].rows]
            if change_of_view(starts, self.last[1].ends) > self.max_change / 2:
                self.sightings.pop()
                self.promote(cutout)

    def lineage(self, frame: int, count: int) -> list[int]:
        return [frame, *(self.lineage(self.parents[frame], count - 1) if count > 1 and frame in self.parents else [])]

    def link(self, first: Cutout, second: Cutout, loop: bool) -> None:
        if (pair := frozenset([first.frame, second.frame])) not in self.linked:
            self.linked.add(pair)
            both = [(a, b, self.follow(a, b)) for a, b in ((first, second), (second, first))]
            if min(len(found.rows) for *_, found in both) >= MIN_MATCHES:
                self.sightings += [Sighting.of(*each, loop) for each in both]
                self.join([] if loop else [(first.frame, second.frame)])

    def most_alike(self, cutout: Cutout, without: Iterable[int]) -> list[int]:
        own, frames = self.gist(cutout), sorted(self.gists.keys() - without)
        similarities = {frame: own @ self.gists[frame].T for frame in frames}
        return sorted(frames, key=lambda f: -float(similarities[f].amax(0).mean() + similarities[f].amax(1).mean()))

    def gist(self, cutout: Cutout) -> torch.Tensor:
        def describe() -> Arrays:
            return {"gist": self.matcher.gist(self.encoded(cutout)).cpu().half().numpy()}

        return torch.from_numpy(self.store.remember(key_of(self.key, cutout.digest), describe)["gist"]).float()

    def follow(self, host: Cutout, other: Cutout) -> Followed:
        record = self.matched(host, other)
        return Followed(*(record[name] for name in Followed._fields))

    def matched(self, host: Cutout, other: Cutout) -> Arrays:
        """The fields of `Followed` for the host's anchors, and the `flow` and `certainty` of its grid."""
        sides = sorted([host, other], key=lambda cutout: cutout.frame)

        def match() -> Arrays:
            self.computed += 1
            fields, record = self.matcher.fields(*map(self.encoded, sides)), Arrays()
            for i, side in enumerate(sides):
                found = follow(fields[i], fields[1 - i], side.anchors, self.matcher.threshold)._asdict()
                found["flow"], found["certainty"] = fields[i].at(side.grid)
                record |= {f"{i}{name}": array for name, array in found.items()}
            return record

        record = self.store.remember(key_of(self.key, *(side.digest for side in sides)), match)
        return {name[1:]: array for name, array in record.items() if name[0] == str(sides.index(host))}

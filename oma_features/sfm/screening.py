"""Many candidate pairs get a quick look, and only those that the view graph needs are matched in full."""

from collections import Counter, defaultdict
from collections.abc import Collection as Sized
from collections.abc import Iterable, Mapping

import numpy as np

from oma_features.matchers.turns import Support, support
from oma_features.sfm.collection import Collection, Pair
from oma_features.sfm.store import key_of

REVISION = 1  # As in `collection.py`.
PARTNERS = 5  # A photo wants this many strong pairs, or twice as many weak ones.
STRONG = 60  # Of support, like the next two.
HOPELESS = 6
CLOSES_LOOP = 20
MOST_TRIED = 24  # Of one photo's pairs.


def screen(collection: Collection, pair: Pair) -> Support:
    def look() -> dict[str, np.ndarray]:
        first, second = (collection.features(collection.photos[i], collection.turns[i]) for i in pair)
        return {"support": np.array([*support(first, second, collection.chain.max_size, collection.chain.exact)])}

    keys = (collection.features_key(collection.photos[i], collection.turns[i]) for i in pair)
    return Support(*collection.store.remember(key_of("support", REVISION, *keys), look)["support"].tolist())


class Links:
    """A graph of photos."""

    def __init__(self, pairs: Iterable[Pair] = ()) -> None:
        self.partners = defaultdict[int, set[int]](set)
        for pair in pairs:
            self.add(pair)

    def add(self, pair: Pair) -> None:
        self.partners[pair[0]].add(pair[1])
        self.partners[pair[1]].add(pair[0])

    def within_two(self, photo: int) -> set[int]:
        return {photo}.union(self.partners[photo], *(self.partners[other] for other in self.partners[photo]))

    def within_three(self, pair: Pair) -> bool:
        return not self.within_two(pair[0]).isdisjoint(self.partners[pair[1]])


def worth_matching(supports: Mapping[Pair, int], linked: Iterable[Pair] = (), tried: Sized[Pair] = ()) -> list[Pair]:
    """The pairs of photos that lack partners, and those that join places over three links apart.

    The second kind connects parts and closes loops. `linked` are those of the `tried` pairs that were verified.
    Once some have been tried, a photo that still lacks partners also gets its hopeless pairs.
    Every photo's best pair comes first, then every second best, in case time runs out.
    """
    links, strength, chosen = Links(), defaultdict[int, float](float), list[tuple[int, int, Pair]]()
    attempts = Counter(photo for pair in tried for photo in pair)

    def link(pair: Pair) -> None:
        links.add(pair)
        for photo in pair:
            strength[photo] += min(1, max(0.5, supports.get(pair, 0) / STRONG))

    for pair in linked:
        link(pair)
    for pair in sorted(supports.keys() - tried, key=lambda pair: (-supports[pair], pair)):
        lacking = any(strength[photo] < PARTNERS and attempts[photo] < MOST_TRIED for photo in pair)
        if (lacking and (tried or supports[pair] >= HOPELESS)) or (
            supports[pair] >= CLOSES_LOOP and not links.within_three(pair)
        ):
            link(pair)
            chosen.append((min(attempts[pair[0]], attempts[pair[1]]), len(chosen), pair))
            attempts.update(pair)
    return [pair for *_, pair in sorted(chosen)]

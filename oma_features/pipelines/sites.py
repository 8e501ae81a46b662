"""Where a job's work is done: in this process, or by a cluster's workers. Either way it is the same code."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

from oma_features.core.cluster.pool import Cluster
from oma_features.core.devices import find_device
from oma_features.core.files import PathLike
from oma_features.core.parallel import Item, Result
from oma_features.core.progress import progress_bar
from oma_features.pipelines import remote
from oma_features.pipelines.remote import Models, Parcel, SceneJob, StoreDesk, chain_models
from oma_features.pipelines.settings import Settings
from oma_features.sfm.collection import Collection, Records, Spread
from oma_features.sfm.store import Store
from oma_features.zoo.fast import uses_bfloat16

LARGEST_TASK = 64  # Photos or pairs.


class Site:
    """This process."""

    width = 1  # How many scenes are worked on at once.

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.spread: Spread | None = None

    def each(self, function: Callable[[Item], Result], items: Iterable[Item]) -> Generator[tuple[int, Result]]:
        """Positions and results as they come, of a function that calls `perform`. Close it if you stop early."""
        return in_turn(function, items)

    def perform(
        self, job: SceneJob[Result], files: Iterable[Path], store: Records | None, deadline: float = math.inf
    ) -> Result:
        """`job(settings, store)`. A worker must see the `files` as we do, and is stopped at the `deadline`."""
        return job(self.settings, store)

    def for_scenes(
        self,
        job: Callable[[Item, Settings, Records | None], Result],
        scenes: Sequence[Item],
        files: Callable[[Item], Iterable[Path]],
        store: Records | None,
    ) -> list[Result]:
        done, shown = {}, self.settings.progress and self.spread is not None  # Here, each scene shows its own bars.
        results = self.each(lambda scene: self.perform(partial(job, scene), files(scene), store), scenes)
        with closing(results), progress_bar("Scenes", len(scenes), shown) as advance:
            for index, result in results:
                done[index] = result
                advance()
        return [done[index] for index in range(len(scenes))]


class ClusterSite(Site):
    """Making one has every worker load the `models`, and checks that they are ours."""

    def __init__(self, settings: Settings, cluster: Cluster, models: Models) -> None:
        self.cluster, self.width, self.spread = cluster, len(cluster.workers), self.for_each
        # One store key must mean one arithmetic, whoever computes it.
        kinds = {uses_bfloat16(find_device(settings.device)), *cluster.on_each(remote.numerics, StoreDesk())}
        self.settings = replace(settings, cluster=None, float32=settings.float32 or len(kinds) > 1)
        self.setup = Parcel((self.settings, models, remote.identity(models(self.settings))))
        cluster.on_each(partial(remote.check, self.setup.label), StoreDesk(None, self.setup))

    def each(self, function: Callable[[Item], Result], items: Iterable[Item]) -> Generator[tuple[int, Result]]:
        return self.cluster.each(function, items)

    def perform(
        self, job: SceneJob[Result], files: Iterable[Path], store: Records | None, deadline: float = math.inf
    ) -> Result:
        task = partial(remote.do_scene, self.setup.label, job, remote.digests(files), store is not None)
        return self.cluster.perform(task, StoreDesk(store, self.setup), deadline)

    def for_each(self, collection: Collection, job: Callable[..., Any], items: Sequence[Any], title: str) -> list[Any]:
        if not items:
            return []
        prefixes = cast(Store, collection.store).prefixes(remote.PREFIX)
        stage = Parcel((type(collection), remote.shared_state(collection), prefixes, job))
        desk = StoreDesk(collection.store, self.setup, stage)

        def perform(block: Sequence[Any]) -> list[Any]:
            return self.cluster.perform(partial(remote.do_block, self.setup.label, stage.label, block), desk)

        done, finished = {}, self.each(perform, blocks(items, self.width))
        with closing(finished), progress_bar(title, len(items), collection.progress) as advance:
            for index, results in finished:
                done[index] = results
                for _ in results:
                    advance()
        return [result for index in sorted(done) for result in done[index]]


def in_turn(function: Callable[[Item], Result], items: Iterable[Item]) -> Generator[tuple[int, Result]]:
    yield from enumerate(map(function, items))


def blocks(items: Sequence[Item], workers: int) -> Iterator[Sequence[Item]]:
    """Large ones first, whose pictures are decoded once, and small ones last, so that all workers end together."""
    start = 0
    while start < len(items):
        size = min(LARGEST_TASK, math.ceil((len(items) - start) / (2 * workers)))
        yield items[start : start + size]
        start += size


def cluster_of(settings: Settings) -> AbstractContextManager[Cluster | None]:
    if isinstance(settings.cluster, str):
        return Cluster(settings.cluster, threads=settings.threads, device=settings.device)
    return nullcontext(settings.cluster)


@contextmanager
def site_of(settings: Settings, models: Models = chain_models) -> Iterator[Site]:
    """Use the site's own `settings` from here on."""
    if settings.cluster is not None:
        models(settings)  # A misspelt name shows before the workers start.
    with cluster_of(settings) as cluster:
        yield Site(settings) if cluster is None else ClusterSite(settings, cluster, models)


def opened_store(store: PathLike | Records | None) -> AbstractContextManager[Records]:
    """The store at a path, one that is open already, or else a temporary one."""
    if isinstance(store, Records):
        return nullcontext(store)
    if store:
        Path(store).parent.mkdir(parents=True, exist_ok=True)
    return Store(Path(store) if store else None)


def for_scenes(
    job: Callable[[Item, Settings, Records | None], Result],
    scenes: Sequence[Item],
    files: Callable[[Item], Iterable[Path]],
    settings: Settings,
    store: PathLike | None,
) -> list[Result]:
    """`job(scene, settings, store)` for each scene, which reads `files(scene)`.

    On a cluster each worker takes whole scenes. A single scene stays here, and its job spreads its photos and pairs.
    """
    with opened_store(store) if store else nullcontext() as kept:
        if len(scenes) == 1:
            return [job(scenes[0], settings, kept)]
        with site_of(settings) as site:
            return site.for_scenes(job, scenes, files, kept)

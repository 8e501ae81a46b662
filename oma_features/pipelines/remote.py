"""The jobs that a cluster's workers are given, and their way to the driver's store."""

import pickle
import time
import uuid
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from oma_features.core.cluster.actor import Actor, packed
from oma_features.core.cluster.workers import Desk
from oma_features.core.devices import using_threads
from oma_features.core.errors import ClusterError, OmaError
from oma_features.core.files import sha256
from oma_features.core.images import Picture
from oma_features.core.parallel import Result
from oma_features.core.photos import Photo
from oma_features.pipelines.settings import Settings
from oma_features.sfm.collection import Collection, Records
from oma_features.sfm.store import Arrays
from oma_features.zoo.fast import Accelerated, uses_bfloat16
from oma_features.zoo.model import Model

PREFIX = 8  # Bytes of each key that workers are told beforehand.
BATCH_S = 1.0

Models = Callable[[Settings], Sequence[Model]]  # Those that a job uses.
SceneJob = Callable[[Settings, Records | None], Result]


class Parcel:
    """What many tasks need. A task carries only the label, and each worker fetches the content once."""

    def __init__(self, content: object) -> None:
        self.label, self.content = uuid.uuid4().hex, packed(content)


class StoreDesk(Desk):
    """The driver's side: only it opens the store."""

    def __init__(self, store: Any = None, *parcels: Parcel) -> None:
        self.store, self.parcels = store, {parcel.label: parcel.content for parcel in parcels}

    def parcel(self, label: str) -> bytes:
        return self.parcels[label]

    def has(self, key: str) -> bool:
        return key in self.store

    def read(self, key: str) -> Arrays | None:
        return self.store.remember(key, dict) if key in self.store else None

    def write(self, key: str, arrays: Arrays) -> None:
        self.store.remember(key, lambda: arrays)


class RemoteStore:
    """The worker's side. New records go to the driver in batches, so a killed worker loses only its last few."""

    def __init__(self, actor: Actor) -> None:
        self.actor, self.sent = actor, time.monotonic()
        self.expect(None)

    def expect(self, prefixes: bytes | None) -> None:
        """With those of the driver's keys, new work needs no question, which takes as long as screening a pair."""
        self.known = None if prefixes is None else np.sort(np.frombuffer(prefixes, f"S{PREFIX}"))
        self.written = set[str]()

    def may_have(self, key: str) -> bool:
        if self.known is None or key in self.written:
            return True
        prefix = key.encode()[:PREFIX].ljust(PREFIX)
        return bool(self.known.searchsorted(prefix) < self.known.searchsorted(prefix, "right"))

    def __contains__(self, key: str) -> bool:
        return self.may_have(key) and self.actor.ask("has", key)

    def remember(self, key: str, compute: Callable[[], Arrays]) -> Arrays:
        if self.may_have(key) and (stored := self.actor.ask("read", key)) is not None:
            return stored
        arrays = {name: np.ascontiguousarray(array) for name, array in compute().items()}
        if time.monotonic() < self.sent + BATCH_S:
            self.actor.tell("write", key, arrays)
        else:
            self.actor.ask("write", key, arrays)
            self.sent = time.monotonic()
        self.written.add(key)
        return arrays


def chain_models(settings: Settings) -> list[Model]:
    chain = settings.chain()
    return [chain.extractor, chain.matcher]


def identity(models: Sequence[Model]) -> list[tuple[str, str, list[str]]]:
    """Each model's name, weights and arithmetic."""
    dtypes = ([str(part.compute_dtype) for part in each.modules() if isinstance(part, Accelerated)] for each in models)
    return [(model.checkpoint.name, model.fingerprint(), own) for model, own in zip(models, dtypes, strict=True)]


def numerics(actor: Actor) -> bool:
    return uses_bfloat16(torch.device(actor.device))


def kept(actor: Actor, slot: str, label: str, unpack: Callable[..., Result]) -> Result:
    """What `unpack` makes of a parcel. It stays until another takes its slot."""
    if actor.memory.get(slot, [None])[0] != label:
        actor.memory[slot] = label, unpack(actor, *pickle.loads(actor.ask("parcel", label)))
    return actor.memory[slot][1]


def own_settings(actor: Actor, settings: Settings, models: Models, expected: list[Any]) -> Settings:
    settings = replace(settings, device=actor.device, threads=actor.threads, progress=False)
    try:
        found = identity(models(settings))
    except OmaError as error:
        raise ClusterError(f"{actor.machine} cannot load a model: {error}") from error
    for theirs, ours in zip(found, expected, strict=True):
        if theirs != ours:
            raise ClusterError(f"{actor.machine} has other weights for {ours[0]}: give all machines the same files")
    actor.memory.pop("collection", None)
    return settings


def check(setup: str, actor: Actor) -> None:
    kept(actor, "settings", setup, own_settings)


def do_scene(setup: str, job: SceneJob[Result], files: dict[Path, str], has_store: bool, actor: Actor) -> Result:
    settings = kept(actor, "settings", setup, own_settings)
    for path, digest in files.items():
        require_same(actor, path, digest)
    with using_threads(settings.threads):
        return job(settings, RemoteStore(actor) if has_store else None)


def do_block(setup: str, stage: str, items: Sequence[Any], actor: Actor) -> list[Any]:
    settings = kept(actor, "settings", setup, own_settings)
    collection, job = kept(actor, "stage", stage, partial(own_collection, settings))
    with using_threads(settings.threads):
        return collection.for_each(job, items, "")


def shared_state(collection: Collection) -> dict[str, Any]:
    """All but what `attach` sets, of which the caches are functions."""
    own = "chain", "store", "progress", "spread"
    return {name: value for name, value in vars(collection).items() if name not in own and not callable(value)}


def own_collection(
    settings: Settings,
    actor: Actor,
    kind: type[Collection],
    state: dict[str, Any],
    prefixes: bytes,
    job: Callable[..., Any],
) -> tuple[Collection, Callable[..., Any]]:
    """The worker's copy of the driver's collection. Its pictures stay decoded from stage to stage."""
    if "collection" not in actor.memory:
        collection = actor.memory["collection"] = kind.__new__(kind)

        @cache
        def check_files(photo: Photo) -> None:
            for path in files_of([photo]):
                require_same(actor, path, photo.digest)

        def decoded(photo: Photo, turn: int) -> Picture:
            check_files(photo)
            return kind.decoded(collection, photo, turn)

        vars(collection)["decoded"] = decoded
        collection.attach(settings.chain(), RemoteStore(actor), False, None)
    collection = actor.memory["collection"]
    vars(collection).update(state)
    collection.store.expect(prefixes)
    return collection, job


def files_of(photos: Iterable[Photo]) -> list[Path]:
    return [path for photo in photos for path in (photo.path, photo.mask) if path is not None]


def digests(files: Iterable[Path]) -> dict[Path, str]:
    """Of those that can be read. The others are the job's to report, as they are without a cluster."""
    found = {}
    for path in dict.fromkeys(files):
        with suppress(OSError):
            found[path] = sha256(path)
    return found


def require_same(actor: Actor, path: Path, digest: str) -> None:
    """Otherwise the image would be left out as broken, or another picture's features be filed under its name."""
    fix = "all machines need the same files at the same paths"
    try:
        if sha256(path) not in digest:
            raise ClusterError(f"{actor.machine} has another file at {path} than this run read: {fix}")
    except OSError as error:
        raise ClusterError(f"{actor.machine} cannot read {path} ({error.strerror}): {fix}") from error

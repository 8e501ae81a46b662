"""Stand-ins for hloc's extract and match steps, and whole sets of its files."""

import hashlib
import os
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import torch

from oma_features.colmap.cameras import Intrinsics, make_views
from oma_features.colmap.native import quiet_colmap
from oma_features.core.devices import using_threads
from oma_features.core.errors import InputError
from oma_features.core.files import PathLike
from oma_features.core.images import Picture
from oma_features.core.parallel import run_all
from oma_features.core.photos import Photo, photo_names, read_photo, read_photos
from oma_features.core.types import Features, Keypoints, Matches
from oma_features.formats import hloc
from oma_features.formats.pair_lists import read_pairs, write_pairs
from oma_features.matchers.anchoring import anchored
from oma_features.pipelines.colmap import tracked
from oma_features.pipelines.export_folder import exporting
from oma_features.pipelines.matching import collected, store_beside, summarise
from oma_features.pipelines.reconstruction import count, require_two
from oma_features.pipelines.settings import Options, Settings
from oma_features.sfm.collection import BLOCK, MATCHES_REVISION
from oma_features.sfm.pairs import PairChooser
from oma_features.sfm.store import STORE, key_of

ANCHOR_PX = 2.0  # In working pixels: how far from a refined match's end its keypoint may lie.
REMEMBERED = ("extractor", "preset", "max_size")  # The options that the match step takes over from the extract step.


def hloc_extract(
    image_dir: PathLike,
    export_dir: PathLike | None = None,
    *,
    image_list: PathLike | Iterable[PathLike] | None = None,
    feature_path: PathLike | None = None,
    overwrite: bool = False,
    masks: PathLike | None = None,
    **options: Unpack[Options],
) -> Path:
    """hloc's `extract_features.main`, with our options in place of `conf`. Returns the feature file.

    Images are added to an existing file. One made with other settings is refused, or with `overwrite` replaced.
    """
    path, settings = target(feature_path, export_dir, "feats-oma.h5"), Settings.resolve(options)
    notes, folder = hloc.notes_of(path, hloc.FEATURES), Path(image_dir)
    names = None if image_list is None else listed_images(folder, image_list)
    photos, unreadable = read_photos(folder, Path(masks) if masks else None, names)
    hloc.check_names(photo.name for photo in photos)
    with collected(photos, unreadable, settings, store_beside(path)) as collection:
        same = notes.get("extraction") == collection.extraction
        if notes and not (same or overwrite):
            raise InputError(f"{path} was made with other weights or settings: give another file, or overwrite=True")
        with hloc.writing(path, hloc.FEATURES, keep=same) as file:
            remembered = {name: getattr(settings, name) for name in REMEMBERED}
            file.attrs.update({k: v for k, v in remembered.items() if isinstance(v, str | int)})
            file.attrs["extraction"] = collection.extraction
            for photo in collection.photos:
                hloc.write_features(file, photo, collection.features(photo, 0), zoom(photo, settings))
    return path


def hloc_match(
    pairs: PathLike,
    features: PathLike,
    export_dir: PathLike | None = None,
    *,
    matches: PathLike | None = None,
    features_ref: PathLike | None = None,
    overwrite: bool = False,
    image_dir: PathLike | None = None,
    **options: Unpack[Options],
) -> Path:
    """hloc's `match_features.main`, with our options in place of `conf`. Returns the match file.

    `features` is a path. Keypoints never move, so refinement only filters and adds matches. It needs the images:
    give `image_dir` if they have moved, or if the features are not from `hloc_extract`.
    """
    path = target(matches, export_dir, f"{Path(features).stem}_matches-oma_{Path(pairs).stem}.h5")
    hloc.notes_of(path, hloc.MATCHES)
    with hloc.reading(Path(features)) as first, hloc.reading(Path(features_ref or features)) as second:
        remembered: Any = {name: np.asarray(first.attrs[name]).item() for name in REMEMBERED if name in first.attrs}
        settings = Settings.resolve(options if options.get("settings") else remembered | options)
        chain, files = settings.chain(), (first, second)
        names = sorted({*hloc.image_names(first), *hloc.image_names(second)})
        hloc.check_names(names)
        listed = read_pairs(Path(pairs), names)
        how = MATCHES_REVISION, chain.matcher.fingerprint(), chain.max_size, chain.refine, chain.growth_rounds

        @lru_cache(None)
        def photo(name: str, side: int) -> Photo:
            if name not in files[side]:
                raise InputError(f"{files[side].filename} has no features of {name}, which {pairs} lists")
            if (folder := image_dir or files[side][name].attrs.get("image_dir")) is None:
                raise InputError(f"{files[side].filename} does not say where its images are: give image_dir")
            if not Path(folder, name).exists():
                raise InputError(f"{name} is not in {folder}: give the folder that holds it as image_dir")
            return read_photo(Path(folder), name)

        @lru_cache(2 * BLOCK)
        def described(name: str, side: int) -> Features:
            found = hloc.read_features(files[side], photo(name, side), chain.extractor.checkpoint.name)
            if not isinstance(found, Features):
                raise InputError(f"{files[side].filename} has no descriptors of {name}: give an extractor's features")
            return found

        @lru_cache(2 * BLOCK)
        def picture(name: str, side: int) -> Picture:
            return photo(name, side).picture(chain.max_size)

        @lru_cache(None)
        def digest(name: str, side: int) -> str:
            found = described(name, side)
            content = found.keypoints.numpy().tobytes() + found.descriptors.numpy().tobytes()
            return photo(name, side).digest + hashlib.sha256(content).hexdigest()

        with using_threads(settings.threads), hloc.writing(path, hloc.MATCHES, keep=True) as file:

            def match(pair: tuple[str, str]) -> None:
                key = key_of(*how, digest(pair[0], 0), digest(pair[1], 1))
                if not overwrite and hloc.pair_key(pair) in file and file[hloc.pair_key(pair)].attrs["key"] == key:
                    return
                both = described(pair[0], 0), described(pair[1], 1)
                found = chain.match(picture(pair[0], 0), picture(pair[1], 1), *both)
                radius = ANCHOR_PX * max(zoom(photo(name, side), settings) for side, name in enumerate(pair))
                hloc.write_matches(file, pair, len(both[0]), *anchored(found, *both, radius)).attrs["key"] = key

            run_all(match, listed, "Matching", settings.progress)
    return path


def export_hloc(
    images: PathLike,
    out: PathLike,
    *,
    intrinsics: Intrinsics | None = None,
    masks: PathLike | None = None,
    pairs: PathLike = "auto",
    **options: Unpack[Options],
) -> dict[str, Any]:
    """Write `features.h5`, `matches.h5` and `pairs.txt` to `out`, and return a summary.

    They hold what `reconstruct` would map: refined keypoints, described anew, and their verified matches.
    """
    out, settings = Path(out), Settings.resolve(options)
    chooser = PairChooser(pairs, listed := photo_names(Path(images), Path(masks) if masks else None))
    photos, unreadable = read_photos(Path(images), Path(masks) if masks else None, listed)
    require_two(photos, unreadable, images)
    hloc.check_names(photo.name for photo in photos)
    entries = "features.h5", "matches.h5", "pairs.txt"
    with quiet_colmap(), exporting(out, "hloc", entries, [Path(pairs)]) as (staging, record):
        views = make_views(photos, intrinsics)
        with collected(photos, unreadable, settings, out / STORE) as collection:
            _, graph, tracks = tracked(collection, views, chooser, settings.seed)
            with hloc.writing(staging / "features.h5", hloc.FEATURES) as file:
                for photo, xy in zip(collection.photos, tracks.keypoints, strict=True):
                    found = collection.chain.extractor.describe(collection.picture(photo, 0), torch.tensor(xy).float())
                    hloc.write_features(file, photo, found, zoom(photo, settings))
        names = [(collection.photos[pair.image0].name, collection.photos[pair.image1].name) for pair in tracks.pairs]
        with hloc.writing(staging / "matches.h5", hloc.MATCHES) as file:
            for both, pair in zip(names, tracks.pairs, strict=True):
                rows = len(tracks.keypoints[pair.image0])
                hloc.write_matches(file, both, rows, pair.indices, np.ones(len(pair.indices)))
        write_pairs(staging / "pairs.txt", names)
        record |= summarise(collection, settings) | {"counts": count(collection, graph, tracks)}
    return record


def read_hloc(
    images: PathLike, features: PathLike, matches: PathLike | None = None
) -> tuple[dict[str, Keypoints], dict[tuple[str, str], Matches]]:
    """What hloc's files hold of a folder's images, in our pixel frame: by name, and by pair of names.

    Keypoints are in the file's order, and are `Features` if it has descriptors.
    """
    with hloc.reading(Path(features)) as file:
        read = {photo.name: hloc.read_features(file, photo) for photo in read_photos(Path(images))[0]}
    if not (found := {name: each for name, each in read.items() if each is not None}):
        raise InputError(f"{features} has no keypoints of the images in {images}")
    if matches is None:
        return found, {}
    with hloc.reading(Path(matches)) as file:
        pairs = hloc.listed_pairs(file, found)
        return found, {pair: hloc.read_matches(file, pair, found[pair[0]], found[pair[1]]) for pair in pairs}


def listed_images(folder: Path, image_list: PathLike | Iterable[PathLike]) -> list[str]:
    """As names below the folder, each once."""
    listed = hloc.read_image_list(Path(image_list)) if isinstance(image_list, str | os.PathLike) else image_list
    names, root = [], Path(os.path.normpath(folder.absolute()))
    for written in listed:
        path = Path(os.path.normpath(root / os.fspath(written).replace("\\", "/")))
        if not (path.is_relative_to(root) and path.is_file()):
            raise InputError(f"image_list names {written}, which is not in {folder}: give paths below that folder")
        names.append(path.relative_to(root).as_posix())
    if not names:
        raise InputError("image_list names no image")
    return list(dict.fromkeys(names))


def target(path: PathLike | None, export_dir: PathLike | None, name: str) -> Path:
    if path is not None:
        return Path(path)
    if export_dir is None:
        raise InputError("Give export_dir, or the path of the file to write")
    return Path(export_dir, name)


def zoom(photo: Photo, settings: Settings) -> float:
    return max(1, max(photo.size) / settings.max_size)

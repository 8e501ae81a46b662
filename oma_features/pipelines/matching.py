"""Matching two images, and extracting or matching a whole folder into a file."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Unpack

from oma_features.core.devices import using_threads
from oma_features.core.errors import InputError
from oma_features.core.files import PathLike
from oma_features.core.images import ImageLike, MaskLike, Picture, load_picture
from oma_features.core.parallel import run_all
from oma_features.core.photos import Photo, photo_names, read_photos
from oma_features.core.types import Features, Matches
from oma_features.formats import hdf5
from oma_features.geometry.two_view import verify
from oma_features.pipelines.settings import Options, Settings
from oma_features.pipelines.sites import opened_store, site_of
from oma_features.sfm.collection import Collection, Records
from oma_features.sfm.pairs import PairChooser
from oma_features.sfm.store import STORE
from oma_features.sfm.turns import plan_pairs


def match(
    image0: ImageLike,
    image1: ImageLike,
    *,
    mask0: MaskLike | None = None,
    mask1: MaskLike | None = None,
    **options: Unpack[Options],
) -> Matches:
    """Match two images with the default pipeline: extract, match and refine, in any quarter turn.

    Both ends of every match lie inside the masks.
    """
    settings = Settings.resolve(options)
    chain = settings.chain()

    def prepare(given: tuple[ImageLike, MaskLike | None]) -> tuple[Picture, Features]:
        picture = load_picture(*given, chain.max_size)
        return picture, chain.extract(picture)

    with using_threads(settings.threads):
        (picture0, features0), (picture1, features1) = run_all(prepare, [(image0, mask0), (image1, mask1)], "", False)
        return chain.match_in_any_turn(picture0, picture1, features0, features1)


def match_files(
    path0: Path,
    path1: Path,
    *,
    out: Path | None,
    plot: Path | None,
    mask0: Path | None,
    mask1: Path | None,
    **options: Unpack[Options],
) -> dict[str, Any]:
    """`match` and `verify` for the command line: save the matches and a plot if asked, and return a summary."""
    settings = Settings.resolve(options)
    if out is not None:
        hdf5.check_target(out, Matches)
    if out is not None and out.exists() and len(hdf5.read_matches(out)) > 1:
        raise InputError(f"{out} holds the matches of a whole folder, which one pair would replace: give another")
    if plot is not None:
        from oma_features.viz.figures import check_plot_file

        check_plot_file(plot, [path0, path1, mask0, mask1])
    pictures = load_picture(path0, mask0, settings.max_size), load_picture(path1, mask1, settings.max_size)
    matches = match(*pictures, **options)
    geometry = verify(matches, threshold_px=settings.threshold_px, seed=settings.seed)
    if out is not None:
        hdf5.write_matches(out, [((path0.name, path1.name), matches)])
    if plot is not None:
        from oma_features.viz.matches import plot_matches

        plot_matches(*pictures, matches, geometry.inliers, path=plot)
    counts = {"matches": len(matches), "inliers": geometry.num_inliers, "geometry": geometry.kind}
    arrays = {"F": geometry.F, "H": geometry.H, "is_inlier": geometry.inliers} | matches.tensors()
    listed = {name: array.tolist() for name, array in arrays.items() if array is not None and name != "affines"}
    return settings.record(settings.chain()) | counts | listed


def extract_folder(
    images: PathLike, out: PathLike, *, masks: PathLike | None = None, **options: Unpack[Options]
) -> dict[str, Any]:
    """Write the features of a folder's images, or of one image, to an HDF5 file. Returns a summary."""
    out, settings = Path(out), Settings.resolve(options)
    hdf5.check_target(out, Features)
    photos, unreadable = read_photos(Path(images), Path(masks) if masks else None)
    with collected(photos, unreadable, settings, store_beside(out)) as collection:
        counts = dict[str, int]()

        def counted(photo: Photo) -> tuple[str, Features]:
            counts[photo.name] = len(features := collection.features(photo, 0))
            return photo.name, features

        hdf5.write_features(out, map(counted, collection.photos))
    return summarise(collection, settings) | {"out": str(out), "keypoints": counts}


def match_folder(
    images: PathLike,
    out: PathLike,
    *,
    pairs: PathLike = "auto",
    masks: PathLike | None = None,
    **options: Unpack[Options],
) -> dict[str, Any]:
    """Write the matches of pairs of a folder's images, unverified, to an HDF5 file. Returns a summary."""
    out, settings = Path(out), Settings.resolve(options)
    hdf5.check_target(out, Matches)
    chooser = PairChooser(pairs, names := photo_names(Path(images), Path(masks) if masks else None))
    photos, unreadable = read_photos(Path(images), Path(masks) if masks else None, names)
    with collected(photos, unreadable, settings, store_beside(out)) as collection:
        counts = collection.for_pairs(lambda here, pair: len(here.matches(pair)), plan_pairs(collection, chooser))
        names = [photo.name for photo in collection.photos]
        hdf5.write_matches(out, (((names[i], names[j]), collection.matches((i, j))) for i, j in counts))
    return summarise(collection, settings) | {"out": str(out), "pairs": len(counts), "matches": sum(counts.values())}


@contextmanager
def collected(
    photos: list[Photo],
    unreadable: dict[str, str],
    settings: Settings,
    store: PathLike | Records | None,
    kind: Callable[..., Collection] = Collection,
) -> Iterator[Collection]:
    """The photos with their features extracted. For the block, the store is open, and threads and cluster are set."""
    with site_of(settings) as site:
        chain = site.settings.chain()
        with using_threads(settings.threads), opened_store(store) as opened:
            yield kind(photos, unreadable, chain, opened, settings.progress, site.spread)


def store_beside(out: Path) -> Path:
    """Files in one folder share a store, so that `oma match` reuses what `oma extract` made."""
    return out.with_name(STORE)


def summarise(collection: Collection, settings: Settings) -> dict[str, Any]:
    work = {"images": len(collection.photos), "left_out": collection.unreadable, "computed": dict(collection.computed)}
    return settings.record(collection.chain) | work

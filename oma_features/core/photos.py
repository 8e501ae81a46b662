"""A folder of photos and their masks, known by their headers before anything is decoded."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from PIL import ExifTags, Image

from oma_features.core.decoding import opened, upright_size
from oma_features.core.errors import ImageError, InputError
from oma_features.core.files import sha256
from oma_features.core.folders import grouped, list_images, respelled, simplified
from oma_features.core.images import Picture, load_mask, load_picture
from oma_features.core.orientation import exif_of, orientation_of, stored_size, turn_upright
from oma_features.core.types import Size


@dataclass(frozen=True)
class Lens:
    """What EXIF says of the camera. Photos that agree in all of it share their intrinsics."""

    camera: str = ""
    focal_mm: float = 0.0
    focal_35mm: float = 0.0
    digital_zoom: float = 0.0

    @property
    def known(self) -> bool:
        return bool(self.focal_mm or self.focal_35mm)


@dataclass(frozen=True)
class Photo:
    name: str  # Its path below the folder.
    path: Path
    size: Size  # Upright.
    orientation: int
    lens: Lens
    digest: str  # Of the content of the image and its mask.
    mask: Path | None = None
    mask_orientation: int = 1  # COLMAP's masks lie in the stored grid; ours are upright.

    @property
    def stored_size(self) -> Size:
        return stored_size(self.size, self.orientation)

    def picture(self, max_size: int | None) -> Picture:
        picture = load_picture(self.path, None, max_size)
        if self.mask is None:
            return picture
        mask = load_mask(self.mask, stored_size(self.size, self.mask_orientation))
        return replace(picture, mask=turn_upright(mask, self.mask_orientation))


def model_in(scene: Path) -> Path | None:
    """The COLMAP model that lies beside a scene's `images/`."""
    return next((scene / name for name in ("truth", "sparse/0", "sparse") if (scene / name).is_dir()), None)


def photo_names(source: Path, masks: Path | None = None, only: Sequence[str] | None = None) -> list[str]:
    """The names that `read_photos` would read, without opening a file."""
    folder, names = (source.parent, [source.name]) if source.is_file() else (source, only or list_images(source))
    if masks is None:
        return list(names)
    if (place := masks.resolve()) == folder.resolve():
        raise InputError(f"The masks are in the images' own folder, {masks}: give them a folder of their own")
    if folder.resolve().is_relative_to(place):
        raise InputError(f"The images are inside the masks' folder, {masks}: give the masks a folder of their own")
    return [name for name in names if not (folder / name).parent.resolve().is_relative_to(place)]


def read_photos(
    source: Path, masks: Path | None = None, only: Sequence[str] | None = None
) -> tuple[list[Photo], dict[str, str]]:
    """The photos of a folder (`only` these, if given), or a single one, and the reason for each that cannot be read.

    A photo keeps its name from `only`, also if its file spells it another way.
    """
    folder, names = source.parent if source.is_file() else source, photo_names(source, masks, only)
    photos, unreadable, files = [], {}, respelled(folder, names)
    for name in names:
        try:
            photos.append(replace(read_photo(folder, files.get(name, name)), name=name))
        except ImageError as error:
            unreadable[name] = str(error)
    if masks is not None:
        by_stem = mask_index(masks)
        photos = [with_mask(photo, masks, by_stem) for photo in photos]
    return photos, unreadable


def mask_index(folder: Path) -> dict[str, list[str]]:
    return grouped(list_images(folder), lambda name: simplified(without_suffix(name)))


def read_photo(folder: Path, name: str) -> Photo:
    if re.search("[\ud800-\udfff]", name):
        raise ImageError(f"The name of {name!a} is not UTF-8, which COLMAP's files need: rename it")
    with opened(folder / name) as file:
        lens, size, orientation = read_lens(file), upright_size(file), orientation_of(file)
        return Photo(name, folder / name, size, orientation, lens, sha256(folder / name))


def read_lens(file: Image.Image) -> Lens:
    exif, tags = exif_of(file), ExifTags.Base
    details = exif.get_ifd(ExifTags.IFD.Exif)
    camera = " ".join(str(exif[tag]).strip("\0 ") for tag in (tags.Make, tags.Model) if tag in exif)
    values = [details.get(tag) for tag in (tags.FocalLength, tags.FocalLengthIn35mmFilm, tags.DigitalZoomRatio)]
    return Lens(camera, *(float(v) if hasattr(v, "__float__") and float(v) > 0 else 0.0 for v in values))  # type: ignore[arg-type]


def with_mask(photo: Photo, folder: Path, by_stem: dict[str, list[str]]) -> Photo:
    """Find the mask of `a.jpg`: `a.jpg.png` as COLMAP names it, or else `a.png`, in any image format."""
    stem = photo.name if simplified(photo.name) in by_stem else without_suffix(photo.name)
    found = by_stem.get(simplified(stem), [])
    found = [name for name in found if without_suffix(name) == stem] or found
    if len(found) != 1:
        wanted = f"add {without_suffix(photo.name)}.png or {photo.name}.png"
        problem = f"several masks in {folder}: keep one of {found}" if found else f"no mask in {folder}: {wanted}"
        raise InputError(f"{photo.name} has {problem}")
    path, orientation = folder / found[0], photo.orientation if stem == photo.name else 1
    with opened(path) as file:
        size, expected = upright_size(file), stored_size(photo.size, orientation)
    if size != expected:
        load_mask(path, expected)  # Raises, in the words that every wrong mask gets.
    return replace(photo, mask=path, mask_orientation=orientation, digest=f"{photo.digest}{sha256(path)}{orientation}")


def without_suffix(name: str) -> str:
    return name.rpartition(".")[0]

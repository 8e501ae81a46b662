"""Which files of a user's folder are images, and which of them a name that was written elsewhere means."""

import json
import logging
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

from oma_features.core.errors import InputError
from oma_features.core.files import GENERATOR, walk
from oma_features.core.images import SUFFIXES
from oma_features.core.limits import check_images

log = logging.getLogger(__name__)

# Where systems and network drives keep thumbnails, and deleted or earlier files.
CLUTTER = {"__macosx", "@eadir", "#recycle", "#snapshot", "@recycle", "@recently-snapshot", "$recycle.bin"}
RAW = {".dng", ".cr2", ".cr3", ".nef", ".arw", ".raf", ".orf", ".rw2", ".pef", ".srw", ".gpr"}
RAW |= {".nrw", ".iiq", ".3fr", ".x3f"}
OTHER_FORMATS = {".gif", ".jxl", ".jp2", ".exr", ".hdr", ".tga", ".psd", ".mpo", ".insp"}
VIDEOS = {".mp4", ".mov", ".m4v", ".avi", ".mkv", ".webm", ".mts", ".3gp"}


def list_images(folder: Path) -> list[str]:
    """The images in a folder and below it, as relative paths, with 2 before 10."""
    if not folder.is_dir():
        raise InputError(
            f"{folder} {'is not a folder' if folder.exists() else 'does not exist'}: give a folder of images"
        )
    names, others = [], []
    for name in user_files(folder):
        if (suffix := PurePosixPath(name).suffix.lower()) in SUFFIXES:
            names.append(name)
            check_images(len(names), folder)
        elif suffix in RAW or suffix in VIDEOS or suffix in OTHER_FORMATS:
            others.append(name)
    advice = others and (
        f"Passing over {len(others)} videos and pictures in RAW or other formats, such as {min(others)}: "
        "give a video on its own, and convert the pictures to JPEG or TIFF"
    )
    if not names:
        raise InputError(f"{folder} holds no images ({', '.join(sorted(SUFFIXES))}){f'. {advice}' if advice else ''}")
    if advice:
        log.warning("%s", advice)
    return in_order(names)


def user_files(folder: Path) -> Iterator[str]:
    """Relative paths, without hidden files, clutter and our own results."""
    for parent, folders, files in walk(folder):
        ours, prefix = our_results(parent), "".join(f"{part}/" for part in parent.relative_to(folder).parts)
        if "images" in ours and "images" in folders:  # The user may have meant them, or have added to them.
            log.warning("Passing over %s, which an earlier job wrote: to use it, give that folder", parent / "images")
        folders[:] = [name for name in folders if name not in ours and name.lower() not in CLUTTER]
        yield from (prefix + name for name in files if name not in ours)


def our_results(folder: Path) -> list[str]:
    """What a job or an export wrote there. Its frames, masks and previews are none of the user's photos."""
    names = []
    for file, key in (("summary.json", "files"), ("summary.json", "earlier_files"), ("export.json", "entries")):
        with suppress(OSError, ValueError, KeyError, TypeError):
            record = json.loads((folder / file).read_bytes())
            names += [*record[key]] if record["generator"] == GENERATOR else []
    return names


def in_order(names: Iterable[str]) -> list[str]:
    return sorted(names, key=lambda name: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name))


def simplified(name: str) -> str:
    """The same for all ways in which Windows, macOS and Linux write one name."""
    return unicodedata.normalize("NFC", name).replace("\\", "/").removeprefix("./").casefold()


def grouped(names: Iterable[str], key: Callable[[str], str] = simplified) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(key(name), []).append(name)
    return groups


def respelled(folder: Path, names: Iterable[str]) -> dict[str, str]:
    """For each name that is no file in the folder, the one file that is another spelling of it, if there is one."""
    wanted = set(names)
    missing = [name for name in wanted if not (folder / name).exists()]
    others = grouped(name for name in user_files(folder) if name not in wanted) if missing else {}
    return {name: found[0] for name in missing if len(found := others.get(simplified(name), [])) == 1}

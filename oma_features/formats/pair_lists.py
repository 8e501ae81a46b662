"""Lists of image pairs: two names a line, as hloc and COLMAP write them or a spreadsheet saves them."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from oma_features.core.errors import InputError
from oma_features.core.files import read_text
from oma_features.core.folders import grouped, simplified
from oma_features.core.images import SUFFIXES
from oma_features.core.limits import check_pairs
from oma_features.formats.intrinsics import NUMBER

SEPARATORS = r"""\s,;|"'"""
# A name ends with its extension, so it may hold spaces and commas without being quoted.
NAME = re.compile(rf"[^{SEPARATORS}].*?(?:{'|'.join(map(re.escape, sorted(SUFFIXES)))})(?=[{SEPARATORS}]|$)", re.I)


def read_pairs(path: Path, names: Sequence[str]) -> list[tuple[str, str]]:
    """The listed pairs of `names`, each once. Titles, comments, blank rows and further columns are passed over."""
    exact, loose = set(names), grouped(names)

    def known(written: str, number: int) -> str:
        found = [written] if written in exact else loose.get(simplified(written), [])
        # A row number or a score may stand before the names.
        found = found or loose.get(simplified(re.sub(rf'^(?:{NUMBER}"?[,;\t]"?)+', "", written)), [])
        if len(found) != 1:
            problem = f"could be any of {found}" if found else "is not among the images"
            raise InputError(f"{path}, line {number}: {written!r} {problem}. Names are paths below the image folder")
        return found[0]

    pairs: dict[frozenset[str], tuple[str, str]] = {}
    check_pairs((text := read_text(path)).count("\n"), path)
    for number, line in enumerate(text.splitlines(), 1):
        written = NAME.findall(line)
        comment = line.lstrip().startswith("#") and not (written and written[0] in exact)
        if comment or not re.search(f"[^{SEPARATORS}]", line) or not (written or pairs):
            continue
        if len(written) != 2:
            raise InputError(
                f"{path}, line {number}: expected two image names with their extensions, not {line[:200]!r}"
            )
        pair = known(written[0], number), known(written[1], number)
        if pair[0] != pair[1]:
            pairs.setdefault(frozenset(pair), pair)
    if not pairs:
        raise InputError(f"{path} lists no pairs: write two image names a line, with their extensions")
    return list(pairs.values())


def write_pairs(path: Path, pairs: Iterable[tuple[str, str]]) -> None:
    path.write_text("".join(f"{name0} {name1}\n" for name0, name1 in pairs), encoding="utf-8")

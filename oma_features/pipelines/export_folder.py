"""The folder that an export writes. Its `export.json` lists the entries, and only listed ones are ever replaced."""

import json
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from oma_features.core.errors import InputError
from oma_features.core.files import exclusive, write_json
from oma_features.pipelines.outputs import FORMAT_VERSION, GENERATOR, is_ours

RECORD = "export.json"


@contextmanager
def exporting(
    out: Path, kind: str, entries: Sequence[str], inputs: Iterable[Path]
) -> Iterator[tuple[Path, dict[str, Any]]]:
    """Yield an empty folder for these `entries`, which move to `out` if the block succeeds, and the record to fill."""
    own_entries(out, kind, entries)
    targets = [out.resolve() / name for name in entries]
    for path in inputs:
        if any(map(path.resolve().is_relative_to, targets)):
            raise InputError(f"The export would replace its own input, {path}: give another --out")

    staging, head = out / ".staging", {"generator": GENERATOR, "format_version": FORMAT_VERSION, "format": kind}
    with exclusive(out):
        ours = own_entries(out, kind, entries)  # Another run may have ended since.
        shutil.rmtree(staging, ignore_errors=True)
        (staging / ".previous").mkdir(parents=True)
        try:
            yield staging, (record := dict(head))
            record["entries"] = written = [name for name in entries if (staging / name).exists()]
            # If the run is killed among the moves, the next one owns the old entries and the new.
            write_json(out / RECORD, head | {"entries": [name for name in entries if name in (*ours, *written)]})
            for name in entries:
                if (out / name).exists():
                    (out / name).rename(staging / ".previous" / name)
                if name in written:
                    (staging / name).rename(out / name)
            write_json(out / RECORD, record)
            record["out"] = str(out)  # For the caller. The file travels with the folder.
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def own_entries(out: Path, kind: str, entries: Sequence[str]) -> list[str]:
    """What an earlier export wrote to `out`. Anything else in the place of `entries` is refused."""
    earlier = json.loads((out / RECORD).read_bytes()) if is_ours(out / RECORD) else {}
    if earlier.get("format", kind) != kind:
        raise InputError(f"{out} holds an export for {earlier['format']}: give another --out")
    ours = [RECORD, *earlier.get("entries", [])] if earlier else []
    if foreign := [name for name in (*entries, RECORD) if name not in ours and (out / name).exists()]:
        raise InputError(f"{out} holds {', '.join(foreign)} that this export did not write: give another --out")
    return ours

"""Run the product beside its peers, on the same threads, and write the tables of the pages in this folder.

    python zoo/benchmark.py [TABLE ...] [--threads N] [--only PATTERN]

Times are wall-clock seconds without start-up: imports, loading weights and Numba's compilation come first.
"""

import argparse
import os
import platform
import re
import sys
import tempfile
from fnmatch import fnmatch
from pathlib import Path

import cv2
import pycolmap
import torch

import oma_features as oma

HERE = Path(__file__).resolve().parent
DATA = Path(os.environ.get("OMA_DATA", HERE.parents[1] / "shared" / "data"))
sys.path.append(str(DATA.parent / "tools"))  # The independent scorer, the peers and the plain LANet.

from accuracy import Accuracy  # noqa: E402
from commands import Commands  # noqa: E402
from corners import Corners  # noqa: E402
from objects import Objects  # noqa: E402
from plot import PANELS, draw  # noqa: E402
from scale import Scale  # noqa: E402
from speed import Speed  # noqa: E402
from workers import Workers  # noqa: E402


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help="By default, all.")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--only", metavar="PATTERN", help="Print the rows whose label fits, and write nothing.")
    parser.add_argument("--weights", type=Path, default=HERE.parent / ".venv" / "peer-weights")
    parser.add_argument("--scans", type=Path, help="A new folder in which to keep the object scans.")
    parser.add_argument("--before", type=Path, help="A run of the recipe dense.photos, to compare dense.oma with.")
    parser.add_argument("--photos", type=Path, default=DATA / "objects/buddha/images", help="For the table workers.")
    parser.add_argument("--towns", type=Path, help="A folder in which to keep the rendered sets of the table scale.")
    parser.add_argument("--corners", type=Path, help="A folder in which to keep the inputs of the table corners.")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    cv2.setNumThreads(arguments.threads)
    pycolmap.logging.minloglevel = 3

    with tempfile.TemporaryDirectory() as folder:  # Compiles the loops of mapping.
        oma.demo(folder, progress=False, max_size=320)
    accuracy, scratch = Accuracy(DATA, arguments.weights, arguments.threads), tempfile.TemporaryDirectory()
    objects = Objects(accuracy, arguments.scans or Path(scratch.name), arguments.before)
    tables = accuracy.tables() | Speed(DATA).tables() | objects.tables() | Workers(arguments.photos).tables()
    tables |= Scale(arguments.towns or Path(scratch.name), arguments.threads).tables()
    tables |= Commands(DATA, arguments.threads).tables()
    tables |= Corners(DATA, arguments.corners or Path(scratch.name), arguments.weights, arguments.threads).tables()
    if unknown := set(arguments.tables) - tables.keys():
        parser.error(f"There is no table {min(unknown)!r}: give any of {', '.join(tables)}")
    for name in arguments.tables or tables:
        rows = []
        for label, measure in tables[name].items():
            if fnmatch(label, arguments.only or "*"):
                rows.append({"": label} | measure())
                print(name, rows[-1], flush=True)
        if not arguments.only:
            publish(name, rows, arguments.threads)
            if name in PANELS:
                draw()


def publish(name: str, rows: list[dict[str, object]], threads: int) -> None:
    """Replace the table that stands between its two comments in a page of this folder."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    lines = [columns, ["---"] * len(columns), *([row.get(column, "") for column in columns] for row in rows)]
    table = "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)
    capabilities = torch.cpu.get_capabilities()
    machine = f"{capabilities.get('cpu_name', platform.machine())}, {threads} thread{'s' * (threads > 1)}"
    (page,) = (page for page in HERE.glob("*.md") if f"<!-- {name} -->" in page.read_text())
    block = f"<!-- {name} -->\n{table}\n{machine}, torch {torch.__version__}.\n<!-- end -->"
    page.write_text(re.sub(f"<!-- {name} -->.*?<!-- end -->", lambda _: block, page.read_text(), flags=re.S))


if __name__ == "__main__":
    main()

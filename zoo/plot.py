"""Accuracy against time, drawn from the tables of README.md in this folder."""

import re
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, ScalarFormatter

PAGE = Path(__file__).with_name("README.md")
PANELS = {"mapping": "Six mapping sets", "sparse": "Five sparse sets", "stereo": "Five stereo sets"}
OURS, PEERS = "#0072b2", "#d55e00"
ABOVE, BELOW, LEFT, RIGHT = (0, 9, "center"), (0, -15, "center"), (-7, -3, "right"), (7, -3, "left")
# By row: the name in the plot, its colour, and where it stands.
SHOWN = {
    "`--preset fast`": ("fast", OURS, LEFT),
    "`oma reconstruct`": ("balanced", OURS, ABOVE),
    "default pipeline": ("balanced", OURS, ABOVE),
    "`--preset best`": ("best", OURS, RIGHT),
    "COLMAP": ("COLMAP", PEERS, BELOW),
    "ALIKED + LightGlue": ("ALIKED +\nLightGlue", PEERS, RIGHT),
}


def read_table(name: str) -> dict[str, dict[str, str]]:
    block = re.search(f"<!-- {name} -->(.*?)<!-- end -->", PAGE.read_text(), re.S)[1]
    columns, _, *rows = ([cell.strip(" *") for cell in line.split("|")[1:-1]] for line in re.findall(r"\|.*", block))
    return {row[0]: dict(zip(columns, row, strict=True)) for row in rows}


def draw() -> None:
    figure = Figure((12, 4), layout="constrained")
    for axes, (table, title) in zip(figure.subplots(1, len(PANELS)), PANELS.items(), strict=True):
        for label, row in read_table(table).items():
            if label in SHOWN:
                (name, colour, (*offset, side)), place = SHOWN[label], (float(row["Seconds"]), float(row["Mean"]))
                sets = [float(cell) for column, cell in row.items() if column not in ("", "Mean", "Seconds")]
                axes.scatter([place[0]] * len(sets), sets, 45, colour, "_", alpha=0.55, linewidths=1)
                axes.scatter(*place, 55, colour, zorder=3)
                axes.annotate(name, place, offset, textcoords="offset points", ha=side, color=colour, size=9)
        axes.set(title=title, xscale="log", xlabel="Seconds, all sets", xlim=(5, 2500), ylim=(-3, 106))
        axes.xaxis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())
        axes.grid(alpha=0.2)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supylabel("Pose AUC@5: mean (dot), each set (dash)", size="medium")
    figure.savefig(PAGE.with_name("accuracy-and-time.png"), dpi=110, metadata={"Software": None})


if __name__ == "__main__":
    draw()

"""The challenges' CSV files. Cells stay text, and a matrix is one cell."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from oma_features.core.errors import InputError
from oma_features.core.files import atomic, read_text

DELIMITERS = ",;\t|"


@dataclass(frozen=True)
class Row:
    cells: dict[str, str]
    place: str  # The file and the line, for messages.
    decimal: str = "."  # A spreadsheet that separates cells otherwise may write a comma.

    def __getitem__(self, column: str) -> str:
        if not self.cells[column]:
            raise InputError(f"{self.place}: {column} is empty")
        return self.cells[column]

    def numbers(self, column: str, count: int | None = None, separator: str = r"\s*;\s*|\s+") -> np.ndarray:
        try:
            values = np.array(re.split(separator, self[column].replace(self.decimal, ".")), float)
        except ValueError as error:
            raise InputError(f"{self.place}: {column} is not numbers with decimal points: {error}") from error
        if count not in (None, len(values)):
            raise InputError(f"{self.place}: {column} needs {count} numbers and has {len(values)}")
        return values

    def finite(self, column: str, count: int | None = None) -> np.ndarray:
        if not np.isfinite(values := self.numbers(column, count)).all():
            raise InputError(f"{self.place}: {column} must be finite, not {self[column]}")
        return values


def records(text: str, delimiter: str, path: Path) -> Iterator[tuple[int, list[str]]]:
    """Each line's number and cells, as they are written."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter)
    try:
        for cells in reader:
            yield reader.line_num, cells
    except csv.Error as error:
        raise InputError(f"{path}, line {reader.line_num}: {error}") from error


def read_table(path: Path, *headers: Sequence[str]) -> list[Row]:
    """The rows below the first line that has all columns of one of the headers. Blank rows are passed over."""
    text = read_text(path)
    for delimiter in DELIMITERS:
        lines = ((n, [cell.strip() for cell in cells]) for n, cells in records(text, delimiter, path))
        headings = ([re.sub(r"[\s-]+", "_", cell.lower()) for cell in cells] for _, cells in lines)
        if header := next((names for names in headings if any(set(each) <= set(names) for each in headers)), None):
            break
    else:
        expected = " or ".join(dict.fromkeys(",".join(each) for each in headers))
        raise InputError(f"{path} has no header with the columns {expected}")
    if repeated := [column for each in headers for column in each if header.count(column) > 1]:
        raise InputError(f"{path} has the column {repeated[0]} twice: keep one")
    rows = []
    for number, cells in lines:
        if any(cells[len(header) :]):
            raise InputError(f"{path}, line {number}: {len(cells)} cells under a header of {len(header)}")
        if any(cells):
            named = dict(zip(header, cells + [""] * len(header), strict=False))
            rows.append(Row(named, f"{path}, line {number}", "." if delimiter == "," else ","))
    if not rows:
        raise InputError(f"{path} has a header and no rows")
    return rows


def indexed(rows: Iterable[Row], *columns: str) -> dict[tuple[str, ...], Row]:
    """The rows by their cells in these columns, which must tell them apart."""
    found: dict[tuple[str, ...], Row] = {}
    for row in rows:
        key = tuple(row[column] for column in columns)
        if found.setdefault(key, row) is not row:
            raise InputError(f"{row.place}: {' '.join(key)} is listed twice")
    return found


def write_table(path: Path, columns: Sequence[str], rows: Iterable[Mapping[str, str]]) -> None:
    with atomic(path) as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, columns, lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)

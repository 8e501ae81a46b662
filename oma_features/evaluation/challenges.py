"""Entries for the Image Matching Challenges of all years."""

import zipfile
from pathlib import Path
from typing import Any

from oma_features.core.errors import InputError
from oma_features.core.files import PathLike, exclusive
from oma_features.evaluation.kaggle.validation import check_entry
from oma_features.evaluation.kaggle.years import YEARS

IMC = "imc2021"
IMC_OPTIONS = {"features_only", "name", "authors", "email", "description"}
KAGGLE_OPTIONS = {"split", "pairs", "mapper"}


def submit(challenge: str, data: PathLike, out: PathLike, **options: Any) -> dict[str, Any]:
    """Write an entry for the challenge's data to `out`, a zip for imc2021 and else a CSV file. Returns a summary.

    All take the shared options, `time_budget_s` and `store`. The Kaggle years also take `split`, `pairs` and `mapper`;
    imc2021 takes `features_only`, `name`, `authors`, `email` and `description`.
    """
    if challenge not in (IMC, *YEARS):
        raise InputError(f"Unknown challenge {challenge!r}: give one of {IMC}, {', '.join(YEARS)}")
    options = {name: value for name, value in options.items() if value is not None}
    if foreign := options.keys() & (KAGGLE_OPTIONS if challenge == IMC else IMC_OPTIONS):
        raise InputError(f"{challenge} has no option --{min(foreign).replace('_', '-')}: leave it out")
    with exclusive(Path(out).parent, Path(out).name):
        if challenge == IMC:
            from oma_features.evaluation.imc import entry as imc

            return imc.write_entry(data, out, **options)
        from oma_features.evaluation.kaggle import entry as kaggle

        return kaggle.write_entry(YEARS[challenge], data, out, **options)


def validate(path: PathLike, data: PathLike | None = None, *, split: str = "test") -> list[str]:
    """The problems of an entry of any year; none if it is valid. With `data`, it must cover exactly that."""
    path, folder = Path(path), None if data is None else Path(data)
    if not path.is_file():
        raise InputError(f"{path} is not a file: give an entry's zip or CSV file")
    if path.suffix.lower() == ".zip" or (path.suffix.lower() != ".csv" and zipfile.is_zipfile(path)):
        from oma_features.evaluation.imc import validation as imc

        return imc.check_entry(path, folder)
    return check_entry(path, folder, split)

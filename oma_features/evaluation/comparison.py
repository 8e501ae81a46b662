"""Scoring several models on one task, and the table, plot and files that compare them."""

import inspect
import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from oma_features import __version__
from oma_features.core.errors import InputError
from oma_features.core.files import PathLike, atomic, exclusive, scratch_folder, write_json
from oma_features.pipelines.outputs import FORMAT_VERSION, GENERATOR, is_ours
from oma_features.pipelines.settings import Options, Settings
from oma_features.sfm.store import STORE
from oma_features.zoo.model import Model

JSON, MARKDOWN, PLOT = FILES = "scores.json", "scores.md", "scores.png"

Scores = dict[str, Any]


@dataclass(frozen=True, eq=False)
class Comparison:
    """The scores of each model, under its label. The metrics are the keys of their `intervals`."""

    data: str
    results: dict[str, Scores]
    task: str

    def rows(self) -> list[list[str]]:
        """A heading, then a row for each model."""
        metrics = metrics_of(self.results)
        return [["Model", "Checkpoints (trained by)", *metrics, "Seconds"]] + [
            [
                label,
                ", ".join(f"{each['name']} ({each['trained_by']})" for each in scores.get("checkpoints", {}).values()),
                *(with_interval(scores, metric) for metric in metrics),
                f"{scores['seconds']:.1f}" if "seconds" in scores else "",
            ]
            for label, scores in self.results.items()
        ]

    def markdown(self) -> str:
        """The table of `rows`, and one by scene if there are several."""
        metrics = metrics_of(self.results)
        by_scene = sorted(
            [scene, label, *("none" if means.get(metric) is None else f"{means[metric]:.4g}" for metric in metrics)]
            for label, scores in self.results.items()
            for scene, means in scores.get("scenes", {}).items()
        )
        tables = [self.rows()] + [[["Scene", "Model", *metrics], *by_scene]] * (len(by_scene) > len(self.results))
        caption = f"Scores on {as_text(self.data)}, with 95% bootstrap intervals. Settings are in {JSON}.\n"
        return "\n".join([caption, *map(markdown_table, tables)])

    def __repr__(self) -> str:
        return f"Comparison({self.task} on {self.data}: {', '.join(self.results)})"

    def _repr_markdown_(self) -> str:
        return markdown_table(self.rows())

    def record(self) -> dict[str, Any]:
        about = {"generator": GENERATOR, "version": __version__, "format_version": FORMAT_VERSION}
        return about | {"task": self.task, "data": self.data, "results": self.results}

    def save(self, out: PathLike) -> None:
        """Write `scores.json`, `scores.md` and `scores.png` into the folder."""
        from oma_features.viz.scores import plot_scores

        check_folder(out := Path(out), self.task)
        write_json(out / JSON, self.record())
        with atomic(out / MARKDOWN) as scratch:
            scratch.write_text(self.markdown(), encoding="utf-8")
        with atomic(out / PLOT) as scratch:
            plot_scores(self.results, metrics_of(self.results)).savefig(scratch, dpi=110)


def compare(
    evaluate: Callable[..., Scores],
    data: PathLike,
    models: Sequence[str | Mapping[str, Any]],
    *,
    out: PathLike | None = None,
    **options: Any,
) -> Comparison:
    """Call `evaluate`, such as `oma.evaluate_stereo`, for each model: an extractor's name, or options of its own.

    The folder `out` gets the table, plot and JSON after each model. If `evaluate` takes a `store`, all models share
    one: the one given, else one in `out`, else a temporary one.
    """
    if isinstance(models, str) or not models:
        raise InputError(f"Give the models to compare as a list, such as ['sift', 'lanet'], not {models!r}")
    comparison = Comparison(str(data), {}, getattr(evaluate, "__name__", "").removeprefix("evaluate_"))
    if out is not None:
        check_folder(Path(out), comparison.task)
    matches = "store" in inspect.signature(evaluate).parameters
    variants = [{"extractor": model} if isinstance(model, str) else dict(model) for model in models]
    for variant in variants[1:]:  # A misspelt name or a failed download must not show only after hours.
        load_models(options | variant, matches)
    with nullcontext() if out is None else exclusive(Path(out)), scratch_folder() as scratch:
        if matches and options.get("store") is None:
            options["store"] = Path(out or scratch) / STORE
        for variant in variants:
            scores = evaluate(data, **options | variant)
            label = label_of(variant) or " ".join(each["name"] for each in scores.get("checkpoints", {}).values())
            if label in comparison.results:
                label += f" ({len(comparison.results) + 1})"
            comparison.results[label] = scores
            if out is not None:
                comparison.save(out)
    return comparison


def load_models(options: dict[str, Any], matches: bool) -> None:
    settings = Settings.resolve(cast(Options, {name: options.get(name) for name in Options.__annotations__}))
    if matches:
        settings.chain()
    else:
        settings.model(options.get("descriptor") or settings.extractor)


def label_of(variant: dict[str, Any]) -> str:
    named = {name: value.checkpoint.name if isinstance(value, Model) else value for name, value in variant.items()}
    return " ".join(str(value) if isinstance(value, str | Path) else f"{name}={value}" for name, value in named.items())


def check_folder(out: Path, task: str) -> None:
    """Refuse a folder in which we would replace another program's files, or another task's scores."""
    if out.exists() and not out.is_dir():
        raise InputError(f"{out} is a file: give a folder for {', '.join(FILES)}")
    if (present := [name for name in FILES if (out / name).exists()]) and not is_ours(out / JSON):
        raise InputError(f"{out} holds {', '.join(present)} that oma_features did not write: give another --out")
    if present and (earlier := json.loads((out / JSON).read_bytes()).get("task")) != task:
        raise InputError(
            f"{out} holds the scores of {earlier or 'another task'}: give another --out, "
            f"and --store {out / STORE} to reuse any features and matches"
        )


def metrics_of(results: dict[str, Scores]) -> list[str]:
    return list(dict.fromkeys(metric for scores in results.values() for metric in scores["intervals"]))


def markdown_table(rows: list[list[str]]) -> str:
    heading, *body = [[as_text(cell) for cell in row] for row in rows]
    return "".join(f"| {' | '.join(row)} |\n" for row in [heading, ["---"] * len(heading), *body])


def with_interval(scores: Scores, metric: str) -> str:
    if scores.get(metric) is None:
        return "none"
    low, high = scores["intervals"][metric]
    digits = 1 if high > 10 else 3
    return f"{scores[metric]:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def as_text(cell: str) -> str:
    """`cell` with nothing left that Markdown or HTML would act on."""
    return re.sub(r"[\\`*_\[\]<>|&~$!#]", r"\\\g<0>", " ".join(cell.splitlines()))

"""Choosing a model, its ratio threshold and its inlier threshold on validation scenes."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Unpack, cast

from oma_features.core.errors import InputError
from oma_features.core.files import PathLike, scratch_folder, write_json
from oma_features.evaluation.stereo import evaluate_stereo
from oma_features.pipelines.outputs import GENERATOR, is_ours
from oma_features.pipelines.settings import Options, Settings
from oma_features.pipelines.sites import cluster_of
from oma_features.sfm.store import STORE
from oma_features.zoo.model import Model

log = logging.getLogger(__name__)

RATIOS = (0.8, 0.85, 0.9, 0.95, 0.99, 1.0)
THRESHOLDS_PX = (0.25, 0.5, 0.75, 1.0, 1.5, 2.0)
KEPT = (
    "matcher",
    "max_keypoints",
    "max_size",
    "refine",
    "growth_rounds",
    "effort",
)  # The choice holds only with these.


def tune(
    data: PathLike,
    out: PathLike,
    *,
    extractors: Sequence[str] = (),
    ratios: Sequence[float] = RATIOS,
    thresholds_px: Sequence[float] = THRESHOLDS_PX,
    protocol: str | None = None,
    estimator: str | None = None,
    pairs: PathLike = "exhaustive",
    images: PathLike | None = None,
    store: PathLike | None = None,
    **options: Unpack[Options],
) -> dict[str, Any]:
    """Write the settings with the best stereo score to the JSON file `out`, and return its content.

    For each of the `extractors`, the ratios are tried at the usual threshold, then the thresholds at the best ratio.
    Of equal scores the earlier wins, and the usual values come first. The test scenes of IMC are never read. The
    other arguments are those of `evaluate_stereo`.
    """
    out, settings = Path(out), Settings.resolve(options)
    replaceable = not out.exists() or (is_ours(out) and "tuning" in json.loads(out.read_bytes()))
    if out.suffix.lower() != ".json" or not replaceable:
        raise InputError(f"{out} must end in .json, and be new or a file that `oma tune` wrote: give another --out")
    if isinstance(extractors, str) or any(isinstance(each, Model) for each in (settings.extractor, settings.matcher)):
        raise InputError("A settings file names its models: give a list of names or folders as `extractors`")
    # A value that the options fix is not searched.
    sweeps = {
        "ratio": ratios if settings.matcher == "nearest" and settings.ratio is None else (),
        "threshold_px": thresholds_px if settings.threshold_px is None else (),
    }
    variants: list[dict[str, Any]] = [{"extractor": str(each)} for each in extractors or [str(settings.extractor)]]
    steps: list[dict[str, Any]] = [variants[0] | {name: value} for name, values in sweeps.items() for value in values]
    for change in variants + steps:
        Settings.resolve(cast(Options, options | change)).chain()  # A mistake shows before the long search.
    task: dict[str, Any] = {"protocol": protocol, "estimator": estimator, "pairs": pairs, "images": images}
    trials: list[dict[str, Any]] = []

    def attempt(choice: dict[str, Any]) -> dict[str, Any]:
        scores = evaluate_stereo(data, subset="val", store=shared, **task, **cast(Options, options | choice))
        metric, threshold = "maa10" if "maa10" in scores else "auc5", scores["protocol"]["threshold_px"]
        used = {
            "extractor": choice["extractor"],
            "ratio": scores["checkpoints"]["matcher"]["ratio"] if settings.matcher == "nearest" else None,
            "threshold_px": None if isinstance(threshold, dict) else threshold,
        }
        about = {"metric": metric, "protocol": scores["protocol"], "pairs": scores["pairs"]}
        trials.append({"choice": used, "score": scores[metric], "interval": scores["intervals"][metric]} | about)
        log.info("%s: %s %.4g", ", ".join(f"{name} {value}" for name, value in used.items()), metric, scores[metric])
        return trials[-1]

    with scratch_folder() as scratch, cluster_of(settings) as cluster:
        options["cluster"] = cluster
        shared = store or Path(scratch, STORE)
        for variant in variants:
            best = attempt(variant)
            for name, values in sweeps.items():
                others = [attempt(best["choice"] | {name: value}) for value in values if value != best["choice"][name]]
                best = max([best, *others], key=lambda trial: trial["score"])

    best = max(trials, key=lambda trial: trial["score"])
    content = {name: getattr(settings, name) for name in KEPT} | {"matcher": str(settings.matcher)} | best["choice"]
    listed = [{**trial["choice"], "score": trial["score"], "interval": trial["interval"]} for trial in trials]
    notes = {name: value for name, value in best.items() if name != "choice"} | {"data": str(data), "trials": listed}
    content |= {"generator": GENERATOR, "tuning": notes}
    write_json(out, content)
    return content

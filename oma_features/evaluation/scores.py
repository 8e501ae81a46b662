"""From a value for each sample to a score with a bootstrap interval."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

RESAMPLES = 1000
ENDS = (0.025, 0.975)  # Of a 95% interval.

Group = str | tuple[str, ...]


def summarise(
    samples: Mapping[str, ArrayLike], groups: Sequence[Group] | None = None, *, seed: int = 0, digits: int | None = None
) -> dict[str, Any]:
    """Each metric's mean under its name, its 95% interval under `intervals`, and each scene's mean under `scenes`.

    `samples` has one value a sample for each metric. NaN says that the metric is undefined there, and takes no part;
    a metric that is undefined everywhere is None. `groups` names each sample's scene: then every scene counts the
    same, whatever its size, and samples are redrawn within their scene. A tuple such as (scene, bag size) nests the
    means, and `scenes` has every level, as in "scene/5". `digits` rounds the figures.
    """
    columns = {name: np.asarray(values, float) for name, values in samples.items()}
    count = len(next(iter(columns.values())))
    paths = [(group,) if isinstance(group, str) else group for group in groups or [()] * count]

    def figure(value: float) -> float | None:
        return None if np.isnan(value) else float(value) if digits is None else round(float(value), digits)

    result: dict[str, Any] = {}
    intervals, scenes = {}, defaultdict[str, dict[str, float | None]](dict)
    for name, values in columns.items():
        leaves = defaultdict(list)
        for path, value in zip(paths, values, strict=True):
            if not np.isnan(value):
                leaves[path].append(value)
        rng = np.random.default_rng(seed)
        means = {path: resampled_means(np.array(leaf), rng) for path, leaf in leaves.items()}
        overall = nested_mean(means)
        result[name] = figure(overall[0])
        intervals[name] = [figure(end) for end in np.quantile(overall[1:], ENDS)]
        for top in dict.fromkeys(path[:depth] for path in paths for depth in range(1, len(path) + 1)):
            scenes["/".join(top)][name] = figure(nested_mean(below(means, *top))[0])
    return result | {"intervals": intervals} | ({"scenes": dict(scenes)} if groups else {})


def resampled_means(values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The mean of the values, then the means of `RESAMPLES` draws from them."""
    levels, counts = np.unique(values, return_counts=True)
    if 8 * len(levels) < len(values):  # Scores in steps, such as mAA: drawing how often each occurs is the same.
        redrawn = rng.multinomial(len(values), counts / len(values), RESAMPLES) @ levels / len(values)
    else:
        batches = np.array_split(np.arange(RESAMPLES), min(RESAMPLES, len(values) // 100 + 1))
        redrawn = np.concatenate([rng.choice(values, (len(each), len(values))).mean(1) for each in batches])
    return np.r_[values.mean(), redrawn]


def nested_mean(means: dict[tuple[str, ...], np.ndarray]) -> np.ndarray:
    if not means:
        return np.full(1 + RESAMPLES, np.nan)
    if () in means:
        return means[()]
    return np.mean([nested_mean(below(means, top)) for top in dict.fromkeys(path[0] for path in means)], 0)


def below(means: dict[tuple[str, ...], np.ndarray], *top: str) -> dict[tuple[str, ...], np.ndarray]:
    return {path[len(top) :]: value for path, value in means.items() if path[: len(top)] == top}


def areas_under_curve(errors: ArrayLike, limits: Sequence[float], name: str = "auc") -> dict[str, np.ndarray]:
    """For each limit, samples whose mean is the area under the curve of recall against threshold, in percent."""
    return {f"{name}{limit}": 100 * np.clip(1 - np.asarray(errors, float) / limit, 0, 1) for limit in limits}

"""The options that every job shares, their presets, and the models that they name."""

import json
import math
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, TypedDict

import torch

from oma_features.core.cluster.pool import Cluster
from oma_features.core.errors import InputError
from oma_features.core.files import PathLike, read_text
from oma_features.matchers.chain import MatchingChain
from oma_features.zoo.checkpoints import Checkpoint
from oma_features.zoo.dense import DenseMatcher
from oma_features.zoo.extractors import Extractor
from oma_features.zoo.fast import in_float32
from oma_features.zoo.matchers import ImageMatcher, Matcher
from oma_features.zoo.merging import Merged
from oma_features.zoo.model import Model
from oma_features.zoo.registry import shared

PRESETS: dict[str, dict[str, Any]] = {
    "fast": {"max_keypoints": 1024, "max_size": 800, "growth_rounds": 2, "effort": 0},
    "balanced": {"max_keypoints": 2048, "max_size": 1024, "growth_rounds": 4, "effort": 1},
    "best": {"max_keypoints": 4096, "max_size": 1600, "growth_rounds": 4, "effort": 2},
}
OBJECT_MATCHERS = {
    "fast": {"min_side": 224, "max_side": 224, "rounds": 2},
    "balanced": {"min_side": 288, "max_side": 288, "rounds": 3},
    "best": {"min_side": 352, "max_side": 384, "rounds": 4},
}
NOTES = ("generator", "tuning")  # What `oma tune` writes beside the settings.


class Options(TypedDict, total=False):
    """Keyword arguments of every job. They override the `settings` file, which overrides the preset."""

    preset: str | None
    settings: PathLike | None
    extractor: PathLike | Extractor | None
    matcher: PathLike | Matcher | ImageMatcher | None
    max_keypoints: int | None
    max_size: int | None
    refine: bool | None
    growth_rounds: int | None
    effort: int | None
    ratio: float | None
    threshold_px: float | None
    weights: PathLike | None
    device: str | None
    threads: int | None
    cluster: str | Cluster | None
    seed: int | None
    progress: bool | None


@dataclass(frozen=True, kw_only=True)
class Settings:
    preset: str
    extractor: PathLike | Extractor = "lanet.oma-small"
    matcher: PathLike | Matcher | ImageMatcher = "nearest"
    max_keypoints: int
    max_size: int
    refine: bool = True
    growth_rounds: int
    effort: int
    ratio: float | None = None
    threshold_px: float | None = None  # Of the inliers of a single, scored or submitted pair.
    weights: PathLike | None = None
    device: str = "auto"
    threads: int | None = None
    cluster: str | Cluster | None = None
    seed: int = 0
    progress: bool = True
    float32: bool = False  # Set for a cluster of which only some machines compute in bfloat16.

    @classmethod
    def resolve(cls, options: Options) -> "Settings":
        chosen: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
        if (path := options.get("settings")) is not None:
            saved = read_settings(Path(path))
            if chosen.get("matcher", "nearest") != "nearest":  # The file's ratio went with the matcher that it had.
                saved.pop("ratio", None)
            chosen = saved | chosen
            del chosen["settings"]
        if unknown := chosen.keys() - {field.name for field in fields(cls)}:
            raise InputError(f"Unknown option {min(unknown)!r}: the options are {', '.join(Options.__annotations__)}")
        preset = str(chosen.setdefault("preset", "balanced"))
        if preset not in PRESETS:
            raise InputError(f"Unknown preset {preset!r}: give one of {', '.join(PRESETS)}")
        return cls(**PRESETS[preset] | chosen)

    def __post_init__(self) -> None:
        for name, least in {"max_keypoints": 1, "max_size": 32, "growth_rounds": 0, "threads": 1, "seed": 0}.items():
            value = getattr(self, name)
            if value is not None and (type(value) is not int or not least <= value < 2**31):
                raise InputError(f"{name} must be a whole number from {least}, not {value!r}")
        if self.effort not in (0, 1, 2):
            raise InputError(f"effort must be 0, 1 or 2, not {self.effort!r}")
        kinds: dict[str, Any] = {
            "refine": bool,
            "progress": bool,
            "ratio": int | float | None,
            "device": str | torch.device,
            "cluster": str | Cluster | None,
        }
        kinds |= dict.fromkeys(["extractor", "matcher"], str | Path | Model) | {"weights": str | Path | None}
        for name, kind in kinds.items():
            if not isinstance(getattr(self, name), kind):
                raise InputError(f"{name} cannot be {getattr(self, name)!r}")
        threshold = self.threshold_px
        if threshold is not None and (type(threshold) not in (int, float) or not 0 < threshold < math.inf):
            raise InputError(f"threshold_px must be a number above 0, not {threshold!r}")
        if self.ratio is not None and self.matcher != "nearest":
            raise InputError("ratio is an option of the matcher 'nearest': leave it out with another matcher")

    def chain(self) -> MatchingChain:
        extractor, ratio = self.model(self.extractor), self.ratio
        if ratio is None:  # Refinement's filter does the ratio test's job, and keeps more of the right matches.
            ratio = 1.0 if self.refine else extractor.checkpoint.ratio
        options = {"ratio": ratio} if self.matcher == "nearest" and ratio is not None else {}
        matcher = self.model(self.matcher, **options)
        if not isinstance(extractor, Extractor):
            raise InputError(f"{self.extractor} is not an extractor: give one such as lanet, sift or sift+lanet")
        if not isinstance(matcher, Matcher | ImageMatcher):
            raise InputError(f"{self.matcher} is not a matcher: give one such as nearest")
        if isinstance(matcher, Matcher):
            # Merged extractors may each need other weights, which the matcher then picks as it matches.
            members = extractor.members if isinstance(extractor, Merged) else [extractor]
            paired = [matcher.paired_with(member.checkpoint.name, member.weights_hash()) for member in members]
            matcher = matcher if paired[1:] else paired[0]
        return MatchingChain(
            extractor, matcher, self.max_keypoints, self.max_size, self.refine, self.growth_rounds, self.effort
        )

    def model(self, choice: PathLike | Model, **options: Any) -> Model:
        model = choice if isinstance(choice, Model) else shared(choice, self.device, weights=self.weights, **options)
        return in_float32(model) if self.float32 else model

    def dense_matcher(self) -> DenseMatcher:
        """For objects. The presets' matcher is for photos."""
        own = self.matcher in ("nearest", "dense", "dense.oma")
        matcher = self.model("dense", **OBJECT_MATCHERS[self.preset]) if own else self.model(self.matcher)
        if not isinstance(matcher, DenseMatcher):
            raise InputError(f"Objects need a dense matcher, such as dense or ufm, which {self.matcher} is not")
        return matcher

    def record(self, chain: MatchingChain) -> dict[str, Any]:
        """What a result's summary says about how it was made."""
        models = {"extractor": chain.extractor, "matcher": chain.matcher}
        checkpoints = {role: replace(model.checkpoint, config=model.config) for role, model in models.items()}
        names = "preset", "max_keypoints", "max_size", "refine", "growth_rounds", "effort"
        return self.record_of(checkpoints, chain.extractor.device, *names)

    def record_of(self, checkpoints: Mapping[str, Checkpoint], device: torch.device, *names: str) -> dict[str, Any]:
        return {
            "settings": {role: checkpoint.name for role, checkpoint in checkpoints.items()}
            | {name: getattr(self, name) for name in names}
            | {"device": str(device), "threads": self.threads, "seed": self.seed},
            "checkpoints": {
                role: {key: getattr(each, key) for key in ("name", "trained_by", "licence")} | dict(each.config)
                for role, each in checkpoints.items()
            },
        }


def read_settings(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        content = json.loads(text) if text.lstrip().startswith("{") else tomllib.loads(text)
    except ValueError as error:
        raise InputError(f"{path} is not a settings file in JSON or TOML: {error}") from error
    content = {name: value for name, value in content.items() if name not in NOTES}
    return {name.lower().replace("-", "_"): value for name, value in content.items() if value is not None}

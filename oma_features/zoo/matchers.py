"""The base classes of matchers."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from oma_features.core.errors import InputError
from oma_features.core.files import PathLike
from oma_features.core.images import MAX_SIZE, ImageLike, MaskLike, Picture, load_picture
from oma_features.core.types import Features, Matches
from oma_features.zoo.checkpoints import Checkpoint
from oma_features.zoo.model import Model


class Matcher(Model):
    """Matches two sets of features. A subclass supplies `assign`."""

    kind = "matcher"
    uses_positions = True  # Or else it looks at descriptors alone.

    def assign(self, features0: Features, features1: Features) -> tuple[Tensor, Tensor]:
        """One-to-one indices (M, 2) and scores (M,) for two non-empty sets."""
        raise NotImplementedError

    def paired_with(self, extractor: str, weights_hash: str = "") -> "Matcher":
        """The matcher to run on the features of this checkpoint. One that is trained for others raises `InputError`."""
        return self

    @staticmethod
    def check_precision(precision: str) -> None:
        if precision not in ("auto", "float32"):
            raise InputError(f"Unknown precision {precision!r}: give auto or float32")

    def check_size(self, features: Features) -> None:
        if (size := features.descriptors.shape[1]) != self.config.get("descriptor_size", size):
            raise InputError(
                f"{self.checkpoint.name} takes descriptors of {self.config['descriptor_size']} numbers, "
                f"and those of {features.checkpoint} have {size}"
            )

    def forward(self, features0: Features, features1: Features) -> Matches:
        if not isinstance(features0, Features) or not isinstance(features1, Features):
            raise InputError(f"{self.checkpoint.name} matches two Features: to match two images, use `oma.match`")
        origins = [(described_by(each.checkpoint), each.descriptors.shape[1]) for each in (features0, features1)]
        if origins[0] != origins[1]:
            raise InputError(
                f"Descriptors of {features0.checkpoint} cannot be matched with those of {features1.checkpoint}: "
                "describe both images with one model"
            )
        matcher = self.paired_with(features0.checkpoint, features0.weights_hash)
        matcher.paired_with(features1.checkpoint, features1.weights_hash).check_size(features0)
        features0, features1 = features0.to(self.device), features1.to(self.device)
        if len(features0) and len(features1):
            indices, scores = matcher.assign(features0, features1)
        else:
            indices, scores = torch.empty(0, 2, dtype=torch.long, device=self.device), features0.scores[:0]
        ends = features0.keypoints[indices[:, 0]], features1.keypoints[indices[:, 1]]
        return Matches(*ends, scores, features0.image_size, features1.image_size, indices)

    @torch.no_grad()
    def match(self, features0: Features, features1: Features) -> Matches:
        return self(features0, features1)


class TrainedMatcher(Matcher):
    """A matcher whose checkpoints are each trained for one descriptor.

    `fits` names those descriptors; None takes any of `descriptor_size` numbers. A `fits_hash` binds it to their exact
    weights. Without a `descriptor_size` the model has no weights of its own, and loads the checkpoint that fits the
    features it is given, with the same `options`.
    """

    def __init__(
        self, descriptor_size: int | None, fits: Sequence[str] | None, options: dict[str, Any], **design: Any
    ) -> None:
        if not 0 <= options["threshold"] < 1:
            raise InputError(f"The threshold is a probability below 1, not {options['threshold']}")
        names = None if fits is None else [fits] if isinstance(fits, str) else list(fits)
        super().__init__(descriptor_size=descriptor_size, fits=names, **design, **options)
        self.options, self.chosen = list(options), dict[str, Self]()
        self.weights: PathLike | None = None
        if descriptor_size is None:
            citation = self.checkpoints[0].citation
            self.checkpoint = Checkpoint(self.family, "as its checkpoints", "as its checkpoints", citation=citation)
            self.eval()

    @classmethod
    def from_pretrained(cls, source: PathLike, *, weights: PathLike | None = None, **options: Any) -> Self:
        if source == cls.family:
            cls.check_options(options)
            model = cls.blank(options, weights) if options.get("descriptor_size") is None else cls(**options)
        else:
            model = super().from_pretrained(source, weights=weights, **options)
        model.weights = weights
        return model

    @classmethod
    def files(cls, name: str, beside: Sequence[str] = ()) -> list[Checkpoint]:
        if name != cls.family:
            return super().files(name)
        return [known for known in cls.checkpoints if set(known.config["fits"]) & set(beside)] or list(cls.checkpoints)

    def paired_with(self, extractor: str, weights_hash: str = "") -> Self:
        descriptor = described_by(extractor)

        def fits(config: Mapping[str, Any]) -> bool:
            if weights_hash and config.get("fits_hash"):
                return weights_hash == config["fits_hash"]
            return config["fits"] is None or descriptor in config["fits"]

        if self.config["descriptor_size"] is not None:
            if fits(self.config):
                return self
        elif name := next((known.name for known in self.checkpoints if fits(known.config)), None):
            if name not in self.chosen:
                options = {option: self.config[option] for option in self.options}
                self.chosen[name] = self.from_pretrained(name, weights=self.weights, **options)
            chosen = self.chosen[name]
            return chosen if chosen.device == self.device else chosen.to(self.device)
        known = {each.name: each.config["fits"] for each in self.checkpoints}
        known = ({self.checkpoint.name: self.config["fits"]} if self.config["fits"] else {}) | known
        if weights_hash and self.config.get("fits_hash") is not None:
            descriptor += f" with the weights {weights_hash[:8]}"
        pairings = "; ".join(f"{name} with {', '.join(names)}" for name, names in known.items())
        raise InputError(
            f"{self.checkpoint.name} was not trained for the descriptors of {descriptor}. "
            f"These pairings work: {pairings}; nearest or adalam with any"
        )


class ImageMatcher(Model):
    """Matches two images without keypoints of their own. A subclass supplies `correspond`."""

    kind = "image matcher"

    def correspond(self, picture0: Picture, picture1: Picture) -> tuple[Tensor, Tensor, Tensor]:
        """Points (M, 2) in the working pixels of each picture, and scores (M,)."""
        raise NotImplementedError

    @torch.no_grad()
    def match(
        self,
        image0: ImageLike,
        image1: ImageLike,
        mask0: MaskLike | None = None,
        mask1: MaskLike | None = None,
        max_size: int | None = MAX_SIZE,
    ) -> Matches:
        """Matches with both ends inside the masks."""
        pictures = load_picture(image0, mask0, max_size), load_picture(image1, mask1, max_size)
        nothing = torch.empty(0, 2), torch.empty(0, 2), torch.empty(0)
        *ends, scores = nothing if pictures[0].blank or pictures[1].blank else self.correspond(*pictures)
        xy0, xy1 = (picture.to_image(xy.float().cpu().numpy()) for picture, xy in zip(pictures, ends, strict=True))
        matches = Matches(
            torch.from_numpy(xy0), torch.from_numpy(xy1), scores.cpu(), pictures[0].size, pictures[1].size
        )
        return matches[pictures[0].allows(xy0) & pictures[1].allows(xy1)].to(self.device)


def described_by(extractor: str) -> str:
    """The checkpoint that an extractor's descriptors come from: the last of a composed name."""
    return extractor.rpartition("+")[2]

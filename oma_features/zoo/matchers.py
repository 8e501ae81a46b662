"""The base classes of matchers."""

import torch
from torch import Tensor

from oma_features.core.errors import InputError
from oma_features.core.images import MAX_SIZE, ImageLike, MaskLike, Picture, load_picture
from oma_features.core.types import Features, Matches
from oma_features.zoo.model import Model


class Matcher(Model):
    """Matches two sets of features. A subclass supplies `assign`."""

    kind = "matcher"
    uses_positions = True  # Or else it looks at descriptors alone.

    def assign(self, features0: Features, features1: Features) -> tuple[Tensor, Tensor]:
        """One-to-one indices (M, 2) and scores (M,) for two non-empty sets."""
        raise NotImplementedError

    def paired_with(self, extractor: str) -> "Matcher":
        """The matcher to run on the features of this checkpoint. One that is trained for others raises `InputError`."""
        return self

    def forward(self, features0: Features, features1: Features) -> Matches:
        if not isinstance(features0, Features) or not isinstance(features1, Features):
            raise InputError(f"{self.checkpoint.name} matches two Features: to match two images, use `oma.match`")
        origins = [(described_by(each.checkpoint), each.descriptors.shape[1]) for each in (features0, features1)]
        if origins[0] != origins[1]:
            raise InputError(
                f"Descriptors of {features0.checkpoint} cannot be matched with those of {features1.checkpoint}: "
                "describe both images with one model"
            )
        matcher = self.paired_with(features0.checkpoint)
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

"""Any `LocalFeature` of kornia as one of our extractors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from kornia import color, feature
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from oma_features.core.errors import InputError
from oma_features.core.images import Picture
from oma_features.core.types import Features, Keypoints
from oma_features.interop.frames import to_frames, to_points
from oma_features.zoo.checkpoints import Checkpoint
from oma_features.zoo.extractors import Extractor, Points, with_descriptors

LEAST_PX = 64  # kornia's pyramids and patches fail on less.


def from_kornia(local_feature: nn.Module, *, name: str | None = None, grey: bool = True) -> "KorniaExtractor":
    """The module as an extractor, in eval mode. It gets grey images, as kornia's presets want, unless `grey` is off.

    Only features of one `name` can be matched. By default that is `kornia.` and the module's class.
    """
    if not isinstance(local_feature, feature.LocalFeature):
        raise InputError(
            f"from_kornia takes a LocalFeature, such as kornia's SIFTFeature(), not {type(local_feature).__name__}"
        )
    return KorniaExtractor(local_feature, name or f"kornia.{type(local_feature).__name__}", grey).eval()


@dataclass
class Encoding:
    images: Tensor
    found: tuple[Tensor, ...] = ()  # Frames, responses and descriptors, once kornia has run.


class KorniaExtractor(Extractor):
    """`extract` keeps the module's own descriptors. `describe` has only scales and angles, and no affine shapes."""

    family = "kornia"
    min_score = -torch.inf  # Responses may be negative.

    def __init__(self, net: feature.LocalFeature, name: str, grey: bool) -> None:
        super().__init__(grey=grey)
        self.net, self.checkpoint = net, Checkpoint(name, "unknown", "unknown")

    @property
    def settings(self) -> dict[str, Any]:
        """Also those of kornia's modules, so that a store never takes one set-up's features for another's."""
        plain = [
            [type(part).__name__, {k: v for k, v in vars(part).items() if isinstance(v, bool | int | float | str)}]
            for part in self.net.modules()
        ]
        return super().settings | {"net": plain}

    def encode_padded(self, images: Tensor) -> Encoding:
        down, right = (max(0, LEAST_PX - side) for side in images.shape[2:])
        images = F.pad(images, (0, right, 0, down), mode="replicate")
        return Encoding(color.rgb_to_grayscale(images) if self.config["grey"] else images)

    def run(self, images: Tensor, pictures: Sequence[Picture | None]) -> tuple[Tensor, ...]:
        """One image a call, which is all that some detectors take. The mask must act before kornia's own cut."""
        found = [self.net(image[None], mask_for(image, each)) for image, each in zip(images, pictures, strict=True)]
        return tuple(pad_sequence([part[0] for part in parts], batch_first=True) for parts in zip(*found, strict=True))

    def propose(self, encoding: Encoding) -> Points:
        frames, responses, _ = encoding.found or self.run(encoding.images, [None] * len(encoding.images))
        return to_points(frames, responses.masked_fill(~feature.laf_is_filled(frames), -torch.inf))

    def best(self, encoding: Encoding, pictures: Sequence[Picture], limit: int | None) -> list[Keypoints]:
        encoding.found = self.run(encoding.images, pictures)
        return super().best(encoding, pictures, limit)

    def features(self, images: Tensor, pictures: Sequence[Picture], limit: int | None) -> list[Features]:
        encoding = self.encode_padded(images)
        keypoints, (xy, scores, *_) = self.best(encoding, pictures, limit), self.propose(encoding)
        assert scores is not None
        chosen = [encoding.found[2][i, self.select(xy[i], scores[i], p)[:limit]] for i, p in enumerate(pictures)]
        return [
            with_descriptors(each, F.normalize(rows), self.checkpoint.name)
            for each, rows in zip(keypoints, chosen, strict=True)
        ]

    def sample(self, encoding: Encoding, points: Points) -> Tensor:
        frames = to_frames(points.xy, points.scales, points.orientations)
        return F.normalize(self.net.descriptor(encoding.images, frames), dim=2)

    def save_pretrained(self, *_: Any, **__: Any) -> Any:
        raise InputError("A model from kornia is built by your code: save its state dict, and call from_kornia again")


def mask_for(image: Tensor, picture: Picture | None) -> Tensor | None:
    """(1, 1, h, w) for the padded working image (C, h, w)."""
    if picture is None or picture.mask is None:
        return None
    mask = F.interpolate(image.new_tensor(picture.mask)[None, None], picture.pixels.shape[:2], mode="nearest-exact")
    return F.pad(mask, (0, image.shape[2] - mask.shape[3], 0, image.shape[1] - mask.shape[2]))

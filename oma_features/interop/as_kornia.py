"""Our models in the forms that kornia's pipelines take. They share the model's weights, and pass gradients."""

from collections.abc import Sequence

import torch
from kornia import feature
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from oma_features.core.errors import InputError
from oma_features.core.types import Features, Keypoints
from oma_features.interop.frames import to_frames, to_keypoints
from oma_features.zoo.extractors import MAX_KEYPOINTS, Descriptor, Detector, Extractor, batch_pictures, with_descriptors
from oma_features.zoo.matchers import ImageMatcher, Matcher
from oma_features.zoo.model import Model
from oma_features.zoo.registry import load


def to_kornia(
    model: str | Model, *, max_keypoints: int | None = MAX_KEYPOINTS, extractor: str | Model | None = None
) -> nn.Module:
    """An extractor as a `LocalFeature`, a detector or descriptor as that part of one, a matcher in the form of
    `DescriptorMatcher`, or an image matcher in that of `LoFTR`.

    A learned matcher must be told the `extractor` whose descriptors it will get: the model, or its checkpoint's name.
    """
    model = load(model) if isinstance(model, str) else model
    wrapped: nn.Module
    if isinstance(model, Extractor):
        wrapped = LocalFeature(model, max_keypoints)
    elif isinstance(model, Detector):
        wrapped = FrameDetector(model, max_keypoints)
    elif isinstance(model, Descriptor):
        wrapped = FrameDescriptor(model)
    elif isinstance(model, Matcher):
        name = extractor.checkpoint.name if isinstance(extractor, Model) else extractor
        wrapped = DescriptorMatcher(model, name or "an unnamed `extractor`")
    elif isinstance(model, ImageMatcher):
        wrapped = PairMatcher(model)
    else:
        raise InputError(f"to_kornia takes a model of oma_features or its name, not {type(model).__name__}")
    wrapped.training = model.training
    return wrapped


class FrameDetector(nn.Module):
    """Images (B, 1 or 3, H, W) and masks (B, 1, H, W) to frames (B, N, 2, 3) and responses (B, N)."""

    def __init__(self, model: Detector, max_keypoints: int | None) -> None:
        super().__init__()
        self.model, self.max_keypoints = model, max_keypoints

    def forward(self, img: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        pictures = batch_pictures(img, None if mask is None else mask != 0)
        encoding = self.model.encode_padded(img.expand(-1, 3, -1, -1))
        return batched(self.model.best(encoding, pictures, self.max_keypoints))


class FrameDescriptor(nn.Module):
    """Images and frames to descriptors (B, N, D), which are 0 in unused slots."""

    def __init__(self, model: Descriptor) -> None:
        super().__init__()
        self.model = model

    def forward(self, img: Tensor, lafs: Tensor) -> Tensor:
        pictures, filled = batch_pictures(img), feature.laf_is_filled(lafs)
        keypoints = [to_keypoints(each[used], pictures[0].size) for each, used in zip(lafs, filled, strict=True)]
        found = self.model.described(self.model.encode_padded(img.expand(-1, 3, -1, -1)), pictures, keypoints)
        rows = torch.cat([each.descriptors for each in found])
        return rows.new_zeros(*filled.shape, rows.shape[1]).index_put((filled,), rows)


class LocalFeature(feature.LocalFeature):
    """Frames, responses and descriptors from one pass. `detector` and `descriptor` also work on their own."""

    def __init__(self, model: Extractor, max_keypoints: int | None) -> None:
        super().__init__(FrameDetector(model, max_keypoints), FrameDescriptor(model))

    def forward(self, img: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        first, second = self.detector, self.descriptor
        ours = isinstance(first, FrameDetector) and isinstance(second, FrameDescriptor) and first.model is second.model
        if not ours or self.scaling_coef != 1:  # The user has changed a part, as kornia allows.
            return super().forward(img, mask)
        assert isinstance(first, FrameDetector)
        found = first.model(img, None if mask is None else mask != 0, first.max_keypoints)
        return *batched(found), pad_sequence([each.descriptors for each in found], batch_first=True)


class DescriptorMatcher(nn.Module):
    """Descriptors (N, D) to distances (M, 1), which are 1 - score, and indices (M, 2).

    A matcher that looks at positions also needs frames (1, N, 2, 3), and does best with each image's (H, W).
    """

    def __init__(self, model: Matcher, extractor: str) -> None:
        super().__init__()
        self.model, self.extractor = model.paired_with(extractor), extractor

    def forward(
        self,
        desc1: Tensor,
        desc2: Tensor,
        lafs1: Tensor | None = None,
        lafs2: Tensor | None = None,
        hw1: Sequence[int] | None = None,
        hw2: Sequence[int] | None = None,
    ) -> tuple[Tensor, Tensor]:
        matches = self.model(self.features(desc1, lafs1, hw1), self.features(desc2, lafs2, hw2)).to(desc1.device)
        return 1 - matches.scores[:, None], matches.indices

    def features(self, descriptors: Tensor, frames: Tensor | None, shape: Sequence[int] | None) -> Features:
        if frames is None and self.model.uses_positions:
            raise InputError(
                f"{self.model.checkpoint.name} looks at positions, which kornia's LocalFeatureMatcher does not hand "
                "on: call it with (desc1, desc2, lafs1, lafs2, hw1, hw2)"
            )
        frames = descriptors.new_zeros(len(descriptors), 2, 3) if frames is None else frames.reshape(-1, 2, 3)
        if descriptors.ndim != 2 or len(frames) != len(descriptors):
            raise InputError(f"Give descriptors (N, D) and N frames, not {tuple(descriptors.shape)} and {len(frames)}")
        height, width = shape if shape is not None else F.pad(frames[..., 2], (0, 0, 0, 1)).amax(0).flip(0).detach() + 1
        keypoints = to_keypoints(frames, (int(width), int(height)))
        return with_descriptors(keypoints, F.normalize(descriptors), self.extractor)


class PairMatcher(nn.Module):
    """`image0`, `image1`, `mask0` and `mask1` to `keypoints0`, `keypoints1`, `confidence` and `batch_indexes`.

    It has no gradients.
    """

    def __init__(self, model: ImageMatcher) -> None:
        super().__init__()
        self.model = model

    def forward(self, data: dict[str, Tensor]) -> dict[str, Tensor]:
        first, second = (
            batch_pictures(data[f"image{i}"], data[f"mask{i}"] != 0 if f"mask{i}" in data else None) for i in (0, 1)
        )
        found = [self.model.match(*pair) for pair in zip(first, second, strict=True)]
        return {
            "keypoints0": torch.cat([each.keypoints0 for each in found]),
            "keypoints1": torch.cat([each.keypoints1 for each in found]),
            "confidence": torch.cat([each.scores for each in found]),
            "batch_indexes": torch.cat([torch.full_like(m.scores, i, dtype=torch.long) for i, m in enumerate(found)]),
        }


def batched(found: Sequence[Keypoints]) -> tuple[Tensor, Tensor]:
    """Frames and responses, with zeros after each image's last."""
    frames = [to_frames(each.keypoints, each.scales, each.orientations) for each in found]
    return pad_sequence(frames, batch_first=True), pad_sequence([each.scores for each in found], batch_first=True)

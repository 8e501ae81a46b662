"""DeDoDe, on kornia: a detector and a descriptor that share nothing, each a VGG with a decoder."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from torch import Tensor
from torch.nn import functional as F

from oma_features.core.files import PathLike
from oma_features.zoo.adapters import last_pixel
from oma_features.zoo.checkpoints import Checkpoint
from oma_features.zoo.extractors import Extractor, Points
from oma_features.zoo.serialization import WeightFile

RELEASES = "https://github.com/Parskatt/DeDoDe/releases/download/{revision}"
DESCRIPTOR = Checkpoint(
    "dedode.b",
    "the authors",
    "MIT",
    (f"{RELEASES}/dedode_descriptor_B.pth", "hf://kornia/dedode/dedode_descriptor_B.pth"),
    revision="dedode_pretrained_models",
    sha256="8eccfc270ec990ced60cd54a434411a47c4c504de13586f596d042e005b3022b",
    citation="Edstedt et al., DeDoDe: Detect, Don't Describe - Describe, Don't Detect, 3DV 2024; DeDoDe v2, CVPRW 2024",
)
DETECTOR = replace(
    DESCRIPTOR,
    sources=(f"{RELEASES}/dedode_detector_L_v2.pth", "hf://kornia/dedode/dedode_detector_L_v2.pth"),
    revision="v2",
    sha256="4113809dd9e0367af013a45fc2255a6b243ff241cd06520d17a65d9e231bdc17",
)
PIXELS_PER_CANDIDATE = 16  # DeDoDe has no threshold, so every pixel would be one.


class DeDoDe(Extractor):
    """The L detector with the B descriptor. Detecting or describing alone runs only that network."""

    family = "dedode"
    checkpoints = (DESCRIPTOR,)
    stride = 8

    def __init__(self, *, pretrained: bool = True) -> None:
        from kornia import feature

        super().__init__()
        self.net = feature.DeDoDe("L", "B")
        for part in (self.net.detector, self.net.descriptor):
            decoder: Any = part.decoder
            decoder.scales = list(decoder.scales)  # kornia's view of a dict's keys cannot be copied.
        if pretrained:
            self.load_default()

    def encode(self, images: Tensor) -> Tensor:
        return images

    def propose(self, encoding: Tensor) -> Points:
        count = encoding[0, 0].numel() // PIXELS_PER_CANDIDATE
        relative, scores = self.net.detect(encoding, count, pad_if_not_divisible=False)
        # Rounded, since these are whole pixels, and one on the border must not fall outside.
        return Points(((relative + 1) / 2 * (last_pixel(encoding) + 1) - 0.5).round(), scores)

    def sample(self, encoding: Tensor, points: Points) -> Tensor:
        relative = (points.xy + 0.5) / (last_pixel(encoding) + 1) * 2 - 1
        return F.normalize(self.net.describe(encoding, relative, pad_if_not_divisible=False).contiguous(), dim=-1)

    @classmethod
    def files(cls, name: str, beside: Sequence[str] = ()) -> list[Checkpoint]:
        return [DESCRIPTOR, DETECTOR]

    @classmethod
    def read(cls, checkpoint: Checkpoint, weights: PathLike | None = None) -> WeightFile:
        read = super().read
        return joined(*(read(part, weights) for part in cls.files(checkpoint.name)))

    @classmethod
    def from_pretrained(
        cls, source: PathLike, *, weights: PathLike | None = None, detector: PathLike | None = None, **options: Any
    ) -> Self:
        """The authors publish two files: give the descriptor's as `source` and the detector's as `detector`."""
        if detector is None:
            return super().from_pretrained(source, weights=weights, **options)
        return cls.from_file(joined(cls.open(source), cls.open(detector)), **options)

    @classmethod
    def convert(cls, content: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Tensor]]:
        if content.keys() != {"descriptor", "detector"}:
            raise ValueError(
                "give both networks, as in DeDoDe.from_pretrained(descriptor_file, detector=detector_file)"
            )
        return {}, {f"net.{part}.{key}": tensor for part, state in content.items() for key, tensor in state.items()}


def joined(descriptor: WeightFile, detector: WeightFile) -> WeightFile:
    return WeightFile(descriptor.path, {"descriptor": descriptor.content, "detector": detector.content})

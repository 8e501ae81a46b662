"""LightGlue, on kornia: attention over two sets of features. Each checkpoint is trained for one descriptor."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from oma_features.core.types import Features
from oma_features.zoo.adapters import under_net
from oma_features.zoo.checkpoints import Checkpoint
from oma_features.zoo.matchers import TrainedMatcher

CITATION = "Lindenberger et al., LightGlue: Local Feature Matching at Light Speed, ICCV 2023"
LIGHTER = {"descriptor_dim": 96, "n_layers": 6, "num_heads": 1, "depth_confidence": -1, "width_confidence": 0.95}


def record(
    name: str, trained_by: str, licence: str, url: str, revision: str | None, sha256: str, **config: Any
) -> Checkpoint:
    sources = url, f"hf://kornia/lightglue/{url.rpartition('/')[2]}"
    return Checkpoint(
        f"lightglue.{name}", trained_by, licence, sources, revision, sha256, citation=CITATION, config=config
    )


def authors(name: str, descriptor_size: int, fits: list[str], sha256: str, licence: str = "Apache-2.0") -> Checkpoint:
    url = f"https://github.com/cvg/LightGlue/releases/download/{{revision}}/{name}_lightglue.pth"
    return record(name, "the authors", licence, url, "v0.1_arxiv", sha256, descriptor_size=descriptor_size, fits=fits)


class LightGlue(TrainedMatcher):
    """`lighter` is the small architecture of XFeat's authors. Scores are probabilities above `threshold`."""

    family = "lightglue"
    checkpoints = (
        authors(
            "aliked",
            128,
            ["aliked.n16", "aliked.n16rot", "aliked.n32"],
            "d975e965b105311a6143194852297dff4f02aea5cc2e10cecfed966ca0e22503",
        ),
        authors("disk", 128, ["disk.depth"], "b5b21d47ea24f2c5e501aec9c91b9716e4c8c3429a4dc1e615c133c4c9378335"),
        record(
            "xfeat",
            "XFeat's authors",
            "Apache-2.0",
            "https://github.com/verlab/accelerated_features/raw/{revision}/weights/xfeat-lighterglue.pt",
            "e92685f57f8318b18725c5c8c0bd28c7fe188d9a",
            "766102df37f11189efe5b0811d1f47c72b22629b79bfabfcfff9d2a2f84654b8",
            descriptor_size=64,
            lighter=True,
            fits=["xfeat"],
        ),
        record(
            "dedode",
            "kornia",
            "not stated",
            "https://cmp.felk.cvut.cz/~mishkdmy/models/dedodeb_lightglue.pth",
            None,
            "c11800f3faf106e6c44423975a688aee8be79c9b2181bb8ac85e1698238bf766",
            descriptor_size=256,
            fits=["dedode.b"],
        ),
        authors(
            "superpoint",
            256,
            ["superpoint.magicleap", "superpoint.transformers"],
            "6ff7040d0a497fc6639337946d7538dae07428c18f77a067a0b5a960e7cc551a",
            licence="Apache-2.0, for a non-commercial extractor",
        ),
    )

    def __init__(
        self,
        *,
        pretrained: bool = True,
        descriptor_size: int | None = None,
        lighter: bool = False,
        fits: Sequence[str] | None = None,
        threshold: float = 0.1,
    ) -> None:
        from kornia import feature

        super().__init__(descriptor_size, fits, {"threshold": threshold}, lighter=lighter)
        if descriptor_size is None:
            return
        self.net = feature.LightGlue(
            None, input_dim=descriptor_size, filter_threshold=threshold, **(LIGHTER if lighter else {})
        )
        # Constants, which the authors' files lack.
        self.net.register_buffer("confidence_thresholds", self.net.get_buffer("confidence_thresholds"), False)
        if pretrained:
            self.load_default()

    def assign(self, features0: Features, features1: Features) -> tuple[Tensor, Tensor]:
        found = self.net({"image0": as_batch(features0), "image1": as_batch(features1)})
        return found["matches"][0], found["scores"][0]

    @classmethod
    def convert(cls, content: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Tensor]]:
        # Training runs save the extractor too, and early ones named the layers differently.
        unused = re.compile(r"extractor\.|(matcher\.)?(confidence_thresholds|log_assignment\.\d+\.r)$")
        layers = re.compile(r"(self_attn|cross_attn)\.(\d+)")
        kept = {layers.sub(r"transformers.\2.\1", key): t for key, t in content.items() if not unused.match(key)}
        state = under_net(kept, strip="matcher.")
        width = state["net.log_assignment.0.final_proj.weight"].shape[1]
        size = state["net.input_proj.weight"].shape[1] if "net.input_proj.weight" in state else width
        return {"descriptor_size": size, "lighter": width == LIGHTER["descriptor_dim"]}, state


def as_batch(features: Features) -> dict[str, Tensor]:
    return {
        "keypoints": features.keypoints[None].clamp(min=0),  # kornia refuses the outer half of the first pixel.
        "descriptors": features.descriptors[None].float(),
        "image_size": torch.tensor([features.image_size], device=features.keypoints.device),
    }

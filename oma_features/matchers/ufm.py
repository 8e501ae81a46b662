"""UFM, for users who have installed it: one transformer regresses the flow and the covisibility of a pair."""

from collections.abc import Mapping, Sequence
from importlib import import_module
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from oma_features.core.errors import InputError, WeightsError
from oma_features.core.files import PathLike
from oma_features.zoo.adapters import under_net
from oma_features.zoo.checkpoints import Checkpoint
from oma_features.zoo.dense import DenseMatcher, Warp
from oma_features.zoo.layers import cell_centres
from oma_features.zoo.serialization import WeightFile

VARIANTS = {
    "refine": ("infinity1096/UFM-Refine", "UniFlowMatchClassificationRefinement"),
    "base": ("infinity1096/UFM-Base", "UniFlowMatchConfidence"),
}
INSTALL = "install `uniflowmatch` and its UniCeption as https://github.com/UniFlowMatch/UFM says"


class UFM(DenseMatcher):
    """Its own package builds the network and downloads the authors' weights, even under weights that replace them."""

    family = "ufm"
    checkpoints = tuple(
        Checkpoint(
            f"ufm.{variant}",
            "the authors",
            "CC-BY-NC-SA-4.0 (non-commercial)",
            (f"hf://{repo}/model.safetensors",),
            citation="Zhang et al., UFM: A Simple Path towards Unified Dense Correspondence with Flow, 2025",
            config={"variant": variant},
        )
        for variant, (repo, _) in VARIANTS.items()
    )
    sides = (32, 560)

    def __init__(self, *, pretrained: bool = True, variant: str = "refine", threshold: float = 0.5) -> None:
        if variant not in VARIANTS:
            raise InputError(f"UFM has no variant {variant!r}: give one of {', '.join(VARIANTS)}")
        super().__init__(variant=variant, threshold=threshold)
        self.threshold = threshold
        repo, name = VARIANTS[variant]
        try:
            self.net = getattr(import_module("uniflowmatch.models.ufm"), name).from_pretrained(repo)
            norms = import_module("uniception.models.encoders.image_normalizations").IMAGE_NORMALIZATION_DICT
        except ImportError as error:
            raise WeightsError(f"ufm needs a package that is not on PyPI ({error}): {INSTALL}") from error
        except OSError as error:
            raise WeightsError(f"UFM could not download {repo}, or its encoder: {error}") from error
        self.colours = norms[self.net.encoder.data_norm_type]
        if pretrained:
            self.load_default()

    @property
    def compute_dtype(self) -> torch.dtype:
        return torch.float32  # Its heads keep out of half precision on CUDA only, and would round the flow elsewhere.

    def encode(self, images: Tensor, masks: Tensor) -> Tensor:
        mean, deviation = (each.to(images).view(3, 1, 1) for each in (self.colours.mean, self.colours.std))
        return (images * masks - mean) / deviation

    def estimate(self, first: Tensor, second: Tensor) -> tuple[Warp, Warp]:
        return self.one_way(first, second), self.one_way(second, first)

    def one_way(self, source: Tensor, target: Tensor) -> Warp:
        shape = source.shape[3] / source.shape[2]
        width, height = min(self.net.inference_resolution, key=lambda size: abs(size[0] / size[1] - shape))
        views = [
            {
                "img": F.interpolate(images, (height, width), mode="bilinear", antialias=True),
                "symmetrized": False,
                "data_norm_type": self.net.encoder.data_norm_type,
            }
            for images in (source, target)
        ]
        with torch.autocast("cpu", enabled=False):
            found = self.net(*views)
        # Steps, not places, are resized: they hold up to the edge.
        flow, logits = (
            F.interpolate(each.float(), source.shape[2:], mode="bilinear")
            for each in (found.flow.flow_output, found.covisibility.logits)
        )
        shares = (cell_centres(flow, 1) + 0.5) / flow.new_tensor(source.shape[:1:-1])
        shares = shares + flow.permute(0, 2, 3, 1) / flow.new_tensor([width, height])
        return Warp((shares * flow.new_tensor(target.shape[:1:-1]) - 0.5).permute(0, 3, 1, 2), logits)

    @classmethod
    def read(cls, checkpoint: Checkpoint, weights: PathLike | None = None) -> WeightFile:
        return WeightFile(Path(checkpoint.filename), {}, cls.family, checkpoint)

    @classmethod
    def files(cls, name: str, beside: Sequence[str] = ()) -> list[Checkpoint]:
        raise WeightsError("UFM downloads its own files: run it once online, and keep the Hub's and torch.hub's caches")

    @classmethod
    def convert(cls, content: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """OMa's fine-tuned file, or a plain state dict."""
        return {}, under_net(content.get("model", content))

    def adopt(self, checkpoint: Checkpoint, state: Mapping[str, Tensor]) -> Self:
        return super().adopt(checkpoint, state or self.state_dict())

"""The base class of dense matchers. Cropping, masking, sampling matches and mapping back happen here, once."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from oma_features.core.errors import InputError
from oma_features.core.images import MAX_SIZE, ImageLike, MaskLike, Picture, load_picture
from oma_features.core.types import Flow, Matches
from oma_features.zoo.crops import Crop, Foreground, crop_to_mask
from oma_features.zoo.fast import Accelerated
from oma_features.zoo.matchers import ImageMatcher
from oma_features.zoo.sampling import Field, anchors_of, sample_matches


class Warp(NamedTuple):
    """Maps (B, C, h, w) that tile one image of each pair."""

    xy: Tensor  # Where the middle of each cell lies, in the other image's pixels.
    logits: Tensor  # The first channel is the certainty's. Any others are the model's own.


@dataclass(frozen=True, eq=False, kw_only=True)
class Encoded(Foreground):
    """A picture that one dense matcher has encoded. Pass it in place of the image and its mask."""

    crop: Crop
    encoding: Any
    made_by: "DenseMatcher"
    made_for: np.ndarray | None  # The mask.
    for_flow: bool

    def serves(self, matcher: "DenseMatcher", for_flow: bool) -> bool:
        return self.made_by is matcher and self.made_for is self.mask and self.for_flow >= for_flow

    @cached_property
    def anchors(self) -> np.ndarray:
        """(N, 2): where its matches start, in every pair, so that they link up into tracks."""
        return anchors_of(self, self.crop)


class DenseMatcher(ImageMatcher, Accelerated):
    """Matches every pixel of two images, or of their masks. A subclass supplies `encode` and `estimate`."""

    kind = "dense matcher"
    stride: ClassVar[int] = 1  # The sides of what it is given are multiples of this.
    sides: tuple[int, int]  # The least and the most of the root of a crop's area.
    scale = 1.0  # By which a crop is resized, within those.
    flow_zoom = 1.0  # How much larger `flow` takes it.
    threshold = 0.5  # The certainty that a match needs.

    def encode(self, images: Tensor, masks: Tensor) -> Any:
        """Whatever `estimate` needs of RGB images (B, 3, H, W) in [0, 1], with masks (B, 1, H, W) of 0 and 1."""
        raise NotImplementedError

    def estimate(self, first: Any, second: Any) -> tuple[Warp, Warp]:
        """From the first images to the second, and back."""
        raise NotImplementedError

    def estimate_fully(self, first: Any, second: Any) -> tuple[Warp, Warp]:
        """For `flow`, which needs the plain areas too. A model may spend more on it."""
        return self.estimate(first, second)

    def forward(
        self, images0: Tensor, images1: Tensor, masks0: Tensor | None = None, masks1: Tensor | None = None
    ) -> tuple[Warp, Warp]:
        """Two batches (B, 3, H, W) in [0, 1] and their masks (B, [1,] H, W), uncropped, with gradients."""
        encodings = []
        for images, masks in ((images0, masks0), (images1, masks1)):
            sides = images.shape[2:]
            if images.shape[:2] != (len(images0), 3) or len(sides) != 2 or any(s % self.stride for s in sides):
                raise InputError(
                    f"Batches are (B, 3, H, W) with sides in steps of {self.stride}, not {list(images.shape)}"
                )
            masks = torch.ones_like(images[:, :1]) if masks is None else masks.reshape(-1, 1, *sides).to(images)
            encodings.append(self.encode(images, masks))
        return self.estimate(*encodings)

    @torch.no_grad()
    def prepare(
        self, image: ImageLike, mask: MaskLike | None = None, max_size: int | None = MAX_SIZE, *, for_flow: bool = False
    ) -> Encoded:
        """Encode an image once, for any number of calls to `match` while the weights stay the same.

        `flow` has no patch alignment to sharpen it, so it looks closer, and takes only what was prepared `for_flow`.
        """
        picture = load_picture(image, mask, max_size)
        if isinstance(picture, Encoded) and picture.serves(self, for_flow):
            return picture
        zoom, (least, most) = self.flow_zoom if for_flow else 1, self.sides
        crop = crop_to_mask(picture, (min(round(zoom * least), most), most), self.stride, zoom * self.scale)
        masks = torch.from_numpy(crop.mask).to(self.device, torch.float32)[None, None]
        with self.autocast():
            encoding = self.encode(load_picture(crop.pixels, max_size=None).tensor(self.device), masks)
        plain = {each.name: getattr(picture, each.name) for each in fields(Picture)}
        return Encoded(**plain, crop=crop, encoding=encoding, made_by=self, made_for=picture.mask, for_flow=for_flow)

    def flow(
        self,
        image0: ImageLike,
        image1: ImageLike,
        mask0: MaskLike | None = None,
        mask1: MaskLike | None = None,
        max_size: int | None = MAX_SIZE,
    ) -> Flow:
        """Flow and certainty both ways, at the images' own sizes."""
        sides = [self.prepare(*each, max_size, for_flow=True) for each in ((image0, mask0), (image1, mask1))]
        wholes = (torch.from_numpy(field.whole()) for field in self.fields(*sides, fully=True))
        forward, backward = (whole.to(self.device).permute(2, 0, 1) for whole in wholes)
        return Flow(forward[:2], backward[:2], forward[2], backward[2])

    def match(
        self,
        image0: ImageLike,
        image1: ImageLike,
        mask0: MaskLike | None = None,
        mask1: MaskLike | None = None,
        max_size: int | None = MAX_SIZE,
    ) -> Matches:
        """Certain matches that agree both ways, spread evenly, with both ends inside the masks, and with `affines`."""
        sides = self.prepare(image0, mask0, max_size), self.prepare(image1, mask1, max_size)
        return sample_matches(self.fields(*sides), [side.anchors for side in sides], self.threshold).to(self.device)

    @torch.no_grad()
    def fields(self, first: Encoded, second: Encoded, *, fully: bool = False) -> list[Field]:
        with self.autocast():
            warps = (self.estimate_fully if fully else self.estimate)(first.encoding, second.encoding)
        possible = all(side.crop.mask.any() and not side.blank for side in (first, second))
        found = []
        for warp, own, other in zip(warps, (first, second), (second, first), strict=True):
            size = own.crop.mask.shape
            certainty = F.interpolate(warp.logits[:, :1].float(), size, mode="bilinear").sigmoid()
            maps = torch.cat([resampled(warp.xy.float(), size), possible * certainty], 1)[0].cpu().contiguous().numpy()
            found.append(Field(own, own.crop, other.crop, maps))
        return found

    def gist(self, picture: Encoded) -> Tensor:
        """A few unit vectors (N, D). Pictures whose vectors find close partners in each other are worth matching."""
        crop = picture.crop
        small = F.adaptive_avg_pool2d(load_picture(crop.pixels * crop.mask[..., None]).tensor(self.device), 16)
        return F.normalize(F.unfold(small - small.mean(), 4, stride=2)[0].T, dim=1)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.device.type, torch.bfloat16, enabled=self.compute_dtype == torch.bfloat16)


def read_at(maps: Tensor, xy: Tensor, size: Sequence[int], outside: str = "border") -> Tensor:
    """Read maps that tile an image of this height and width at its pixels `xy` (B, 2, h, w)."""
    grid = (2 * xy.permute(0, 2, 3, 1) + 1) / xy.new_tensor([size[1], size[0]]) - 1
    return F.grid_sample(maps, grid, padding_mode=outside, align_corners=False)


def resampled(maps: Tensor, size: Sequence[int]) -> Tensor:
    """Enlarge by a whole factor, bilinearly, carrying slopes on past the middles of the outer cells."""
    factor = size[0] // maps.shape[2]
    maps = 2 * F.pad(maps, (1,) * 4, mode="replicate") - F.pad(maps, (1,) * 4, mode="reflect")
    return F.interpolate(maps, scale_factor=float(factor), mode="bilinear")[..., factor:-factor, factor:-factor]

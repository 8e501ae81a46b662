"""Detectors, descriptors and extractors. Loading, padding, masking, selection and mapping back happen here, once.

A model supplies up to three steps, on padded batches and in their pixels: `encode`, `propose` and `sample`.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from oma_features.core.errors import InputError
from oma_features.core.images import MAX_SIZE, ImageLike, MaskLike, Picture, load_mask, load_picture
from oma_features.core.types import Features, Keypoints, Size
from oma_features.geometry.grouping import group_points
from oma_features.zoo.checkpoints import Checkpoint
from oma_features.zoo.fast import Accelerated

MAX_KEYPOINTS = 2048
BATCH_PIXELS = 2**17  # On a CPU, larger batches only miss the cache.
CHUNK = 8192  # Points that a field describes at once.


class Points(NamedTuple):
    """N points in each of B images, in the pixels that the network sees."""

    xy: Tensor  # (B, N, 2)
    scores: Tensor | None = None  # (B, N). Rows that score 0 are padding.
    scales: Tensor | None = None
    orientations: Tensor | None = None


class ImageModel(Accelerated):
    """A model that looks at one image at a time."""

    stride: ClassVar[int] = 1  # Images are padded to multiples of this, and to four times it at least.
    oriented = False  # Whether it finds, or describes along, each keypoint's direction, and so takes any rotation.

    def encode(self, images: Tensor) -> Any:
        """Whatever `propose` and `sample` need of RGB images (B, 3, H, W) in [0, 1]."""
        raise NotImplementedError

    def encode_padded(self, images: Tensor) -> Any:
        return self.encode(padded(images, self.stride))


def padded(images: Tensor, stride: int) -> Tensor:
    down, right = (max(-side % stride, 4 * stride - side) for side in images.shape[2:])
    return F.pad(images, (0, right, 0, down), mode="replicate") if down or right else images


class Detector(ImageModel):
    """Finds keypoints."""

    kind = "detector"
    min_score = 0.0
    suppression_px = 0.0  # Of two keypoints this close, the weaker is dropped.

    def propose(self, encoding: Any) -> Points:
        """Candidates with their scores, in any order."""
        raise NotImplementedError

    @torch.no_grad()
    def detect(
        self,
        image: ImageLike,
        mask: MaskLike | None = None,
        max_keypoints: int | None = MAX_KEYPOINTS,
        max_size: int | None = MAX_SIZE,
    ) -> Keypoints:
        """The best keypoints inside the mask. The long side is first shrunk to `max_size`; None lifts either limit."""
        picture, model = load_picture(image, mask, max_size), self.accelerated()
        return model.best(model.encode_padded(picture.tensor(self.device)), [picture], max_keypoints)[0]

    def best(self, encoding: Any, pictures: Sequence[Picture], limit: int | None) -> list[Keypoints]:
        points = self.propose(encoding)
        return [self.chosen(points, i, picture, limit)[0] for i, picture in enumerate(pictures)]

    def chosen(self, points: Points, i: int, picture: Picture, limit: int | None) -> tuple[Keypoints, Tensor]:
        """The best candidates of image `i` of a batch, and their rows."""
        if limit is not None and not (isinstance(limit, int | np.integer) and limit >= 0):
            raise InputError(f"max_keypoints must be a whole number from 0, or None, not {limit!r}")
        xy, scores, scales, orientations = points
        assert scores is not None, "`propose` must score its points"
        rows, zoom = self.select(xy[i], scores[i], picture)[:limit], xy.new_tensor(picture.zoom)
        keypoints = Keypoints(
            xy[i, rows] * zoom + (zoom - 1) / 2,
            scores[i, rows],
            picture.size,
            None if scales is None else scales[i, rows] * zoom.mean(),
            None if orientations is None else orientations[i, rows],
        )
        return keypoints, rows

    def select(self, xy: Tensor, scores: Tensor, picture: Picture) -> Tensor:
        """The rows of the candidates that lie inside the mask and apart from better ones, best first."""
        points, values = xy.detach().float().cpu().numpy(), scores.detach().float().cpu().numpy()
        rows = np.flatnonzero(
            (values > self.min_score) & picture.allows(picture.to_image(points)) & (not picture.blank)
        )
        rows = rows[np.argsort(-values[rows], kind="stable")]
        if self.suppression_px > 0:
            rows = rows[group_points(points[rows], float(self.suppression_px)) == np.arange(len(rows))]
        return torch.from_numpy(rows).to(xy.device)


class Descriptor(ImageModel):
    """Describes any detector's keypoints."""

    kind = "descriptor"

    def sample(self, encoding: Any, points: Points) -> Tensor:
        """Descriptors (B, N, D) of unit length. N is at least 1."""
        raise NotImplementedError

    @torch.no_grad()
    def describe(
        self, image: ImageLike, keypoints: Keypoints | Tensor | np.ndarray, max_size: int | None = MAX_SIZE
    ) -> Features:
        """Descriptors for `Keypoints`, or for plain points (N, 2), in their order."""
        picture, model = load_picture(image, None, max_size), self.accelerated()
        keypoints = checked(keypoints, picture).to(self.device)
        return model.described(model.encode_padded(picture.tensor(self.device)), [picture], [keypoints])[0]

    def dense(self, image: ImageLike, step: int = 1, max_size: int | None = MAX_SIZE) -> Tensor:
        """A map (D, rows, columns) of unit descriptors, for cells of about `step` pixels that tile the image."""
        return Field(self, image, max_size).on_grid(step)[1].permute(2, 0, 1)

    def described(self, encoding: Any, pictures: Sequence[Picture], keypoints: Sequence[Keypoints]) -> list[Features]:
        def batch(rows: Sequence[Tensor | None]) -> Tensor | None:
            given = [row for row in rows if row is not None]
            spare = [given[0].new_ones(1, *given[0].shape[1:])] if given else []  # So that N is never 0.
            return pad_sequence(given + spare, batch_first=True, padding_value=1)[:-1] if given else None

        zoom = keypoints[0].keypoints.new_tensor(np.stack([picture.zoom for picture in pictures]))[:, None]
        xy, scales = batch([each.keypoints for each in keypoints]), batch([each.scales for each in keypoints])
        assert xy is not None
        points = Points(
            (xy - (zoom - 1) / 2) / zoom,
            scales=None if scales is None else scales / zoom.mean(-1),
            orientations=batch([each.orientations for each in keypoints]),
        )
        weights_hash = self.weights_hash()
        return [
            with_descriptors(each, descriptors[: len(each)], self.checkpoint.name, weights_hash)
            for each, descriptors in zip(keypoints, self.sample(encoding, points), strict=True)
        ]


class Field:
    """An image that is encoded once, and can then be described anywhere. Points are in the image's pixels."""

    @torch.no_grad()
    def __init__(self, model: Descriptor, image: ImageLike, max_size: int | None = MAX_SIZE) -> None:
        self.picture = load_picture(image, None, max_size)
        self.model = (model.descriptor if isinstance(model, Compose) else model).accelerated()
        self.encoding = self.model.encode_padded(self.picture.tensor(model.device))

    @torch.no_grad()
    def at(self, xy: np.ndarray) -> Tensor:
        """Descriptors (..., D) for points (..., 2), of which there is at least one."""
        inside = self.picture.to_working(xy.reshape(1, -1, 2).clip(0, np.array(self.picture.size) - 1))
        chunks = torch.tensor(inside, dtype=torch.float32, device=self.model.device).split(CHUNK, 1)
        described = torch.cat([self.model.sample(self.encoding, Points(chunk))[0] for chunk in chunks])
        return described.view(*xy.shape[:-1], -1)

    def on_grid(self, step: float) -> tuple[np.ndarray, Tensor]:
        """The points of `grid_points`, and their descriptors."""
        xy = grid_points(self.picture.size, step)
        return xy, self.at(xy)


def grid_points(size: Size, step: float) -> np.ndarray:
    """The middles (rows, columns, 2) of cells of about `step` pixels that tile an image."""
    if not step > 0:
        raise InputError(f"The step is a number of pixels above 0, not {step}")
    counts = [max(1, round(side / step)) for side in size]
    axes = [(np.arange(count) + 0.5) * side / count - 0.5 for count, side in zip(counts, size, strict=True)]
    return np.stack(np.meshgrid(*axes), -1).astype(np.float32)


class Extractor(Detector, Descriptor):
    """Detects and describes, in one pass."""

    kind = "extractor"

    @torch.no_grad()
    def extract(
        self,
        image: ImageLike,
        mask: MaskLike | None = None,
        max_keypoints: int | None = MAX_KEYPOINTS,
        max_size: int | None = MAX_SIZE,
    ) -> Features:
        """The best keypoints inside the mask, described. Arguments as for `detect`."""
        picture = load_picture(image, mask, max_size)
        return self.accelerated().features(picture.tensor(self.device), [picture], max_keypoints)[0]

    def forward(
        self, images: Tensor, masks: Tensor | None = None, max_keypoints: int | None = MAX_KEYPOINTS
    ) -> list[Features]:
        """Images (B, 1 or 3, H, W) in [0, 1] and masks (B, [1,] H, W), at their own size, with gradients.

        In eval mode and without gradients, it takes the fast path of `extract`.
        """
        if not (pictures := batch_pictures(images, masks)):
            return []
        images = images.expand(-1, 3, -1, -1)
        if (model := self.for_batch(images)) is self:
            return self.features(images, pictures, max_keypoints)
        step = BATCH_PIXELS // images[0, 0].numel() + 1 if images.device.type == "cpu" else len(images)
        images, found = images.contiguous(memory_format=torch.channels_last), []
        for start in range(0, len(images), step):
            found += model.features(images[start : start + step], pictures[start : start + step], max_keypoints)
        return found

    def features(self, images: Tensor, pictures: Sequence[Picture], limit: int | None) -> list[Features]:
        encoding = self.encode_padded(images)
        return self.described(encoding, pictures, self.best(encoding, pictures, limit))


class Compose(Extractor):
    """One model's keypoints with another's descriptors."""

    family = "compose"

    def __init__(self, detector: Detector, descriptor: Descriptor) -> None:
        if not isinstance(detector, Detector) or not isinstance(descriptor, Descriptor):
            raise InputError(f"Compose takes a detector and a descriptor, not {detector!r} and {descriptor!r}")
        super().__init__()
        self.detector, self.descriptor = detector, descriptor
        self.min_score, self.suppression_px = detector.min_score, detector.suppression_px
        self.oriented = detector.oriented and descriptor.oriented
        self.training = detector.training or descriptor.training
        first, second = detector.checkpoint, descriptor.checkpoint
        self.checkpoint = Checkpoint(
            f"{first.name}+{second.name}",
            " and ".join(dict.fromkeys([first.trained_by, second.trained_by])),
            " and ".join(dict.fromkeys([first.licence, second.licence])),
        )

    def encode_padded(self, images: Tensor) -> Tensor:
        return images  # Each part pads and encodes for itself, and only if it is asked.

    def propose(self, encoding: Tensor) -> Points:
        return self.detector.propose(self.detector.encode_padded(encoding))

    def sample(self, encoding: Tensor, points: Points) -> Tensor:
        return self.descriptor.sample(self.descriptor.encode_padded(encoding), points)

    def weights_hash(self) -> str:
        return self.descriptor.weights_hash()

    def save_pretrained(self, *_: Any, **__: Any) -> Any:
        raise InputError("Save the detector and the descriptor one by one, and load them as 'folder0+folder1'")


def batch_pictures(images: Tensor, masks: Tensor | None = None) -> list[Picture]:
    """Each image of a batch, at its own size, with its mask."""
    if images.ndim != 4 or images.shape[1] not in (1, 3) or not images.is_floating_point():
        raise InputError(f"A batch is floats (B, 1 or 3, H, W), not {images.dtype} {tuple(images.shape)}")
    if masks is not None and len(masks) != len(images):
        raise InputError(f"There are {len(masks)} masks for {len(images)} images: give one for each")
    pictures = [load_picture(image, max_size=None) for image in images]
    if masks is not None:
        pictures = [replace(p, mask=load_mask(mask, p.size)) for p, mask in zip(pictures, masks, strict=True)]
    return pictures


def with_descriptors(keypoints: Keypoints, descriptors: Tensor, checkpoint: str, weights_hash: str = "") -> Features:
    shared = (keypoints.keypoints, keypoints.scores, keypoints.image_size, keypoints.scales, keypoints.orientations)
    return Features(*shared, descriptors=descriptors, checkpoint=checkpoint, weights_hash=weights_hash)


def checked(keypoints: Keypoints | Tensor | np.ndarray, picture: Picture) -> Keypoints:
    if not isinstance(keypoints, Keypoints):
        xy = torch.as_tensor(keypoints, dtype=torch.float32)
        keypoints = Keypoints(xy, xy.new_ones(xy.shape[:1]), picture.size)
    if keypoints.image_size != picture.size:
        raise InputError(f"The keypoints are of an image of size {keypoints.image_size}, not {picture.size}")
    xy = keypoints.keypoints
    if xy.shape[1:] != (2,) or not ((xy >= -0.5) & (xy <= xy.new_tensor(picture.size) - 0.5)).all():
        raise InputError(f"Keypoints must be rows (x, y) inside the image, whose size is {picture.size}")
    return keypoints

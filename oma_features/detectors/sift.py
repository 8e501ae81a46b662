"""RootSIFT, on OpenCV."""

from collections.abc import Sequence

import cv2
import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from oma_features.core.images import Picture
from oma_features.core.types import Features
from oma_features.zoo.checkpoints import Checkpoint
from oma_features.zoo.extractors import Extractor, Points, with_descriptors

LAYERS, SIGMA = 3, 1.6
DEFAULT_SCALE = 4.0  # For keypoints that have none.


class SIFT(Extractor):
    """Runs on the CPU, without gradients. Keypoints without an orientation are described upright."""

    family = "sift"
    checkpoints = (
        Checkpoint(
            "sift",
            trained_by="nobody",
            licence="Apache-2.0",
            citation="Lowe, IJCV 2004; Arandjelović and Zisserman, CVPR 2012",
        ),
    )
    oriented = True

    def __init__(self, *, pretrained: bool = True, contrast_threshold: float = 0.01) -> None:
        super().__init__(contrast_threshold=contrast_threshold)
        self.load_default()

    def opencv(self) -> cv2.SIFT:
        # Without the precise upscale, OpenCV's keypoints lie a quarter of a pixel too far right and down.
        return cv2.SIFT.create(0, LAYERS, self.config["contrast_threshold"], 10, SIGMA, enable_precise_upscale=True)

    def encode(self, images: Tensor) -> list[np.ndarray]:
        pixels = (images.detach() * 255).round().byte().permute(0, 2, 3, 1).contiguous().cpu().numpy()
        return [cv2.cvtColor(image, cv2.COLOR_RGB2GRAY) for image in pixels]

    def propose(self, encoding: list[np.ndarray]) -> Points:
        return self.as_points([self.opencv().detect(grey) for grey in encoding])

    def as_points(self, found: Sequence[Sequence[cv2.KeyPoint]]) -> Points:
        tables = [np.array([(*k.pt, k.response, k.size, k.angle) for k in each], np.float32) for each in found]
        rows = pad_sequence([torch.tensor(each, device=self.device).view(-1, 5) for each in tables], batch_first=True)
        return Points(rows[..., :2], rows[..., 2], rows[..., 3], rows[..., 4].deg2rad())

    def features(self, images: Tensor, pictures: Sequence[Picture], limit: int | None) -> list[Features]:
        """With one pyramid, not two."""
        found = []
        for picture in pictures:
            sift = self.opencv()
            if picture.mask is None and isinstance(limit, int):  # OpenCV's limit would act before a mask.
                sift.setNFeatures(min(max(limit, 1), 2**31 - 1))
            candidates, histograms = sift.detectAndCompute(cv2.cvtColor(picture.bytes, cv2.COLOR_RGB2GRAY), None)
            # Its limit shuffles them. This is the order of `detect`, which settles ties.
            order = sorted(range(len(candidates)), key=lambda i: (candidates[i].pt, candidates[i].angle))
            keypoints, rows = self.chosen(self.as_points([[candidates[i] for i in order]]), 0, picture, limit)
            descriptors = self.rooted(histograms[order] if order else np.empty((0, 128), np.float32))[rows]
            found.append(with_descriptors(keypoints, descriptors, self.checkpoint.name, self.weights_hash()))
        return found

    def sample(self, encoding: list[np.ndarray], points: Points) -> Tensor:
        xy = points.xy.detach().cpu()
        scales = torch.full(xy.shape[:2], DEFAULT_SCALE) if points.scales is None else points.scales.cpu()
        angles = torch.zeros(xy.shape[:2]) if points.orientations is None else points.orientations.cpu().rad2deg() % 360
        # OpenCV reads the pyramid level from the keypoint, as layer × 256 + octave.
        top = LAYERS * max(0, int(np.log2(min(encoding[0].shape))) - 2)
        level = (LAYERS * (scales / SIGMA).log2()).round().long().clamp(1, top + LAYERS) - 1
        packed = (level % LAYERS + 1) * 256 + (level // LAYERS - 1) % 256
        described = []
        for i, grey in enumerate(encoding):
            rows = zip(xy[i].tolist(), scales[i].tolist(), angles[i].tolist(), packed[i].tolist(), strict=True)
            keypoints = [cv2.KeyPoint(x, y, scale, angle, 0, octave) for (x, y), scale, angle, octave in rows]
            # The finest keypoint decides where the pyramid starts: this one makes that the same for any set.
            finest = cv2.KeyPoint(0, 0, 2, 0, 0, 256 + 255)
            described.append(self.opencv().compute(grey, [*keypoints, finest])[1][:-1])
        return self.rooted(np.stack(described))

    def rooted(self, histograms: np.ndarray) -> Tensor:
        counts = torch.from_numpy(histograms).to(self.device) + 1e-6
        return (counts / counts.sum(-1, keepdim=True)).sqrt()

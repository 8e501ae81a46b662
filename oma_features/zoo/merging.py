"""Several extractors as one, so that their matches can be merged."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from oma_features.core.errors import InputError
from oma_features.core.images import Picture
from oma_features.core.types import Features, Keypoints, Matches
from oma_features.zoo.checkpoints import Checkpoint
from oma_features.zoo.extractors import Extractor, Points
from oma_features.zoo.matchers import Matcher


class Merged(Extractor):
    """The keypoints of all members, taken in turns, so that they share `max_keypoints`. By name, "lanet,sift".

    Each member has columns of its own in the descriptors, which are 0 for the others' keypoints. Scores are 1 / rank.
    A scale or orientation of 0 stands in where only other members have them.
    """

    family = "merged"

    def __init__(self, *members: Extractor) -> None:
        if len(members) < 2 or not all(isinstance(member, Extractor) for member in members):
            raise InputError(f"Merging takes two or more extractors, not {', '.join(map(repr, members))}")
        super().__init__()
        self.members: Any = nn.ModuleList(members)
        self.oriented = all(member.oriented for member in members)
        self.training = any(member.training for member in members)
        names, *facts = ([getattr(m.checkpoint, fact) for m in members] for fact in ("name", "trained_by", "licence"))
        trained_by, licence = (" and ".join(dict.fromkeys(each)) for each in facts)
        self.checkpoint = Checkpoint(",".join(names), trained_by, licence)

    def encode_padded(self, images: Tensor) -> Tensor:
        return images

    def features(self, images: Tensor, pictures: Sequence[Picture], limit: int | None) -> list[Features]:
        found = [member.features(images, pictures, limit) for member in self.members]
        return [self.interleaved(parts)[:limit] for parts in zip(*found, strict=True)]

    def best(self, encoding: Tensor, pictures: Sequence[Picture], limit: int | None) -> list[Keypoints]:
        found = self.features(encoding, pictures, limit)
        return [Keypoints(f.keypoints, f.scores, f.image_size, f.scales, f.orientations) for f in found]

    def sample(self, encoding: Tensor, points: Points) -> Tensor:
        """Keypoints from elsewhere belong to no member, so all describe them."""
        parts = [member.sample(member.encode_padded(encoding), points) for member in self.members]
        return F.normalize(torch.cat(parts, 2), dim=2)

    def interleaved(self, parts: Sequence[Features]) -> Features:
        def optional(name: str) -> Tensor | None:
            given = [getattr(part, name) for part in parts]
            filled = [torch.zeros_like(p.scores) if g is None else g for p, g in zip(parts, given, strict=True)]
            return None if all(each is None for each in given) else torch.cat(filled)

        ranks = torch.cat([torch.arange(1, len(part) + 1, device=self.device) for part in parts])
        return Features(
            torch.cat([part.keypoints for part in parts]),
            1 / ranks,
            parts[0].image_size,
            optional("scales"),
            optional("orientations"),
            descriptors=torch.block_diag(*(part.descriptors for part in parts)),
            checkpoint=self.checkpoint.name,
            weights_hash=",".join(part.weights_hash for part in parts),
        )[ranks.argsort(stable=True)]

    def weights_hash(self) -> str:
        return ",".join(member.weights_hash() for member in self.members)

    @cached_property
    def widths(self) -> list[int]:
        return [member.extract(np.zeros((32, 32), np.uint8)).descriptors.shape[1] for member in self.members]

    def share_of(self, features: Features, member: int) -> tuple[Features, Tensor]:
        """A member's own features, and their rows."""
        descriptors = features.descriptors.split(self.widths, 1)[member]
        rows = descriptors.any(1).nonzero()[:, 0]
        name, hashes = self.members[member].checkpoint.name, features.weights_hash.split(",") + [""] * member
        own = replace(features, descriptors=descriptors, checkpoint=name, weights_hash=hashes[member])[rows]
        bare = own.scales is None or not own.scales.any()
        return replace(own, scales=None, orientations=None) if bare else own, rows

    def match_with(self, matcher: Matcher, features0: Features, features1: Features) -> Matches:
        """Match each member's features on their own, which a learned matcher needs, and join the results."""
        indices, scores = [], []
        for member in range(len(self.members)):
            (own0, rows0), (own1, rows1) = self.share_of(features0, member), self.share_of(features1, member)
            matches = matcher.match(own0, own1).to(rows0.device)
            assert matches.indices is not None
            indices.append(torch.stack([rows0[matches.indices[:, 0]], rows1[matches.indices[:, 1]]], 1))
            scores.append(matches.scores)
        joined = torch.cat(indices)
        ends = features0.keypoints[joined[:, 0]], features1.keypoints[joined[:, 1]]
        return Matches(*ends, torch.cat(scores), features0.image_size, features1.image_size, joined)

    def save_pretrained(self, *_: Any, **__: Any) -> Any:
        raise InputError("Save the extractors one by one, and load them as 'folder0,folder1'")

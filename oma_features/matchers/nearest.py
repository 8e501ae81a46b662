"""Mutual nearest neighbours, with Lowe's ratio test in both directions."""

import torch
from torch import Tensor

from oma_features.core.devices import has_bfloat16
from oma_features.core.errors import InputError
from oma_features.core.types import Features
from oma_features.zoo.checkpoints import Checkpoint
from oma_features.zoo.matchers import Matcher

CHUNK = 2**19  # Similarities held at once.


class NearestMatcher(Matcher):
    """A match stays if its distance is at most `ratio` times that of the runner-up at either end; 1 keeps all.

    Scores are cosine similarities. With `precision` "auto", a CPU that has bfloat16 compares descriptors in 8 bits,
    which moves a similarity by about 0.001; "float32" is exact.
    """

    family = "nearest"
    checkpoints = (Checkpoint("nearest", trained_by="nobody", licence="Apache-2.0", citation="Lowe, IJCV 2004"),)
    uses_positions = False

    def __init__(self, *, pretrained: bool = True, ratio: float = 0.95, precision: str = "auto") -> None:
        if not 0 < ratio <= 1:
            raise InputError(f"The ratio must be above 0 and at most 1, not {ratio}")
        self.check_precision(precision)
        super().__init__(ratio=ratio, precision=precision)
        self.load_default()

    def assign(self, features0: Features, features1: Features) -> tuple[Tensor, Tensor]:
        descriptors0, descriptors1 = features0.descriptors.float(), features1.descriptors.float()
        rows, columns = mutual_neighbours(
            descriptors0, descriptors1, self.config["ratio"], self.config["precision"] != "auto"
        )
        scores = (descriptors0.index_select(0, rows) * descriptors1.index_select(0, columns)).sum(1)
        return torch.stack([rows, columns], 1), scores


@torch.no_grad()
def mutual_neighbours(
    descriptors0: Tensor, descriptors1: Tensor, ratio: float, exact: bool = False
) -> tuple[Tensor, Tensor]:
    """Each row claims its nearest column. What is left of the matrix then holds the runners-up of both directions."""
    unit = 1.0  # The similarity of a descriptor to itself.
    if not exact and descriptors0.device.type == "cpu" and has_bfloat16(descriptors0.device):  # Those all have VNNI.
        scale = 127 / max(1e-3, *(float(each.abs().amax()) for each in (descriptors0, descriptors1)))
        descriptors0, descriptors1 = ((each * scale).round_().to(torch.int8) for each in (descriptors0, descriptors1))
        unit = scale**2
    lowest, step = -(2**30), max(128, CHUNK // len(descriptors1))
    rows = torch.arange(len(descriptors0), device=descriptors0.device)
    # Made beforehand: small results between the large products would keep the allocator from reusing their room.
    nearest, (best, second) = torch.empty_like(rows), torch.empty(2, len(rows), device=rows.device)
    rivals = best.new_full((len(descriptors1),), lowest)  # Each column's best among other rows.
    for start in range(0, len(rows), step):
        part = slice(start, start + step)
        similarity, nearest[part] = similarities(descriptors0[part], descriptors1)
        claim = rows[: len(similarity)], nearest[part]
        best[part] = similarity[claim]
        similarity[claim] = lowest
        torch.maximum(rivals, similarity.amax(0), out=rivals)
        second[part] = similarity.amax(1) if ratio < 1 else best[part]
    best, second, rivals = best / unit, second / unit, rivals / unit

    strongest = torch.full_like(rivals, -torch.inf).scatter_reduce(0, nearest, best, "amax")[nearest] == best
    winners = rows.new_full(rivals.shape, len(rows)).scatter_reduce(
        0, nearest, rows.where(strongest, len(rows)), "amin"
    )
    won = winners[nearest] == rows
    rivals = rivals.scatter_reduce(0, nearest, best.masked_fill(won, -torch.inf), "amax")
    runner_up = second.maximum(rivals[nearest])
    # Between unit vectors, the squared distance is 2 - 2 × similarity.
    distinct = best >= runner_up if ratio == 1 else (1 - best).clamp(min=1e-6) <= ratio**2 * (1 - runner_up)
    return rows[won & distinct], nearest[won & distinct]


def similarities(chunk: Tensor, descriptors: Tensor) -> tuple[Tensor, Tensor]:
    """All dot products, and the largest one's column in each row."""
    if chunk.device.type != "cpu":
        similarity = chunk @ descriptors.T
        return similarity, similarity.argmax(1)
    if chunk.dtype == torch.int8:
        similarity = torch._int_mm(chunk, descriptors.T)
    elif torch.backends.mkldnn.is_available():  # `@` goes to MKL, which is half as fast on AMD's processors.
        similarity = torch.ops.mkldnn._linear_pointwise(chunk, descriptors, None, "none", [], "")
    else:
        similarity = chunk @ descriptors.T
    return similarity, torch.from_numpy(similarity.numpy().argmax(1))  # NumPy's argmax is vectorised; torch's is not.

"""Finding pictures that look alike: a global descriptor for each, and a search among those."""

import tempfile
from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch
from torch.nn import functional as F

from oma_features.core.types import Features
from oma_features.sfm.collection import Pair

WORDS = 32
ROWS_AT_ONCE = 256


def global_descriptors(count: int, features: Callable[[int], Features]) -> np.ndarray:
    """A row of unit length for each of `count` pictures: VLAD, with words learned from their own descriptors.

    The rows lie in a temporary file, and are only mapped into memory.
    """
    sample = torch.cat([features(i).descriptors[::8].clone() for i in range(0, count, count // 64 + 1)])
    if len(sample) < WORDS:
        return np.ones((count, 1), np.float32)

    def sums(descriptors: torch.Tensor, words: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        nearest = torch.from_numpy((descriptors @ words.T).numpy().argmax(1))
        return torch.zeros_like(words).index_add(0, nearest, descriptors), nearest.bincount(minlength=WORDS)[:, None]

    centres = words = sample[:: len(sample) // WORDS][:WORDS]
    for _ in range(8):
        totals, counts = sums(sample, words)
        centres, words = totals / counts.clamp(min=1), F.normalize(totals)
    with tempfile.TemporaryFile() as file:
        for i in range(count):  # Written, not mapped: a full disk is then an error and not a crash.
            totals, counts = sums(features(i).descriptors, words)
            file.write(F.normalize(totals - counts * centres).half().numpy().tobytes())
        file.flush()
        vectors = np.memmap(file, np.float16, "r+", shape=(count, words.numel()))
    mean = torch.from_numpy(vectors.mean(0, np.float32))
    for rows in torch.from_numpy(vectors).split(ROWS_AT_ONCE):
        rows[:] = F.normalize(rows - mean)
    return vectors


def most_similar(
    vectors: np.ndarray, queries: np.ndarray, owners: np.ndarray, allowed: Callable[[int], np.ndarray], count: int
) -> list[Pair]:
    """Pair each owner with the `count` pictures nearest to any of its queries: every first choice, then every second...

    `queries` are rows of `vectors`, whose first rows are the pictures'. `allowed(owner)` has a flag for each picture.
    """
    hits, table = defaultdict[int, list[tuple[float, int]]](list), torch.from_numpy(vectors)
    for start in range(0, len(owners), ROWS_AT_ONCE):
        asking = owners[start : start + ROWS_AT_ONCE].tolist()
        asked, free = table[queries[start : start + ROWS_AT_ONCE]].float(), np.array([*map(allowed, asking)])
        likeness = torch.cat([asked @ rows.float().T for rows in table[: free.shape[1]].split(ROWS_AT_ONCE)], 1)
        values, others = likeness.masked_fill_(torch.from_numpy(~free), -2).topk(min(count, free.shape[1]))
        for owner, *found in zip(asking, values.tolist(), others.tolist(), strict=True):
            hits[owner] += [(-value, other) for value, other in zip(*found, strict=True) if value > -2]
    ranked = sorted(
        (rank, min(owner, other), max(owner, other))
        for owner, found in hits.items()
        for rank, other in enumerate(dict.fromkeys(other for _, other in sorted(found)))
        if rank < count
    )
    return list(dict.fromkeys((first, second) for _, first, second in ranked))

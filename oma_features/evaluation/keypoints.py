"""The keypoints of a collection's photos, as protocols that count keypoints need them."""

import numpy as np
from scipy.spatial import KDTree

from oma_features.core.orientation import to_stored
from oma_features.core.types import Features, Matches
from oma_features.matchers.turns import TAGS
from oma_features.sfm.collection import Collection, Pair
from oma_features.sfm.tracks import merge_matches
from oma_features.sfm.view_graph import Edge
from oma_features.zoo.matchers import ImageMatcher


def detected(collection: Collection, image: int) -> tuple[np.ndarray, Features]:
    """The features that the photo is matched with, after their places (N, 2) in the photo's own pixels."""
    turn = collection.turns[image]
    features = collection.features(collection.photos[image], turn)
    return to_stored(features.keypoints.numpy(), features.image_size, TAGS[turn]), features


def shared_keypoints(
    collection: Collection, matches: dict[Pair, Matches], budget: int
) -> tuple[list[np.ndarray], dict[Pair, np.ndarray]]:
    """At most `budget` keypoints (N, 2) for each photo, and each pair's matches as rows (M, 2) of them.

    The ends of refined and detector-free matches belong to one pair each. They are merged, and the keypoints that
    most pairs use are kept.
    """
    photos, chain = collection.photos, collection.chain
    indices = dict.fromkeys(matches, np.empty((0, 2), int))
    if chain.refine or isinstance(chain.matcher, ImageMatcher):
        zooms = np.array([max(1, max(photo.size) / chain.max_size) for photo in photos])
        counts = {pair: len(each) for pair, each in matches.items() if len(each)}
        keypoints, merged = merge_matches(counts, lambda pair: Edge(matches[pair], np.zeros((3, 3))), zooms)
        indices |= {(each.image0, each.image1): each.indices for each in merged}
    else:
        keypoints = [detected(collection, image)[0] for image in range(len(photos))]
        trees = [KDTree(xy) for xy in keypoints]
        for (i, j), each in matches.items():
            if each.indices is not None:
                indices[i, j] = each.indices.numpy()
            elif len(each):  # Matches of turned photos have lost their indices.
                rows = np.column_stack([trees[i].query(each.keypoints0)[1], trees[j].query(each.keypoints1)[1]])
                for end in (0, 1):  # SIFT puts several keypoints in one place, and they all find the same row.
                    rows = rows[np.sort(np.unique(rows[:, end], return_index=True)[1])]
                indices[i, j] = rows

    uses = [np.zeros(len(xy), int) for xy in keypoints]
    for pair, rows in indices.items():
        for image, side in zip(pair, rows.T, strict=True):
            uses[image][side] += 1
    new_rows = []
    for image, (xy, photo) in enumerate(zip(keypoints, photos, strict=True)):
        inside = np.flatnonzero(((xy >= -0.5) & (xy <= np.array(photo.size) - 0.5)).all(1))
        kept = np.sort(inside[np.argsort(-uses[image][inside], kind="stable")[:budget]])
        keypoints[image] = xy[kept].astype(np.float32)
        new_rows.append(np.full(len(xy), -1, np.int32))
        new_rows[image][kept] = np.arange(len(kept))
    for (i, j), rows in indices.items():
        rows = np.column_stack([new_rows[i][rows[:, 0]], new_rows[j][rows[:, 1]]])
        indices[i, j] = rows[(rows >= 0).all(1)]
    return keypoints, indices

"""COLMAP with its own verification and default settings, as the IMC multiview protocol runs it."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pycolmap

from oma_features.colmap.cameras import make_views
from oma_features.colmap.database import VerifiedPair, write_database
from oma_features.core.files import scratch_folder
from oma_features.core.photos import Photo

MIN_MODEL_SIZE = 3
RECORD = {"mapper": f"COLMAP {pycolmap.__version__}, incremental", "min_model_size": MIN_MODEL_SIZE}


def map_raw_matches(
    photos: Sequence[Photo],
    keypoints: Sequence[np.ndarray],
    matches: Mapping[tuple[int, int], np.ndarray],
    threads: int,
    seed: int,
) -> dict[str, np.ndarray]:
    """`cam_from_world` (3, 4) by name, of the model with most images. Every photo has an unknown camera of its own."""
    pairs = [VerifiedPair(*pair, rows, np.zeros((3, 3))) for pair, rows in matches.items() if len(rows)]
    verification = pycolmap.TwoViewGeometryOptions()
    verification.ransac.random_seed = seed
    options = pycolmap.IncrementalPipelineOptions(
        min_model_size=MIN_MODEL_SIZE, extract_colors=False, num_threads=threads, random_seed=seed
    )
    pycolmap.set_random_seed(seed)
    with scratch_folder() as scratch:
        path = Path(scratch, "database.db")
        write_database(path, make_views(photos, shared=False), keypoints, pairs)
        with pycolmap.Database.open(path) as database:
            database.clear_two_view_geometries()
        verifier = pycolmap.GeometricVerifierOptions(num_threads=threads)
        pycolmap.geometric_verification(path, verifier, two_view_geometry_options=verification)
        models = pycolmap.incremental_mapping(path, scratch, scratch, options).values()
    found = [{i.name: i.cam_from_world().matrix() for i in model.images.values() if i.has_pose} for model in models]
    return max((poses for poses in found if np.isfinite(list(poses.values())).all()), key=len, default={})

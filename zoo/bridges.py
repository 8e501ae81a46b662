"""Check the bridges against hloc and the COLMAP program themselves, on a scene with true poses.

python zoo/bridges.py --hloc CHECKOUT --colmap PROGRAM [--colmap PROGRAM ...] [--scene DIR]

Each check prints the images posed and their AUC@5, without the true intrinsics. Exits with 1 if one fails.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from importlib import import_module
from itertools import combinations
from pathlib import Path

import numpy as np
import pycolmap

import oma_features as oma
from oma_features.colmap.reading import read_poses
from oma_features.core.folders import list_images
from oma_features.geometry.poses import pose_error_deg, relative_pose

DATA = Path(os.environ.get("OMA_DATA", Path(__file__).parents[2] / "shared" / "data"))
PRESET, FLOOR = "fast", 80

Poses = dict[str, np.ndarray]
Checks = Iterator[tuple[str, Callable[[], Poses]]]


def poses_in(model: Path, images: Path) -> Poses:
    return read_poses(model, list_images(images))


def hloc_checks(checkout: Path, images: Path, work: Path, threads: int) -> Checks:
    sys.path.insert(0, str(checkout))
    steps = "extract_features", "match_features", "pairs_from_exhaustive", "reconstruction", "localize_sfm"
    extract, match, exhaustive, reconstruction, localize = (import_module(f"hloc.{step}") for step in steps)
    version, names, pairs = import_module("hloc").__version__, list_images(images), work / "pairs.txt"
    exhaustive.main(pairs, image_list=names)

    def mapped(label: str, *files: Path) -> Poses:
        options = {"num_threads": threads, "random_seed": 0}
        reconstruction.main(work / label, images, *files, pycolmap.CameraMode.SINGLE, mapper_options=options)
        return poses_in(work / label, images)

    def stand_ins() -> Poses:
        features = oma.hloc_extract(images, work, preset=PRESET)
        return mapped("stand-ins", pairs, features, oma.hloc_match(pairs, features, work))

    def exported() -> Poses:
        oma.export_hloc(images, work / "export", preset=PRESET)
        return mapped("exported", *(work / "export" / name for name in ("pairs.txt", "features.h5", "matches.h5")))

    def localized() -> Poses:
        """Each image as a query, from the points of all the others in the stand-ins' model."""
        model = pycolmap.Reconstruction(work / "stand-ins")
        files, poses = (work / "feats-oma.h5", work / "feats-oma_matches-oma_pairs.h5"), {}
        for query in model.images.values():
            others, localizer = [i for i in model.images if i != query.image_id], localize.QueryLocalizer(model)
            found, _ = localize.pose_from_cluster(localizer, query.name, query.camera, others, *files)
            poses[query.name] = found["cam_from_world"].matrix()
        return poses

    def imported() -> Poses:
        features = extract.main(extract.confs["sift"], images, work)
        matches = match.main(match.confs["NN-ratio"], pairs, features, matches=work / "matches-sift.h5")
        oma.reconstruct(images, work / "imported", hloc=(features, matches), preset=PRESET)
        return poses_in(work / "imported/sparse/0", images)

    yield f"hloc {version} maps from the stand-ins", stand_ins
    yield f"hloc {version} localizes with the stand-ins' files", localized
    yield f"hloc {version} maps from `oma export hloc`", exported
    yield f"We map from hloc {version}'s SIFT files", imported


def colmap_checks(program: Path, images: Path, ours: Path, work: Path, threads: int) -> Checks:
    def colmap(command: str, **options: object) -> str:
        arguments = [part for name, value in options.items() for part in (f"--{name.replace('__', '.')}", str(value))]
        return subprocess.run([program, command, *arguments], check=True, capture_output=True, text=True).stdout

    def mapped(database: Path) -> Poses:
        (out := database.with_suffix("")).mkdir()
        colmap("mapper", database_path=database, image_path=images, output_path=out, Mapper__num_threads=threads)
        return poses_in(out / "0", images)

    def read(model: Path, label: str) -> Poses:
        (out := work / label).mkdir()
        colmap("model_converter", input_path=model, output_path=out, output_type="TXT")
        if pycolmap.Reconstruction(out).num_points3D() != pycolmap.Reconstruction(model).num_points3D():
            return {}
        return poses_in(out, images)

    def from_ours() -> Poses:
        (work / "ours.db").write_bytes((ours / "database.db").read_bytes())
        return mapped(work / "ours.db")

    def from_filled() -> Poses:
        (empty := work / "no-features").mkdir()
        for name in list_images(images):  # Quicker than extracting features that are then replaced.
            (empty / f"{name}.txt").write_text("0 128\n")
        theirs = work / "theirs.db"
        colmap(
            "feature_importer", database_path=theirs, image_path=images, import_path=empty, ImageReader__single_camera=1
        )
        oma.colmap_fill(theirs, images, filled := ours / f"{work.name}.db", preset=PRESET)
        return mapped(filled)

    version = " ".join(colmap("help").split()[:2])
    yield f"{version} reads our model", lambda: read(ours / "sparse/0", "text")
    yield f"{version} reads `oma export splat`", lambda: read(ours / "splat/sparse/0", "splat")
    yield f"{version} maps from our database.db", from_ours
    yield f"{version} maps from its own database after `oma colmap fill`", from_filled


def passes(label: str, check: Callable[[], Poses], truth: Poses) -> bool:
    try:
        found = check()
    except subprocess.CalledProcessError as error:
        print(f"FAILED {label}: {' '.join(error.stderr.split())[:300]}", flush=True)
        return False
    errors = [
        pose_error_deg(relative_pose(found[a], found[b]), relative_pose(truth[a], truth[b]))
        if {a, b} <= {*found}
        else 180
        for a, b in combinations(truth, 2)
    ]
    auc = 100 * np.clip(1 - np.array(errors) / 5, 0, 1).mean()
    print(
        f"{'ok' if auc > FLOOR else 'FAILED'} {label}: {len(found)} of {len(truth)} images, AUC@5 {auc:.1f}", flush=True
    )
    return bool(auc > FLOOR)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--hloc", type=Path, help="A checkout of Hierarchical-Localization.")
    parser.add_argument("--colmap", type=Path, action="append", default=[], help="A COLMAP program.")
    parser.add_argument("--scene", type=Path, default=DATA / "scenes/fountain-P11", help="Holds images/ and truth/.")
    parser.add_argument("--threads", type=int, default=1, help="Of their mappers.")
    parser.add_argument("--only", default="", help="Run the checks whose label holds this.")
    arguments = parser.parse_args()
    if not (arguments.hloc or arguments.colmap):
        parser.error("give --hloc, --colmap or both")
    images = arguments.scene / "images"
    truth = poses_in(arguments.scene / "truth", images)
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        checks = list(hloc_checks(arguments.hloc, images, work, arguments.threads)) if arguments.hloc else []
        if arguments.colmap:
            oma.export_splat(oma.reconstruct(images, work / "ours", preset=PRESET).folder, work / "ours/splat")
        for number, program in enumerate(arguments.colmap):
            (folder := work / f"colmap{number}").mkdir()
            checks += colmap_checks(program, images, work / "ours", folder, arguments.threads)
        results = [passes(*check, truth) for check in checks if arguments.only in check[0]]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()

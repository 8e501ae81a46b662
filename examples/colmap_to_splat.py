"""Swap our matches into a COLMAP pipeline, and end with a folder for Gaussian splatting. Takes a folder of photos."""

import sys
from pathlib import Path

import pycolmap

import oma_features as oma

photos, work = Path(sys.argv[1]), Path("work")
database = work / "database.db"

work.mkdir(exist_ok=True)
pycolmap.Database.open(database).close()
pycolmap.import_images(database, photos)
oma.colmap_fill(database, photos, in_place=True, preset="fast")  # In place of COLMAP's extraction and matching.
if not pycolmap.incremental_mapping(database, photos, work / "sparse"):
    sys.exit("COLMAP found no model")

summary = oma.export_splat(work / "sparse" / "0", work / "splat", images=photos)
print(f"{summary['images']} images are ready for training in {summary['out']}")

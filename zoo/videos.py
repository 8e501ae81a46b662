"""Render the videos on which object scanning is tuned. None shows an object that it is tested on."""

import argparse
from pathlib import Path

from oma_features.synthetic.meshes import read_surface
from oma_features.synthetic.videos import Kind, render_video

VIDEOS: list[tuple[str, Kind]] = [
    ("mustard_bottle", "dynamic"),
    ("a_toy_airplane", "dynamic"),
    ("j_cups", "static"),
    ("hammer", "static"),
    ("master_chef_can", "dynamic"),
    ("pudding_box", "static"),
    ("stapler_1", "dynamic"),
    ("pear", "dynamic"),
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("meshes", type=Path, help="a folder of YCB and OCRTOC scans, as NAME.glb")
    parser.add_argument("out", type=Path, help="gets a folder a video; those that it has are kept")
    arguments = parser.parse_args()
    for seed, (name, kind) in enumerate(VIDEOS):
        if not (out := arguments.out / f"{name}_{kind}").exists():
            print(render_video(read_surface(arguments.meshes / f"{name}.glb"), out, kind, seed=seed), flush=True)

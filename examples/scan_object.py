"""Scan an object from a video and its first mask, then find it in a new picture.

python examples/scan_object.py VIDEO MASK PICTURE [K.txt]
"""

import sys

import oma_features as oma

video, mask, picture, *camera = sys.argv[1:]
intrinsics = camera[0] if camera else None

scan = oma.reconstruct_object(video, "scan", mask=mask, intrinsics=intrinsics)
print(scan, *scan.summary["problems"], sep="\n")

pose = oma.Scan.load("scan").locate(picture, intrinsics)
print("The object is not in the picture." if pose is None else f"cam_from_object:\n{pose.cam_from_object.round(3)}")

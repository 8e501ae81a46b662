"""Find the same point in two pictures, and build on it: camera poses, COLMAP models, scores.

Names are imported on first use, so importing the package loads neither torch nor pycolmap.
"""

import gc
from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

_MODULES = {
    "core.cluster.pool": ["Cluster"],
    "core.errors": ["ClusterError", "ImageError", "InputError", "OmaError", "ReconstructionError", "WeightsError"],
    "core.types": ["Features", "Flow", "Keypoints", "Matches"],
    "descriptors.dinov2": ["DINOv2"],
    "detectors.kp2d": ["KP2D"],
    "detectors.lanet": ["LANet"],
    "detectors.sift": ["SIFT"],
    "detectors.superpoint": ["SuperPoint"],
    "detectors.unsuperpoint": ["UnsuperPoint"],
    "evaluation.challenges": ["submit", "validate"],
    "evaluation.comparison": ["Comparison", "compare"],
    "evaluation.equivariance": ["evaluate_equivariance"],
    "evaluation.homography": ["evaluate_homography"],
    "evaluation.kaggle.scoring": ["evaluate_kaggle"],
    "evaluation.multiview": ["evaluate_multiview"],
    "evaluation.objects": ["evaluate_object"],
    "evaluation.pose": ["evaluate_pose"],
    "evaluation.stereo": ["evaluate_stereo"],
    "evaluation.tracking": ["evaluate_tracking"],
    "evaluation.transfer": ["evaluate_transfer"],
    "evaluation.tuning": ["tune"],
    "formats.hdf5": ["read_features", "read_matches"],
    "geometry.absolute": ["ObjectPose"],
    "geometry.two_view": ["Geometry", "verify"],
    "interop.arrays": ["features_from_numpy", "keypoints_from_numpy", "matches_from_numpy", "to_numpy"],
    "interop.as_kornia": ["to_kornia"],
    "interop.from_kornia": ["from_kornia"],
    "interop.onnx": ["export_onnx"],
    "interop.opencv": [
        "features_from_opencv",
        "keypoints_from_opencv",
        "keypoints_to_opencv",
        "matches_from_opencv",
        "matches_to_opencv",
    ],
    "matchers.dense.model": ["MaskedDenseMatcher"],
    "matchers.glue": ["GlueMatcher"],
    "matchers.nearest": ["NearestMatcher"],
    "matchers.refinement": ["refine"],
    "objects.prompts": ["Prompt"],
    "pipelines.colmap": ["colmap_extend", "colmap_fill", "colmap_triangulate"],
    "pipelines.demo": ["demo", "demo_object"],
    "pipelines.exports": ["export_bop", "export_nerfstudio", "export_splat"],
    "pipelines.hloc": ["export_hloc", "hloc_extract", "hloc_match", "read_hloc"],
    "pipelines.matching": ["extract_folder", "match", "match_folder"],
    "pipelines.reconstruction": ["Scene", "reconstruct"],
    "pipelines.scan": ["Scan"],
    "pipelines.scanner": ["ObjectScanner", "ScanState"],
    "pipelines.scanning": ["reconstruct_object"],
    "pipelines.tasks": ["track_file"],
    "tasks.colours": ["pca_colours"],
    "tasks.pose": ["PoseEstimator"],
    "tasks.tracker": ["PointTracker"],
    "tasks.tracking": ["Tracks", "track"],
    "tasks.transfer": ["Transfer", "transfer_keypoints"],
    "training.loop": ["train"],
    "viz.colours": ["plot_pca_colours"],
    "viz.flow": ["plot_flow"],
    "viz.keypoints": ["plot_keypoints"],
    "viz.matches": ["plot_matches"],
    "viz.tracks": ["plot_tracks"],
    "zoo.checkpoints": ["Checkpoint"],
    "zoo.dense": ["DenseMatcher"],
    "zoo.extractors": ["Compose", "Descriptor", "Detector", "Extractor", "Points"],
    "zoo.matchers": ["ImageMatcher", "Matcher"],
    "zoo.merging": ["Merged"],
    "zoo.registry": ["fetch", "list_models", "load", "register"],
}
_HOMES = {name: f"{__name__}.{module}" for module, names in _MODULES.items() for name in names}

if TYPE_CHECKING:
    from oma_features.core.cluster.pool import Cluster as Cluster
    from oma_features.core.errors import ClusterError as ClusterError
    from oma_features.core.errors import ImageError as ImageError
    from oma_features.core.errors import InputError as InputError
    from oma_features.core.errors import OmaError as OmaError
    from oma_features.core.errors import ReconstructionError as ReconstructionError
    from oma_features.core.errors import WeightsError as WeightsError
    from oma_features.core.types import Features as Features
    from oma_features.core.types import Flow as Flow
    from oma_features.core.types import Keypoints as Keypoints
    from oma_features.core.types import Matches as Matches
    from oma_features.descriptors.dinov2 import DINOv2 as DINOv2
    from oma_features.detectors.kp2d import KP2D as KP2D
    from oma_features.detectors.lanet import LANet as LANet
    from oma_features.detectors.sift import SIFT as SIFT
    from oma_features.detectors.superpoint import SuperPoint as SuperPoint
    from oma_features.detectors.unsuperpoint import UnsuperPoint as UnsuperPoint
    from oma_features.evaluation.challenges import submit as submit
    from oma_features.evaluation.challenges import validate as validate
    from oma_features.evaluation.comparison import Comparison as Comparison
    from oma_features.evaluation.comparison import compare as compare
    from oma_features.evaluation.equivariance import evaluate_equivariance as evaluate_equivariance
    from oma_features.evaluation.homography import evaluate_homography as evaluate_homography
    from oma_features.evaluation.kaggle.scoring import evaluate_kaggle as evaluate_kaggle
    from oma_features.evaluation.multiview import evaluate_multiview as evaluate_multiview
    from oma_features.evaluation.objects import evaluate_object as evaluate_object
    from oma_features.evaluation.pose import evaluate_pose as evaluate_pose
    from oma_features.evaluation.stereo import evaluate_stereo as evaluate_stereo
    from oma_features.evaluation.tracking import evaluate_tracking as evaluate_tracking
    from oma_features.evaluation.transfer import evaluate_transfer as evaluate_transfer
    from oma_features.evaluation.tuning import tune as tune
    from oma_features.formats.hdf5 import read_features as read_features
    from oma_features.formats.hdf5 import read_matches as read_matches
    from oma_features.geometry.absolute import ObjectPose as ObjectPose
    from oma_features.geometry.two_view import Geometry as Geometry
    from oma_features.geometry.two_view import verify as verify
    from oma_features.interop.arrays import features_from_numpy as features_from_numpy
    from oma_features.interop.arrays import keypoints_from_numpy as keypoints_from_numpy
    from oma_features.interop.arrays import matches_from_numpy as matches_from_numpy
    from oma_features.interop.arrays import to_numpy as to_numpy
    from oma_features.interop.as_kornia import to_kornia as to_kornia
    from oma_features.interop.from_kornia import from_kornia as from_kornia
    from oma_features.interop.onnx import export_onnx as export_onnx
    from oma_features.interop.opencv import features_from_opencv as features_from_opencv
    from oma_features.interop.opencv import keypoints_from_opencv as keypoints_from_opencv
    from oma_features.interop.opencv import keypoints_to_opencv as keypoints_to_opencv
    from oma_features.interop.opencv import matches_from_opencv as matches_from_opencv
    from oma_features.interop.opencv import matches_to_opencv as matches_to_opencv
    from oma_features.matchers.dense.model import MaskedDenseMatcher as MaskedDenseMatcher
    from oma_features.matchers.glue import GlueMatcher as GlueMatcher
    from oma_features.matchers.nearest import NearestMatcher as NearestMatcher
    from oma_features.matchers.refinement import refine as refine
    from oma_features.objects.prompts import Prompt as Prompt
    from oma_features.pipelines.colmap import colmap_extend as colmap_extend
    from oma_features.pipelines.colmap import colmap_fill as colmap_fill
    from oma_features.pipelines.colmap import colmap_triangulate as colmap_triangulate
    from oma_features.pipelines.demo import demo as demo
    from oma_features.pipelines.demo import demo_object as demo_object
    from oma_features.pipelines.exports import export_bop as export_bop
    from oma_features.pipelines.exports import export_nerfstudio as export_nerfstudio
    from oma_features.pipelines.exports import export_splat as export_splat
    from oma_features.pipelines.hloc import export_hloc as export_hloc
    from oma_features.pipelines.hloc import hloc_extract as hloc_extract
    from oma_features.pipelines.hloc import hloc_match as hloc_match
    from oma_features.pipelines.hloc import read_hloc as read_hloc
    from oma_features.pipelines.matching import extract_folder as extract_folder
    from oma_features.pipelines.matching import match as match
    from oma_features.pipelines.matching import match_folder as match_folder
    from oma_features.pipelines.reconstruction import Scene as Scene
    from oma_features.pipelines.reconstruction import reconstruct as reconstruct
    from oma_features.pipelines.scan import Scan as Scan
    from oma_features.pipelines.scanner import ObjectScanner as ObjectScanner
    from oma_features.pipelines.scanner import ScanState as ScanState
    from oma_features.pipelines.scanning import reconstruct_object as reconstruct_object
    from oma_features.pipelines.tasks import track_file as track_file
    from oma_features.tasks.colours import pca_colours as pca_colours
    from oma_features.tasks.pose import PoseEstimator as PoseEstimator
    from oma_features.tasks.tracker import PointTracker as PointTracker
    from oma_features.tasks.tracking import Tracks as Tracks
    from oma_features.tasks.tracking import track as track
    from oma_features.tasks.transfer import Transfer as Transfer
    from oma_features.tasks.transfer import transfer_keypoints as transfer_keypoints
    from oma_features.training.loop import train as train
    from oma_features.viz.colours import plot_pca_colours as plot_pca_colours
    from oma_features.viz.flow import plot_flow as plot_flow
    from oma_features.viz.keypoints import plot_keypoints as plot_keypoints
    from oma_features.viz.matches import plot_matches as plot_matches
    from oma_features.viz.tracks import plot_tracks as plot_tracks
    from oma_features.zoo.checkpoints import Checkpoint as Checkpoint
    from oma_features.zoo.dense import DenseMatcher as DenseMatcher
    from oma_features.zoo.extractors import Compose as Compose
    from oma_features.zoo.extractors import Descriptor as Descriptor
    from oma_features.zoo.extractors import Detector as Detector
    from oma_features.zoo.extractors import Extractor as Extractor
    from oma_features.zoo.extractors import Points as Points
    from oma_features.zoo.matchers import ImageMatcher as ImageMatcher
    from oma_features.zoo.matchers import Matcher as Matcher
    from oma_features.zoo.merging import Merged as Merged
    from oma_features.zoo.registry import fetch as fetch
    from oma_features.zoo.registry import list_models as list_models
    from oma_features.zoo.registry import load as load
    from oma_features.zoo.registry import register as register
else:
    __all__ = sorted(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        # Looking for garbage among all that torch and Numba define takes a fifth of their import time.
        if collecting := gc.isenabled():
            gc.disable()
        try:
            return getattr(import_module(_HOMES[name]), name)
        finally:
            if collecting:
                gc.enable()

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]

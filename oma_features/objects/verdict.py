"""Whether a scan can be trusted, and why one failed, in plain words."""

import numpy as np

from oma_features.geometry.poses import camera_centre
from oma_features.objects.keyframes import KeyframeGraph
from oma_features.objects.poses import MIN_TEXTURE, Solution

MIN_TURN_DEG = 10.0
MIN_AGREEMENT = 0.95
MIN_POSED = 0.9


def turn_deg(solution: Solution) -> float:
    """The widest angle, at the object, between the places that it was seen from."""
    middle = np.nanmedian(np.concatenate(list(solution.points.values())), 0)
    sight = np.array([camera_centre(solution.poses[f]) - middle for f in solution.points])
    sight /= np.linalg.norm(sight, axis=1, keepdims=True)
    return float(np.degrees(np.arccos((sight @ sight.T).min().clip(-1, 1))))


def too_little_motion(solution: Solution) -> bool:
    return not turn_deg(solution) >= MIN_TURN_DEG


def explain_failure(name: str, frames: int, lost: int, graph: KeyframeGraph, solution: Solution | None) -> str:
    linked = {seen.frame for seen in graph.sightings} & graph.keyframes.keys()
    if lost > frames / 2 and len(graph.keyframes) < 3:
        cause = "The object was lost in most frames: keep it in view, or point it out again where it returns"
    elif len(graph.keyframes) < 3 or (solution is not None and too_little_motion(solution)):
        cause = "There is too little motion: turn the object, or walk around it, by 30° or more"
    elif len(linked) < len(graph.keyframes) / 2:
        cause = "The frames do not match: move more slowly, in even light, with the object large in the picture"
    else:
        cause = "The frames match but give no depth: the object must be rigid, and must turn, not only slide or roll"
    return f"No scan from {name}: {frames} frames, {lost} without the object, {len(graph.keyframes)} keyframes. {cause}"


def problems_of(solution: Solution, graph: KeyframeGraph, frames: int) -> list[str]:
    problems, measured = [], len(solution.poses) - len(solution.interpolated)
    if solution.agreement < MIN_AGREEMENT:
        given = any(view.source == "given" for view in solution.views.values())
        problems.append(
            f"Only {solution.agreement:.0%} of the matches fit one rigid shape, so the object bends, the masks take in "
            f"something that moves, or the {'intrinsics or ' * given}poses are wrong. Scan a rigid object, and look "
            "through the masks."
        )
    if solution.texture < MIN_TEXTURE:
        problems.append(
            "The object is too plain for patches to confirm its matches, so the poses may be several degrees off and "
            "the cloud rough. Stick a few patterned labels on it."
        )
    if (since := frames - min(solution.views)) > 2 * len(solution.views):
        problems.append(
            f"The object was found in only {len(solution.views)} of {since} frames. If the others show it, point it "
            "out again in one of them."
        )
    if graph.full:
        problems.append(f"The scan reached its limit of {len(graph.keyframes)} keyframes. Cut the video shorter.")
    if measured < MIN_POSED * len(solution.views):
        problems.append(
            f"Only {measured} of the {len(solution.views)} frames that show the object have a measured pose. "
            "Turn it more slowly past its plain or narrow sides, and keep fingers off them."
        )
    return problems

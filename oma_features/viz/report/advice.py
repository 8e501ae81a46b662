"""What went wrong, in plain words, and what to try."""

from collections.abc import Container, Sequence
from dataclasses import dataclass

FEW_POINTS = 50


@dataclass(frozen=True)
class Shot:
    """What the page says of one photo or frame."""

    name: str
    status: str  # "posed", "interpolated", "lost" (the object is not in the frame), "left out" or "unreadable"
    reason: str | None  # Why it has no pose.
    model: int | None
    time_s: float | None
    points: int
    error_px: float | None  # The median.
    poor_fit: bool
    pairs: int
    keyframe: bool


@dataclass(frozen=True)
class Finding:
    text: str
    remedy: str = ""
    images: Sequence[int] = ()  # Positions in the list of shots.


def scene_findings(shots: Sequence[Shot], model_sizes: Sequence[int], hinges: Container[str]) -> list[Finding]:
    findings = []
    if len(model_sizes) > 1:
        sizes = f"{', '.join(map(str, model_sizes[:-1]))} and {model_sizes[-1]}"
        remedy = "If they show one place, add photos that see two parts at once, or try --pairs exhaustive."
        findings.append(Finding(f"The images fell into {len(model_sizes)} separate models, of {sizes} images.", remedy))
    checks = [
        (
            [shot.status == "unreadable" for shot in shots],
            "could not be read",
            "Copy or export the files again.",
        ),
        (
            [shot.status == "left out" and not shot.pairs for shot in shots],
            "matched no other image",
            "Take sharp photos that overlap by two thirds, or try --preset best.",
        ),
        (
            [shot.status == "left out" and shot.pairs > 0 for shot in shots],
            "matched other images, but got no pose",
            "A pose needs points that two more images see: add photos in between, and move the camera between shots.",
        ),
        (
            [shot.name in hinges for shot in shots],
            "joined parts that share no points, so that their relative size is only estimated",
            "Add photos between these and their neighbours.",
        ),
        (
            [shot.poor_fit for shot in shots],
            "did not fit the model well",
            "Look for blur and moving things. If you gave --intrinsics, check them; "
            "for a wide lens, try --camera-model OPENCV or OPENCV_FISHEYE.",
        ),
        (
            [shot.status == "posed" and shot.points < FEW_POINTS for shot in shots],
            f"got a pose from fewer than {FEW_POINTS} points, which may be wrong",
            "Add photos from nearby, or try --preset best.",
        ),
    ]
    for flags, what, remedy in checks:
        if images := [position for position, flag in enumerate(flags) if flag]:
            findings.append(Finding(f"{len(images)} image{'s' * (len(images) > 1)} {what}.", remedy, images))
    return findings

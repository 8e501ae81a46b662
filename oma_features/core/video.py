"""Frames one at a time: of a video file, a folder of images or any iterable of images."""

import os
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from oma_features.core.errors import InputError
from oma_features.core.files import PathLike
from oma_features.core.folders import list_images
from oma_features.core.images import MAX_SIZE, ImageLike, Picture, load_picture
from oma_features.core.limits import check_frames

VideoLike = PathLike | Iterable[ImageLike]


class Frame(NamedTuple):
    picture: Picture
    time: float  # Seconds since the first frame. NaN where the source has no clock.


def read_frames(video: VideoLike, max_size: int | None = MAX_SIZE) -> Iterator[Frame]:
    """Every frame once, as a player shows it. There is at least one, and all have one size."""
    name = str(video) if isinstance(video, str | os.PathLike) else "The video"
    timed: Iterable[tuple[ImageLike, float]]
    if not isinstance(video, str | os.PathLike):
        timed = ((image, np.nan) for image in video)
    elif Path(video).is_dir():
        timed = ((Path(video, file), np.nan) for file in list_images(Path(video)))
    else:
        timed = decode(Path(video))
    size = None
    for number, (image, time) in enumerate(timed):
        picture = load_picture(image, None, max_size)
        size = size or picture.size
        if picture.size != size:
            raise InputError(f"{name} changes size from {size} to {picture.size} at frame {number}: give one size")
        yield Frame(picture, time)
    if size is None:
        raise InputError(f"{name} has no frames")


def expected_frames(video: VideoLike) -> int:
    """About how many frames there are, for a progress bar. 0 if only reading them would tell."""
    if not isinstance(video, str | os.PathLike):
        return len(video) if isinstance(video, Sized) else 0
    if Path(video).is_dir():
        return len(list_images(Path(video)))
    if not Path(video).is_file():  # A pipe can be read only once.
        return 0
    with video_stream(Path(video)) as stream:
        return stated_frames(stream)


def stated_frames(stream: Any) -> int:
    return stream.frames or round((stream.container.duration or 0) / 1e6 * (stream.guessed_rate or 0))


def decode(path: Path) -> Iterator[tuple[np.ndarray, float]]:
    start, reached = None, 0.0
    with video_stream(path) as stream:
        container = stream.container
        for packet in container.demux():  # Of all tracks, since the sound may well outlast the picture.
            if packet.pts is not None:
                reached = max(reached, float((packet.pts + (packet.duration or 0)) * packet.time_base))
            for frame in packet.decode() if packet.stream.index == stream.index else ():
                time = np.nan if frame.time is None else frame.time
                start = time if start is None else start
                width = round(frame.width * (stream.sample_aspect_ratio or 1))
                yield np.rot90(frame.to_ndarray(format="rgb24", width=width), round(frame.rotation / 90)), time - start
        if 0 < reached < 0.95 * (stated := (container.duration or 0) / 1e6) - 0.5:
            raise InputError(f"{path} is cut off after {reached:.1f} of its {stated:.1f} seconds: copy it again")


@contextmanager
def video_stream(path: Path) -> Iterator[Any]:
    """Open a file's picture track. Whatever goes wrong in decoding it becomes an `InputError`."""
    import av

    if not path.exists():
        raise InputError(f"{path} does not exist: give a video or a folder of frames")
    try:
        # Without the prefix, FFmpeg would read a colon in the name as a protocol.
        with av.open(f"file:{path}") as container:
            if (stream := container.streams.best("video")) is None:
                raise InputError(f"{path} is damaged, or holds no video stream")
            check_frames(stated_frames(stream), path)
            yield stream
    except av.FFmpegError as error:
        raise InputError(f"{path} is damaged, cut off, or not a video: {error.strerror}") from error

"""Frames one at a time: of a video file, a folder of images or any iterable of images."""

import os
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from oma_features.core.errors import InputError
from oma_features.core.files import PathLike
from oma_features.core.folders import list_images
from oma_features.core.images import MAX_SIZE, ImageLike, Picture, load_picture
from oma_features.core.limits import check_frames
from oma_features.core.types import Size

VideoLike = PathLike | Iterable[ImageLike]
HDR_CURVES = (16, 18)  # PQ and HLG, as ITU-T H.273 numbers them.
MAX_THREADS = 16  # Each holds a frame, and FFmpeg advises against more.


class Frame(NamedTuple):
    picture: Picture
    time: float  # Seconds since the first frame. NaN where the source has no clock.


class Bookmark(NamedTuple):
    """A key frame, from which decoding can go on without the frames before it."""

    number: int
    pts: int  # Its time stamp in the file.
    origin: float  # The first frame's time.


class Converter:
    """A stream's frames as arrays. FFmpeg's tables take long to set up, and are kept from frame to frame."""

    def __init__(self, stream: Any, threads: int | None) -> None:
        import av

        self.stream, self.threads, self.scaler = stream, threads, av.video.reformatter.VideoReformatter()
        self.tone_map: Any = None

    def grey(self, frame: Any, size: Size) -> np.ndarray:
        return self.scaler.reformat(frame, *size, "gray", interpolation="AREA", threads=self.threads).to_ndarray()

    def rgb(self, frame: Any, width: int) -> np.ndarray:
        if frame.color_trc in HDR_CURVES:
            self.tone_map = self.tone_map or self.new_tone_map()
            self.tone_map.push(frame)
            frame = self.tone_map.pull()
        return frame.to_ndarray(format="rgb24", width=width, threads=self.threads)

    def new_tone_map(self) -> Any:
        from av.filter import Graph

        graph, to_srgb = Graph(), "out_transfer=iec61966-2-1:out_primaries=bt709:intent=perceptual"
        steps = graph.add("scale", to_srgb), graph.add("format", "rgb24"), graph.add("buffersink")
        graph.link_nodes(graph.add_buffer(template=self.stream), *steps).configure()
        return graph


@dataclass(frozen=True, eq=False)
class Decoded:
    """A frame of a video file, whose pixels cost nothing more until they are asked for."""

    number: int
    time: float
    size: Size  # With square pixels, before the turn that makes it upright.
    bookmark: Bookmark | None  # The last one up to here.
    frame: Any
    converter: Converter

    def pixels(self) -> np.ndarray:
        """RGB, as a player shows it on an ordinary screen."""
        return np.rot90(self.converter.rgb(self.frame, self.size[0]), round(self.frame.rotation / 90))

    def grey(self, long_side: int) -> np.ndarray:
        """A copy of this size, not turned upright."""
        width, height = (max(1, round(side * long_side / max(self.size))) for side in self.size)
        return self.converter.grey(self.frame, (width, height))


def read_frames(video: VideoLike, max_size: int | None = MAX_SIZE) -> Iterator[Frame]:
    """Every frame once, as a player shows it. There is at least one, and all have one size."""
    name = str(video) if isinstance(video, str | os.PathLike) else "The video"
    timed: Iterable[tuple[ImageLike, float]]
    if not isinstance(video, str | os.PathLike):
        timed = ((image, np.nan) for image in video)
    elif Path(video).is_dir():
        timed = ((Path(video, file), np.nan) for file in list_images(Path(video)))
    else:
        timed = ((frame.pixels(), frame.time) for frame in decode(Path(video)))
    size = None
    for number, (image, time) in enumerate(timed):
        picture = load_picture(image, None, max_size)
        size = size or picture.size
        require_size(name, number, picture.size, size)
        yield Frame(picture, time)
    if size is None:
        raise InputError(f"{name} has no frames")


def require_size(video: PathLike, number: int, size: Size, first: Size) -> None:
    if size != first:
        raise InputError(f"{video} changes size from {first} to {size} at frame {number}: give one size")


def frame_path(out: Path, number: int) -> Path:
    return out / "images" / f"{number:06}.jpg"


def frame_jpeg(pixels: np.ndarray) -> np.ndarray:
    """The bytes of a frame's file."""
    return cv2.imencode(".jpg", pixels[..., ::-1], [cv2.IMWRITE_JPEG_QUALITY, 95])[1]


def runs_of(numbers: Iterable[int]) -> list[str]:
    """Rising frame numbers in short: ["3 to 7", "9"]."""
    runs = ([number for _, number in run] for _, run in groupby(enumerate(numbers), lambda each: each[1] - each[0]))
    return [f"{run[0]} to {run[-1]}" if run[1:] else str(run[0]) for run in runs]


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


def decode(path: Path, start: Bookmark | None = None, threads: int | None = None) -> Iterator[Decoded]:
    """The frames from the first, or from the bookmark of one that an earlier call gave."""
    number, origin = (start.number, start.origin) if start else (0, None)
    bookmark, skipping, latest, reached = None, start is not None, -np.inf, 0.0
    with video_stream(path) as stream:
        container, converter = stream.container, Converter(stream, threads)
        if threads:
            stream.cctx.thread_type, stream.cctx.thread_count = "AUTO", min(threads, MAX_THREADS)
        for packet in container.demux():  # Of all tracks, since the sound may well outlast the picture.
            if packet.pts is not None:
                reached = max(reached, float((packet.pts + (packet.duration or 0)) * packet.time_base))
            # Reading up to the bookmark is exact in every format, which seeking is not.
            if packet.stream.index != stream.index or (skipping and start and packet.pts != start.pts):
                continue
            skipping = False
            for frame in packet.decode():
                if start and number == start.number and frame.pts != start.pts:
                    continue  # Stored after the key frame, but shown before it.
                time = np.nan if frame.time is None else frame.time
                origin = time if origin is None else origin
                if frame.pts is not None and frame.pts > latest:  # In joined files, time stamps come again.
                    latest, bookmark = frame.pts, Bookmark(number, frame.pts, origin) if frame.key_frame else bookmark
                size = round(frame.width * (stream.sample_aspect_ratio or 1)), frame.height
                yield Decoded(number, time - origin, size, bookmark, frame, converter)
                number += 1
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

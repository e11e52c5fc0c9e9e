"""Reading and writing video a frame at a time, through PyAV."""

from collections.abc import Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path
from typing import Any

from PIL import Image

from safedist import SafedistError

_SUFFIXES = frozenset(
    {".3gp", ".avi", ".flv", ".h264", ".m2ts", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".mts", ".ogv", ".ts"}
    | {".webm", ".wmv"}
)
_USUAL_RATE = Fraction(25)


def is_video(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES and path.is_file()


def _pyav() -> Any:
    try:
        import av
    except ImportError:
        raise SafedistError("predicting on a video needs PyAV. Run: pip install 'safedist[video]'") from None
    return av


@contextmanager
def _stream_of(path: Path) -> Iterator[Any]:
    av = _pyav()
    try:
        # FFmpeg would take a name with a colon for an address, and follow the addresses in a playlist.
        with path.open("rb") as file, av.open(file, options={"protocol_whitelist": "file"}) as container:
            if not container.streams.video:
                raise SafedistError(f"{path} is no video: it holds no pictures. Give images, folders or videos.")
            yield container.streams.video[0]
    except (av.FFmpegError, OSError) as error:
        raise SafedistError(f"{path} is no video, or a damaged one: {error.strerror}. Replace or remove it.") from None


def frame_rate(path: Path) -> Fraction:
    with _stream_of(path) as stream:
        return (stream.average_rate or stream.guessed_rate or _USUAL_RATE).limit_denominator(1001)


def read_frames(path: Path) -> Iterator[Image.Image]:
    """Upright, as a player shows them."""
    with _stream_of(path) as stream:
        frame = None
        for frame in stream.container.decode(stream):
            picture = frame.to_image()
            yield picture.rotate(frame.rotation, expand=True) if frame.rotation else picture
        if frame is None:
            raise SafedistError(f"{path} is no video: it holds no frames. Replace or remove it.")


def write_frames(frames: Iterator[Image.Image], path: Path, rate: Fraction) -> None:
    """As H.264 at a constant rate."""
    av, first = _pyav(), next(frames)
    with path.open("wb") as file, av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate, options={"crf": "20", "preset": "veryfast"})
        stream.width, stream.height = first.size
        # Every player takes colour at half the resolution, but that needs even sides.
        stream.pix_fmt = "yuv444p" if first.width % 2 or first.height % 2 else "yuv420p"
        picture: Image.Image | None = first
        while picture is not None:
            container.mux(stream.encode(av.VideoFrame.from_image(picture)))
            picture = next(frames, None)
        container.mux(stream.encode())

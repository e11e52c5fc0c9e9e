"""Replacing a file so that a reader sees the old one or the new one, never a part."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from safedist.errors import SafedistError

UNFINISHED = ".writing-"


@contextmanager
def draft_of(path: Path) -> Iterator[Path]:
    """A path to write to, which takes the file's place unless there is an error."""
    draft = path.with_name(f"{UNFINISHED}{path.name}")
    try:
        yield draft
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_whole(path: Path, text: str) -> None:
    with draft_of(path) as draft:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")


@contextmanager
def writing_to(place: Path, setting: str) -> Iterator[None]:
    """`setting` is the one that has chosen the place."""
    try:
        yield
    except OSError as error:
        raise SafedistError(f"cannot write to {place}: {error.strerror}. Give another {setting}.") from None


def make_out_folder(out: Path) -> None:
    with writing_to(out, "--out"):
        out.mkdir(parents=True, exist_ok=True)

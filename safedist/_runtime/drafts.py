"""Replacing a file so that a reader sees the old one or the new one, never a part."""

import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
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


def make_out_folder(out: Path) -> None:
    try:
        out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise SafedistError(f"cannot make the folder {out}: {error.strerror}. Give another --out.") from None


def give_default_mode(path: Path) -> None:
    """Gives a file the mode that a new one gets beside it. Libraries that write through a temporary file leave 0600."""
    # Python cannot read the umask without setting it for all threads, and a folder's default ACL may replace it.
    probe = path.with_name(f"{UNFINISHED}{uuid.uuid4().hex}")
    probe.touch()
    mode = stat.S_IMODE(probe.stat().st_mode)
    probe.unlink()
    # Some mounts, such as those of object stores, have no modes.
    with suppress(OSError):
        path.chmod(mode)

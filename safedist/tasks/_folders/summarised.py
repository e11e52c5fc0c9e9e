"""What `safedist data` asks of a task's data."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from PIL import Image

from safedist import SafedistError
from safedist.tasks._files import output_stems
from safedist.tasks._folders.notes import Notes, some, spread

_DRAWN = 4


class Summarised(ABC):
    _notes: Notes

    @abstractmethod
    def data_summary(self, full: bool) -> dict[str, Any]:
        """What was read. Only the `full` summary has the figures that take a look at every label."""

    @abstractmethod
    def _samples_by_split(self) -> dict[str, list[Any]]:
        """The samples of each split, in the form that `_draw` takes."""

    @abstractmethod
    def _draw(self, sample: Any) -> tuple[Path, Image.Image]:
        """The sample's image file, and a picture of it with its labels."""

    def data_changes(self, recipe: dict[str, Any], record: dict[str, Any] | None, resuming: bool) -> list[str]:
        """What differs from a run's saved recipe and its record of the data, which the first release did not write."""
        summary, saved = self.data_summary(full=False), dict(_settings(recipe))
        if not resuming and Path(str(recipe["data"].get("root"))).resolve() != self._notes.root.resolve():
            return []
        changes = list(self._notes.changed) if record is None else []
        if record and record.get("order") != summary["order"]:
            before, now = (
                f"{one.get('train')} to train and {one.get('val')} to validate, from {one.get('split')}"
                for one in (record, summary)
            )
            changes.append(f"the images or their order differ: there were {before}; there are {now}")
        misfits: list[str] = []
        names, known = summary.get("classes", []), saved.get("class_names") or []
        if names and known and names != known:
            moved = len(names) != len(known) or any(
                name in known and name != old for name, old in zip(names, known, strict=True)
            )
            (misfits if moved else changes).append(
                f"the {len(known)} classes were {some(known)}; the {len(names)} now are {some(names)}"
            )
        if (count := saved.get("num_identities")) and count != summary.get("identities", count):
            misfits.append(f"{count} identities trained, and now there are {summary['identities']}")
        if resuming and misfits:
            cure = "The saved weights do not fit these. Start a new run in another run.output_dir."
            raise SafedistError(
                "\n  ".join(["the data is not read as it was when the run began:", *misfits, *changes]) + f"\n{cure}"
            )
        return misfits + changes

    def draw_samples(self, out: Path) -> Iterable[Path]:
        """Writes a few samples of each split with their labels, and gives the files."""
        files = []
        for split, samples in self._samples_by_split().items():
            drawn = [self._draw(sample) for sample in spread(samples, _DRAWN)]
            for stem, (_, picture) in zip(output_stems(path for path, _ in drawn), drawn, strict=True):
                files.append(out / f"{split}-{stem}.jpg")
                picture.save(files[-1], quality=92)
        return files


def _settings(section: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        yield from _settings(value) if isinstance(value, dict) else [(key, value)]

"""What the commands ask of a task's data: what it read, and whether that is what a run was trained on."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from PIL import Image

from safedist import SafedistError
from safedist.tasks._files import composed, output_stems
from safedist.tasks._folders.notes import Notes, some, spread
from safedist.tasks._folders.outputs import save_picture
from safedist.tasks._folders.splits import size_of

_DRAWN = 4
Parts = dict[str, list[Any]]


class Summarised(ABC):
    _notes: Notes
    _seen: Sequence[Sequence[Any]] = ()
    """The file name and the size of each image on which the weights trained before this run."""

    @abstractmethod
    def data_summary(self, full: bool) -> dict[str, Any]:
        """What was read. Only the `full` summary has the figures that take a look at every label."""

    @abstractmethod
    def _samples_by_split(self) -> Parts:
        """The samples of each split, in the form that `_draw` takes."""

    @abstractmethod
    def _draw(self, sample: Any) -> tuple[Path, Image.Image]:
        """The sample's image file, and a picture of it with its labels."""

    def _parts(self) -> Parts:
        """The samples of `train`, and of each part that validates. A sample has an `image`."""
        return self._samples_by_split()

    def _validate_on(self, parts: Parts) -> None:
        """Changes the very list that the validation loader reads."""
        self._parts()["val"][:] = parts["val"]

    def draw_samples(self, out: Path) -> Iterable[Path]:
        """Writes a few samples of each split with their labels, and gives the files."""
        files = []
        for split, samples in self._samples_by_split().items():
            drawn = [self._draw(sample) for sample in spread(samples, _DRAWN)]
            for stem, (_, picture) in zip(output_stems(path for path, _ in drawn), drawn, strict=True):
                files.append(out / f"{split}-{stem}.jpg")
                save_picture(picture, files[-1])
        return files

    def data_record(self) -> dict[str, Any]:
        """What a run keeps of its data: the name and the size of each image in each part."""
        parts = self._parts().items()
        images = {part: {self._name(one): size_of(one.image) for one in own} for part, own in parts}
        return {"images": images, "seen": list(self._seen)}

    def data_follows(self, recipe: dict[str, Any], record: dict[str, Any]) -> None:
        """For a run that starts from the weights of another: what trained there is not scored here."""
        if "images" in record:
            trained = [(_file_name(name), size) for name, size in record["images"]["train"].items()]
            self._leave_out_seen(list(dict.fromkeys([*map(tuple, record.get("seen", ())), *trained])))
        elif record.get("order") and self._is_root_of(recipe) and not self._notes.may_overlap:
            cure = "give the set a split that the weights of run.init_from have not seen, or set data.overlap=train"
            _refuse_other_draw(record, self.data_summary(full=False), self._notes, cure)

    def data_changes(self, recipe: dict[str, Any], record: dict[str, Any] | None, resuming: bool) -> list[str]:
        """Keeps a run's training images out of its validation, or refuses. Gives what there is to warn of."""
        record = record or {}
        self._leave_out_seen(record.get("seen", ()))
        summary, is_same_folder = self.data_summary(full=False), self._is_root_of(recipe)
        saved = dict(_settings(recipe))
        misfits, renamed = _class_changes(summary, saved)
        differences = []
        if record.get("order", summary["order"]) != summary["order"]:
            before, now = (
                f"{one.get('train')} to train and {one.get('val')} to validate, from {one.get('split')}"
                for one in (record, summary)
            )
            differences.append(f"the images or their order differ: there were {before}; there are {now}")
        if resuming:
            if misfits or differences:
                raise SafedistError(
                    "\n  ".join(["the data is not read as it was when the run began:", *misfits, *differences])
                    + "\nPut the data and its settings back, or start a new run in another run.output_dir, with "
                    "run.init_from for these weights."
                )
            return renamed
        # Boxes are matched with the model's classes by name. The pixels of a mask are scored by their numbers.
        if misfits and "classes" in summary and "objects" not in summary:
            _refuse_renumbered(summary["classes"], saved["class_names"], misfits[0])
        if "images" in record and (told := self._keep_split(record["images"], is_same_folder)):
            differences = told
        elif "images" not in record and is_same_folder and differences:
            _refuse_other_draw(record, summary, self._notes, "give data.root a set that the run has not seen")
        elif not is_same_folder:
            return []
        return misfits + renamed + differences

    def _is_root_of(self, recipe: dict[str, Any]) -> bool:
        return Path(str(recipe["data"].get("root"))).expanduser().resolve() == self._notes.root.resolve()

    def _leave_out_seen(self, seen: Sequence[Sequence[Any]]) -> None:
        self._seen, known, scored = seen, set(map(tuple, seen)), dict(self._parts())
        if not known or self._notes.may_overlap:
            return
        # An image that is in both of this run's splits is there by the user's choice.
        images = {one.image for one in scored.pop("train")}
        images = {one.image for own in scored.values() for one in own} - images
        leaked = {image for image in images if (composed(image.name), size_of(image)) in known}
        if not leaked:
            return
        chosen = {part: [one for one in own if one.image not in leaked] for part, own in scored.items()}
        if not all(chosen.values()):
            raise SafedistError(
                f"{len(leaked):,} of the {len(images):,} validation images have trained the weights that run.init_from "
                "gave, which leaves too few to score.\nValidate on other images, or set data.overlap=train."
            )
        self._notes.leave_out("validation images that trained the weights of run.init_from", sorted(leaked), warn=True)
        self._validate_on(chosen)

    def _name(self, sample: Any) -> str:
        return composed(self._notes.relative(sample.image).replace("\\", "/"))

    def _keep_split(self, kept: dict[str, dict[str, int]], is_same_folder: bool) -> list[str]:
        def key(name: str, size: int) -> object:
            # Another set may use the same names, so elsewhere an image is known by its name and its size.
            return name if is_same_folder else (_file_name(name), size)

        parts = self._parts()
        keyed = {
            part: [(key(self._name(one), 0 if is_same_folder else size_of(one.image)), one) for one in own]
            for part, own in parts.items()
        }
        then = {part: [key(*image) for image in kept.get(part, {}).items()] for part in parts}
        scored = [part for part in parts if part != "train"]
        held_out = [known for part in scored for known in then[part]]
        trained = set(then["train"]).difference(held_out)
        now = [known for part in scored for known, _ in keyed[part]]
        leaked = sum(known in trained for known in now)
        if now == held_out or not (leaked or (self._notes.held_out and is_same_folder and held_out)):
            return []
        if self._notes.held_out:
            samples = dict(entry for own in keyed.values() for entry in own)
            chosen = {part: [samples[known] for known in then[part] if known in samples] for part in scored}
            told = f"{sum(map(len, chosen.values())):,} of the run's own {len(held_out):,} held-out images are scored"
        elif leaked == len(now):
            return ["every image that is scored has trained in this run"]
        else:
            chosen = {part: [one for known, one in keyed[part] if known not in trained] for part in scored}
            told = f"{leaked:,} of the {len(now):,} validation images have trained in this run, and are not scored"
        if not all(chosen.values()):
            raise SafedistError(
                f"data.root: {self._notes.root} lacks the images that the run held out, and {leaked:,} of those that "
                "would validate now have trained. Put them back, or give data.root a set that the run has not seen."
            )
        self._validate_on(chosen)
        return [told]


def _file_name(name: str) -> str:
    return name.rpartition("/")[2]


def _refuse_renumbered(names: Sequence[str], known: Sequence[str], change: str) -> None:
    if len(names) > len(known) or _have_moved(names, known[: len(names)]) or set(names) & set(known[len(names) :]):
        raise SafedistError(
            f"the data numbers its classes in another way than the run: {change}. Give data.class_file a table "
            "with the run's classes, in the run's order."
        )


def _refuse_other_draw(record: dict[str, Any], summary: dict[str, Any], notes: Notes, cure: str) -> None:
    """A run without a list of its images has a digest of each split: first of the training images, then the rest."""
    half = len(summary["order"]) // 2
    is_one_split_kept = record["order"].startswith(summary["order"][:half]) or record["order"].endswith(
        summary["order"][half:]
    )
    if notes.held_out and not is_one_split_kept:
        raise SafedistError(
            f"data.root: {notes.root} has no split of its own, and is not split as it was when the run began "
            f"({record.get('train')} to train and {record.get('val')} to validate; now {summary['train']} and "
            f"{summary['val']}), so images that trained would be scored.\nPut the images, data.val_share and "
            f"data.split_seed back as they were, or {cure}."
        )


def _class_changes(summary: dict[str, Any], saved: dict[str, Any]) -> tuple[list[str], list[str]]:
    """The changes that the saved weights do not fit, and those that only give classes other names."""
    misfits: list[str] = []
    renamed: list[str] = []
    names, known = summary.get("classes", []), saved.get("class_names") or []
    if names and known and names != known:
        (misfits if _have_moved(names, known) else renamed).append(
            f"the {len(known)} classes were {some(known)}; the {len(names)} now are {some(names)}"
        )
    if (count := saved.get("num_identities")) and count != summary.get("identities", count):
        misfits.append(f"{count} identities trained, and now there are {summary['identities']}")
    return misfits, renamed


def _have_moved(names: Sequence[str], known: Sequence[str]) -> bool:
    return len(names) != len(known) or any(
        name in known and name != old for name, old in zip(names, known, strict=True)
    )


def _settings(section: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        yield from _settings(value) if isinstance(value, dict) else [(key, value)]

"""What a recipe's data says that it read: for `safedist data`, the start of a launch, and a run that is opened again.

A data object may have `data_summary(full)`, `draw_samples(out)` and `data_changes(recipe, record, resuming)`.
"""

import json
from collections.abc import Iterator, Sized
from contextlib import suppress
from pathlib import Path
from typing import Any

from safedist._cli.recipe.parsing import read_yaml
from safedist._runtime import notices
from safedist._wording import listing
from safedist.errors import SafedistError

_RECORD = "# The data as it was read: "
_RECORDED = ("split", "train", "val", "order")


def summary_of(data: Any, *, full: bool) -> dict[str, Any]:
    if hasattr(data, "data_summary"):
        return data.data_summary(full)
    datasets = {split: getattr(getattr(data, f"{split}_loader", None), "dataset", ()) for split in ("train", "val")}
    sizes = {split: len(dataset) if isinstance(dataset, Sized) else None for split, dataset in datasets.items()}
    return {"layout": type(data).__name__} | sizes


def long_form(summary: dict[str, Any]) -> str:
    rows = [
        (key.replace("_", " "), _as_text(value)) for key, value in summary.items() if key not in ("left_out", "order")
    ]
    rows += [("left out", line) for line in _left_out(summary, named=10)] or [("left out", "nothing")] * (
        "left_out" in summary
    )
    width = max(len(key) for key, _ in rows)
    return "\n".join(f"{key:{width}}  {text}" for key, text in rows)


def short_form(summary: dict[str, Any]) -> str:
    facts = [f"{summary['train']:,} to train", f"{summary['val']:,} to validate"]
    facts += [f"{summary[key]:,} {key}" for key in ("identities", "objects") if key in summary]
    if names := summary.get("classes"):
        facts.append(f"{len(names)} {'classes' if len(names) > 1 else 'class'} ({listing(names, 5)})")
    lines = [
        f"data: {summary['layout']}",
        *(summary[key] for key in ("scale", "split") if key in summary),
        ", ".join(facts),
    ]
    return "\n  ".join([*lines, *(f"left out: {line}" for line in _left_out(summary, named=1))])


def _left_out(summary: dict[str, Any], named: int) -> Iterator[str]:
    for what, found in summary.get("left_out", {}).items():
        rest = "; ..." if found["count"] > named else ""
        yield f"{what} ({found['count']:,}): {'; '.join(found['first'][:named])}{rest}"


def _as_text(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_as_text, value))
    return f"{value:,}" if isinstance(value, int) else "unknown" if value is None else str(value)


def draw_samples(data: Any, out: Path) -> list[Path]:
    if not hasattr(data, "draw_samples"):
        raise SafedistError(f"--out: {type(data).__name__} cannot draw its samples. Give it `draw_samples(out)`.")
    try:
        out.mkdir(parents=True, exist_ok=True)
        return list(data.draw_samples(out))
    except OSError as error:
        raise SafedistError(f"cannot write to {out}: {error.strerror}. Give another --out.") from None


def record_of(summary: dict[str, Any]) -> str:
    """A comment for the end of the run's recipe.yaml."""
    return f"{_RECORD}{json.dumps({key: summary.get(key) for key in _RECORDED})}\n"


def tell_changes(data: Any, source: Path, *, resuming: bool) -> None:
    """Warns of what is read in another way than when the run began. `source` is the run, or one of its checkpoints."""
    run = source.absolute().parent.parent if source.absolute().parent.name == "checkpoints" else source
    path = run / "recipe.yaml"
    if (
        not hasattr(data, "data_changes")
        or not path.is_file()
        or (resuming and not any(run.glob("checkpoints/step-*")))
    ):
        return
    record = None
    with suppress(ValueError):
        record = json.loads(path.read_text(encoding="utf-8").rpartition(_RECORD)[2])
    if changes := data.data_changes(read_yaml(path), record, resuming):
        notices.warn("\n  ".join([f"the data is not read as it was when {run} began:", *changes]))

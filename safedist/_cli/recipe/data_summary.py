"""What a recipe's data says that it read: for `safedist data`, the start of a launch, and a run that is opened again.

A data object may have `data_summary(full)`, `draw_samples(out)`, `data_record()`, `data_follows(recipe, record)` and
`data_changes(recipe, record, resuming)`.
"""

import json
from collections.abc import Iterator, Sized
from pathlib import Path
from typing import Any

from safedist._cli.recipe.references import References
from safedist._cli.recipe.storing import StoredRun
from safedist._reporting.run_files import DATA_COMMENT, DATA_RECORD
from safedist._runtime import notices
from safedist._runtime.drafts import write_whole, writing_to
from safedist._wording import listing, table
from safedist.errors import SafedistError

_RECORDED = ("layout", "split", "train", "val", "order")


def summary_of(data: Any, *, full: bool) -> dict[str, Any]:
    if hasattr(data, "data_summary"):
        return data.data_summary(full)
    datasets = {split: getattr(getattr(data, f"{split}_loader", None), "dataset", ()) for split in ("train", "val")}
    sizes = {split: len(dataset) if isinstance(dataset, Sized) else None for split, dataset in datasets.items()}
    return {"layout": type(data).__name__} | sizes


def long_form(summary: dict[str, Any]) -> str:
    rows = []
    for key, value in summary.items():
        if key not in ("left_out", "order"):
            lines = [f"{name}: {_as_text(own)}" for name, own in value.items()] if isinstance(value, dict) else [value]
            rows += [("" if number else key.replace("_", " "), _as_text(line)) for number, line in enumerate(lines)]
    rows += [("left out", line) for line in _left_out(summary, named=10)] or [("left out", "nothing")] * (
        "left_out" in summary
    )
    return "\n".join(table(rows))


def _short_form(summary: dict[str, Any]) -> str:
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
    if isinstance(value, dict):
        return ", ".join(f"{_as_text(own)} {name}" for name, own in value.items())
    if isinstance(value, list):
        return ", ".join(map(_as_text, value))
    return f"{value:,}" if isinstance(value, int) else "unknown" if value is None else str(value)


def draw_samples(data: Any, out: Path) -> list[Path]:
    if not hasattr(data, "draw_samples"):
        raise SafedistError(f"--out: {type(data).__name__} cannot draw its samples. Give it `draw_samples(out)`.")
    with writing_to(out, "--out"):
        out.mkdir(parents=True, exist_ok=True)
        return list(data.draw_samples(out))


def describe(data: Any) -> str:
    """Says what was read, and gives a comment for the end of the run's recipe.yaml."""
    summary = summary_of(data, full=False)
    notices.say(_short_form(summary))
    return f"{DATA_COMMENT}{json.dumps({key: summary.get(key) for key in _RECORDED})}\n"


def keep_record(data: Any, run: Path) -> None:
    """Only a new run's: a later launch must be held to what the first one read."""
    if hasattr(data, "data_record") and not any(run.glob("checkpoints/*")) and not any(run.glob("*.safetensors")):
        with writing_to(run, "output_dir"):
            run.mkdir(parents=True, exist_ok=True)
            write_whole(run / DATA_RECORD, json.dumps(data.data_record()))


def follow(data: Any, source: StoredRun) -> None:
    """Tells the data of a new run what the weights that it starts from have trained on."""
    if hasattr(data, "data_follows") and source.data_record:
        data.data_follows(References(source.recipe).resolve_where_possible(), source.data_record)


def tell_changes(data: Any, run: StoredRun, *, resuming: bool) -> None:
    """The data refuses a change that matters, and may take back the run's split. Of other changes this warns."""
    if hasattr(data, "data_changes"):
        recipe = References(run.recipe).resolve_where_possible()
        if changes := data.data_changes(recipe, run.data_record, resuming):
            notices.warn("\n  ".join([f"the data is not read as it was when {run.folder} began:", *changes]))

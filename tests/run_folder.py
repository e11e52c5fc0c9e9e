"""Reading what a run has written."""

import json
from pathlib import Path

import pytest


def strict_json(text):
    return json.loads(text, parse_constant=lambda word: pytest.fail(f"{word} is not JSON"))


def log_of(folder):
    return [strict_json(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def saved_steps(folder):
    return [int(path.name.removeprefix("step-")) for path in sorted(Path(folder, "checkpoints").glob("step-*"))]

"""`profile`: a trace of torch's profiler over a range of steps, with the trainer's phases labelled."""

from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, record_function, supported_activities

from safedist._runtime import notices
from safedist._runtime.activity import now
from safedist._runtime.drafts import draft_of


class Trace:
    """Records from its making until `write`."""

    def __init__(self, device: torch.device) -> None:
        activities = [ProfilerActivity.CPU] if device.type == "cpu" else supported_activities()
        self._profiler = torch.profiler.profile(activities=activities, record_shapes=True)
        self._labels: list[Any] = []
        self._profiler.start()

    def begin_step(self, step: int) -> None:
        now.observer = self
        self.enter(f"step {step}")

    def end_step(self) -> None:
        now.observer = None
        while self._labels:
            self.leave()

    def enter(self, name: str | None) -> None:
        self._labels.append(record_function(f"safedist: {name or 'waiting'}"))
        self._labels[-1].__enter__()

    def leave(self) -> None:
        self._labels.pop().__exit__(None, None, None)

    def write(self, path: Path) -> None:
        self.end_step()
        self._profiler.stop()
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with draft_of(path) as draft:
                self._profiler.export_chrome_trace(str(draft))
        except OSError as error:
            notices.show_warning(f"cannot write {path}: {error.strerror or error}. The training goes on.")

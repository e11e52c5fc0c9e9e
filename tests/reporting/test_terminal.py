"""Progress as a log file and a terminal receive it."""

import os
import pty
import re
import sys
import threading
from contextlib import suppress
from types import SimpleNamespace

import pytest

from safedist._reporting import terminal as terminals
from safedist._reporting.terminal import Terminal

MARKUP = "[bold red]x[/] [/nothing] :smile: {task} \x1b]0;title\x07"
AS_TEXT = r"[bold red]x[/] [/nothing] :smile: {task} \x1b]0;title\x07"


def short_run():
    terminal = Terminal(30)
    terminal.start(10)
    terminal.say(MARKUP)
    for step in range(11, 31):
        terminal.advance(step, 2, 1 / step)
    terminal.show(30, 2, {"loss": 0.25, "skipped": 0, "samples_per_second": 12345.6, f"val/{MARKUP}": 0.5})
    terminal.close()


def test_log_gets_plain_lines_on_stderr(capsys):
    short_run()
    out, err = capsys.readouterr()
    assert out == ""
    assert err.splitlines() == [
        AS_TEXT,
        "step 30/30  epoch 2  loss 0.25  samples_per_second 12346  0:00 taken, 0:00 left",
        f"step 30/30  epoch 2  val/{AS_TEXT} 0.5",
    ]


@pytest.mark.parametrize(
    ("total", "limit", "left"), [(2011, 10**6, "1:06:40"), (2011, 100, "0:20"), (None, 100, "0:20")]
)
def test_time_left_goes_by_the_steps_after_the_first_or_by_the_limit(monkeypatch, capsys, total, limit, left):
    clock = SimpleNamespace(seconds=0, monotonic=lambda: clock.seconds)
    monkeypatch.setattr(terminals, "time", clock)
    terminal = Terminal(total, limit)
    for step in range(1, 12):
        clock.seconds += 60 if step == 1 else 2
        terminal.advance(step, 0, 1.0)
    terminal.show(11, 0, {"loss": 1.0})
    assert capsys.readouterr().err.endswith(f"1:20 taken, {left} left\n")


def test_terminal_gets_a_bar_and_names_stay_text(monkeypatch):
    screen, device = pty.openpty()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    received = []

    def read():
        with suppress(OSError):
            while chunk := os.read(screen, 4096):
                received.append(chunk)

    reader = threading.Thread(target=read)
    reader.start()
    with open(device, "w", encoding="utf-8") as stream, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stream)
        short_run()
        assert sys.stderr is stream
    reader.join()
    os.close(screen)
    shown = re.sub(r"\x1b\[[0-9;?]*[a-zA-Z]", "", b"".join(received).decode())
    assert re.search(r"10/30 ━.*30/30 ━+ epoch 2  loss 0.03333", shown, re.DOTALL)
    assert shown.count(AS_TEXT) == 2
    assert "\x1b" not in shown
    assert "samples_per_second" not in shown


def test_scores_for_many_classes_give_way_to_the_overall_ones(capsys):
    Terminal(None).show(5, 0, {f"val/iou/{number}": 0.5 for number in range(200)} | {"val/miou": 0.5})
    assert capsys.readouterr().err.endswith("val/iou/14 0.5  val/miou 0.5  and 185 more\n")


@pytest.mark.filterwarnings("error")
def test_closed_pipe_does_not_end_the_run(monkeypatch):
    reading, writing = os.pipe()
    os.close(reading)
    with suppress(BrokenPipeError), open(writing, "w") as stream, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", stream)
        finished = False
        short_run()
        finished = True
    assert finished

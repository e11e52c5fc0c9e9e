"""What a model keeps in a global, a class or a closure moves once for each pass of the plain loop."""

from collections import deque

import pytest
import torch
from torch import nn

from tests.training.cases import Case, assert_same

CALLS, IS_STARTED, STATE, QUEUE = 0, False, {}, deque()


class Counting(nn.Linear):
    def __init__(self, place):
        super().__init__(4, 4)
        global CALLS, IS_STARTED
        CALLS, IS_STARTED, Counting.calls, calls = 0, False, 0, 0
        STATE["calls"] = 0
        QUEUE.clear()

        def count():
            nonlocal calls
            calls += 1
            return calls

        self.place, self.count = place, count

    def forward(self, x):
        global CALLS, IS_STARTED
        if self.place == "a flag" and not IS_STARTED:
            IS_STARTED = True
            with torch.no_grad():
                self.bias.add_(1)
        if self.place == "a dict":
            STATE["calls"] += 1
            return super().forward(x) / STATE["calls"]
        if self.place == "a queue":
            QUEUE.append(None)
            return super().forward(x) / len(QUEUE)
        CALLS, Counting.calls = CALLS + 1, Counting.calls + 1
        counts = {"a global": CALLS, "a class": Counting.calls, "a closure": self.count()}
        return super().forward(x) / counts.get(self.place, 1)


class WarmingUp(Case):
    steps, place = 6, ""

    def model(self):
        return Counting(self.place)


@pytest.mark.parametrize("place", ["a global", "a class", "a closure", "a flag", "a dict", "a queue"])
def test_rehearsals_leave_no_trace_in_a_variable(pools, place):
    assert assert_same(pools[2], WarmingUp(place=place)) == []

"""The allocator's setting, and messages between ranks that are late in turn."""

import platform
import subprocess
import sys
import time

import pytest
import torch
from torch import nn

from safedist import all_gather
from safedist._runtime.activity import users_frames
from safedist._runtime.communication import gather_stacked
from tests.ranks import own_rank
from tests.training.cases import Case, assert_same

COUNT_FAULTS = """
import resource
from safedist._runtime.tuning import keep_freed_memory

def faults_of_a_step():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    activations = [b"x" * 2**20 for _ in range(64)]
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

keep_freed_memory()
print(faults_of_a_step(), faults_of_a_step())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
@pytest.mark.parametrize("users_choice", [{}, {"MALLOC_TRIM_THRESHOLD_": "65536"}])
def test_freed_memory_is_used_again_unless_the_user_has_chosen_otherwise(users_choice):
    output = subprocess.check_output([sys.executable, "-c", COUNT_FAULTS], env=users_choice, timeout=60)
    first, second = map(int, output.split())
    assert (second < first / 10) == (not users_choice)


def mask(gradient):
    gradient[:, 1] = 0


class Convolutional(Case):
    is_watched = False

    def model(self):
        convolutions = nn.Conv2d(1, 3, 2, padding=1), nn.Conv2d(3, 5, (3, 2)), nn.Conv2d(5, 2, 1)
        return nn.Sequential(nn.Unflatten(1, (1, 2, 2)), *convolutions, nn.Flatten())

    def optimizer(self, model):
        model.to(memory_format=torch.channels_last)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, amsgrad=True, fused=True)
        if self.is_watched:
            optimizer.register_step_pre_hook(lambda *_: mask(model[2].weight.grad))
        return optimizer


@pytest.mark.parametrize("is_watched", [False, True])
def test_fused_adam_gives_channels_last_weights_the_same_update(pools, is_watched):
    assert assert_same(pools[2], Convolutional(is_watched=is_watched)) == []


def gathered_in_turns():
    Case().trainer()
    sums = []
    for turn in range(40):
        time.sleep(0.02 * (turn % 7 == own_rank()))
        sums.append(all_gather(torch.full((400 * turn + own_rank(),), own_rank() + turn)).sum().item())
    return sums


def test_messages_arrive_from_ranks_that_are_late_in_turn(pools):
    sums = pools[3].run(gathered_in_turns)
    assert sums == [[sum((400 * turn + rank) * (rank + turn) for rank in range(3)) for turn in range(40)]] * 3


def places_while_waiting():
    """What a report would say of this rank, at each call that it makes while the other is late."""
    Case().trainer()
    own, places = torch.ones(1), set()
    time.sleep(0.5 * own_rank())
    sys.setprofile(lambda frame, event, _: event == "call" and places.add(users_frames(frame, most=1)))
    gather_stacked(own, "graph")
    sys.setprofile(None)
    return places


def test_a_waiting_rank_is_at_the_users_line_all_the_while(pools):
    places = pools[2].run(places_while_waiting)[0]
    assert [place.split("\n")[-1].strip() for place in places] == ['gather_stacked(own, "graph")'], places

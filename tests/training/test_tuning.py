"""What safedist asks of the system reaches its own threads and processes, and no others."""

import os
import platform
import subprocess
import sys
import threading

import psutil
import pytest

from tests.ranks import Ranks
from tests.training.cases import Case


def policies_after_joining():
    Case().trainer()
    policies = {thread.id: os.sched_getscheduler(thread.id) for thread in psutil.Process().threads()}
    return [policies[thread.native_id] for thread in threading.enumerate()], list(policies.values())


def test_only_the_threads_of_our_groups_wait_their_turn():
    ranks = Ranks(2)
    try:
        in_python, everywhere = ranks.run(policies_after_joining)[0]
    finally:
        ranks.close()
    assert set(in_python) == {os.SCHED_OTHER}
    assert os.SCHED_BATCH in everywhere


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

import os
from contextlib import closing
from functools import partial

import pytest

from tests import gpus
from tests.devices.accelerators import Accelerator
from tests.ranks import Ranks


@pytest.fixture(scope="module", params=["sim", pytest.param("cuda", marks=pytest.mark.cuda)])
def accelerator(request):
    if request.param == "sim":
        yield Accelerator("sim", request.getfixturevalue("simulated_pools"))
        return
    backend = os.environ.get("SAFEDIST_GPU_BACKEND") or gpus.working_backend()
    with closing(Ranks(1, partial(gpus.join, "nccl"))) as one, closing(Ranks(2, partial(gpus.join, backend))) as two:
        yield Accelerator("cuda", {1: one, 2: two})

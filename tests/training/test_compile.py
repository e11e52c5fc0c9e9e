"""`compile=True` changes the speed, and nothing else."""

import shutil

import pytest

from tests.training.cases import assert_same
from tests.training.norms import Normed


class Compiled(Normed):
    def loss(self, model, batch, step):
        assert model._compiled_call_impl is not None
        return super().loss(model, batch, step)

    def expected(self):
        return Normed(samples=self.samples).expected()


@pytest.mark.skipif(not shutil.which("g++"), reason="torch.compile needs a C++ compiler on the CPU")
@pytest.mark.timeout(400)
def test_a_compiled_model_with_batch_norm_equals_the_plain_loop(pools):
    assert assert_same(pools[2], Compiled(compile=True, samples=24, batch_size=7), time_limit=360) == []

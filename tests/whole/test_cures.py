"""What depends on the split gives the plain loop's weights with default settings, or stops before the update."""

import pytest

from tests.diagnosis.programs import FAULTY
from tests.whole.programs import assert_exact, mixing

# These draw at random, call torch.distributed, or are not cured.
OTHERWISE = {
    "mixup",
    "under dropout",
    "averaged_count",
    "by_rank",
    "backward in the loss",
}
OTHERWISE |= {"other classes", "an unseeded split", "a teacher outside"}


def faulty():
    programs = {name: program for name, (program, _) in FAULTY.items() if name not in OTHERWISE}
    scaling = {"mix": staticmethod(lambda batch, step: [2 * field for field in batch])}
    return programs | {"batches made in train_step": type("Scaled", (programs["batches made in train_step"],), scaling)}


def on_alternating_ranks(table):
    """Every program on one number of ranks, and in the long tests on the other."""
    return [
        pytest.param(table, name, size, marks=[pytest.mark.long] * ((number + size) % 2), id=f"{name}-{size}")
        for number, name in enumerate(table())
        for size in (2, 3)
    ]


@pytest.mark.parametrize("table, name, size", [*on_alternating_ranks(faulty), *on_alternating_ranks(mixing)])
def test_it_is_exact_as_written(pools, table, name, size):
    warnings, account = assert_exact(pools[size], table, name)
    assert account
    assert warnings == [] or name in ("idle heads", "idle spectral norm")

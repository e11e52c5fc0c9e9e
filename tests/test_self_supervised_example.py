"""The self-supervised example against a plain loop, and against itself in less memory."""

import copy
import gc
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from examples import self_supervised as example
from tests.ranks import own_rank
from tests.training.cases import assert_close, collected_warnings

IMAGES, EPOCHS, WIDTH = 23, 3, 4
ROOM = 11_600_000  # Bytes: enough for a few samples at once, and not for a rank's eleven.


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    for number, blocks in enumerate(np.random.default_rng(0).integers(256, size=(IMAGES, 4, 4, 3), dtype=np.uint8)):
        Image.fromarray(blocks).resize((40, 40)).save(folder / f"{number}.png")
    return folder


def weights_of(model, teacher):
    modules = torch.nn.ModuleDict({"model": model, "teacher": teacher})
    return {name: value.cpu() for name, value in modules.state_dict().items()}


def run_example(images, out, *more, dtype=torch.float64):
    torch.set_default_dtype(dtype)
    options = [f"--out={out}", f"--epochs={EPOCHS}", f"--width={WIDTH}", "--size=32", "--split-check=error", *more]
    try:
        with collected_warnings() as messages:
            trainer = example.main([str(images), *options])
    finally:
        torch.set_default_dtype(torch.float32)
    return weights_of(trainer.model, trainer.teacher), messages


def fixed_views(*_):
    generator = torch.Generator().manual_seed(0)
    return TensorDataset(*torch.rand(2, IMAGES, 3, 8, 8, generator=generator, dtype=torch.float64))


def run_on_fixed_views(*arguments):
    with mock.patch.object(example, "TwoViews", fixed_views):
        return run_example(*arguments)


def plain_loop():
    """A batch holds every image, so the shuffle does not matter."""
    torch.manual_seed(0)
    torch.set_default_dtype(torch.float64)
    try:
        model = example.build_model(WIDTH)
    finally:
        torch.set_default_dtype(torch.float32)
    teacher, optimizer = copy.deepcopy(model.encoder), torch.optim.AdamW(model.parameters(), lr=1e-3)
    first, second = fixed_views().tensors
    for _ in range(EPOCHS):
        optimizer.zero_grad()
        similarities = F.cosine_similarity(model.predictor(model.encoder(first))[:, None], teacher(second).detach(), 2)
        (-(similarities / 0.2).log_softmax(1).diagonal().mean()).backward()
        optimizer.step()
        for own, students in zip(teacher.parameters(), model.encoder.parameters(), strict=True):
            own.data = 0.99 * own.data + 0.01 * students.data
    return weights_of(model, teacher)


def test_three_ranks_in_pieces_match_a_plain_loop(pools, tmp_path):
    for weights, messages in pools[3].run(run_on_fixed_views, "unread", tmp_path, "--micro-batch-size=5"):
        assert_close(weights, plain_loop())
        assert messages == []


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_split_check_is_silent(pools, images, tmp_path, precision):
    options = f"--precision={precision}", "--batch-size=11", "--epochs=1"
    assert pools[2].run(run_example, images, tmp_path, *options, dtype=torch.float32)[0][1] == []


def run_in_memory(images, out, room, limited, *more):
    """Also gives the most bytes that the run took."""
    from tests.simulated.device import memory

    gc.collect()
    before = memory.peak = memory.live
    memory.limit = before + room if own_rank() in limited else None
    try:
        return *run_example(images, out, "--epochs=2", "--size=64", "--width=16", *more), memory.peak - before
    finally:
        memory.limit = None


def test_auto_ends_on_the_plain_runs_weights_where_one_rank_lacks_memory(simulated_pools, images, tmp_path):
    ranks = simulated_pools[2]
    expected, _, needed = ranks.run(run_in_memory, images, tmp_path / "plain", 0, [], "--split-check=off")[1]
    assert needed > ROOM
    results = ranks.run(run_in_memory, images, tmp_path / "limited", ROOM, [1], "--micro-batch-size=auto")
    for weights, _, _ in results:
        assert_close(weights, expected)
    assert "rank 1 ran out of memory" in results[0][1][0]


def test_auto_ends_on_the_plain_runs_weights_where_every_rank_lacks_memory(simulated_pools, images, tmp_path):
    ranks = simulated_pools[2]
    expected = ranks.run(run_in_memory, images, tmp_path / "plain", 0, [], "--split-check=off")[0][0]
    results = ranks.run(run_in_memory, images, tmp_path / "limited", ROOM, [0, 1], "--micro-batch-size=auto")
    for weights, _, _ in results:
        assert_close(weights, expected)
    (message,) = results[0][1]
    assert "ran out of memory" in message

"""Programs from other libraries give the plain loop's weights as they are written, and only some need a cure."""

import json
import random

import numpy as np
import pytest
import torch

from safedist import SafeTrainer, TrainerConfig
from tests.training.cases import collected_warnings
from tests.training.compiling import without_code_generation
from tests.whole.libraries import PROGRAMS

STEPS = 3
EXACT_WHEN_SPLIT = {"llama_causal_lm", "segformer", "timm_vit_drop_path", "t5", "bert_masked_lm"}
QUICK = {("timm_mixup", 2), ("retinanet", 2), ("clip_contrastive", 3)}


def seed(value):
    random.seed(value)
    np.random.seed(value)
    torch.manual_seed(value)


def set_up(program):
    seed(1)
    model = program.model().to(program.dtype).train()
    seed(2)
    loader = program.loader([program.sample(index) for index in range(STEPS * program.batch_size)])
    seed(0)
    return model, torch.optim.SGD(model.parameters(), program.rate, momentum=0.9), loader


def values_of(model):
    return torch.cat([own.double().flatten() for name, own in model.state_dict().items() if "batches" not in name])


def plain_loop(program):
    model, optimizer, loader = set_up(program)
    start = values_of(model)
    for batch in loader:
        optimizer.zero_grad()
        loss = program.loss(model, batch)
        (sum(loss.values()) if isinstance(loss, dict) else loss).backward()
        optimizer.step()
    return start, values_of(model)


def gap_to_plain_loop(name, folder, **settings):
    """As a share of how far the plain loop has moved."""
    program, earlier = PROGRAMS[name](), torch.get_default_dtype()

    class Trainer(SafeTrainer):
        def compute_loss(self, batch):
            return program.loss(self.model, batch)

    torch.set_default_dtype(program.dtype)
    try:
        start, expected = plain_loop(program)
        trainer = Trainer(*set_up(program), TrainerConfig(max_steps=STEPS, device="cpu", output_dir=folder, **settings))
        with collected_warnings():
            trainer.fit()
    finally:
        torch.set_default_dtype(earlier)
    return float((values_of(trainer.model) - expected).norm() / (start - expected).norm())


def cases(names):
    marks = {False: [pytest.mark.long], True: []}
    return [pytest.param(name, size, marks=marks[(name, size) in QUICK]) for name in names for size in (2, 3)]


@pytest.mark.parametrize("name, size", cases(name for name in PROGRAMS if not name.endswith("_as_shipped")))
def test_it_matches_the_plain_loop_with_default_settings(pools, tmp_path, name, size):
    assert max(pools[size].run(gap_to_plain_loop, name, tmp_path, time_limit=240)) <= PROGRAMS[name]().tolerance
    record = json.loads((tmp_path / "split_check.json").read_text())
    assert ("whole_batch" not in record) == (name in EXACT_WHEN_SPLIT)
    assert all(own["share"] > 0.9 for own in record.get("whole_batch", {}).values())


@pytest.mark.long
@pytest.mark.parametrize("name", [name for name in PROGRAMS if name.endswith("_as_shipped")])
def test_dropout_changes_neither_the_need_of_a_cure_nor_what_is_shared(pools, tmp_path, name):
    pools[2].run(gap_to_plain_loop, name, tmp_path, time_limit=240)
    record = json.loads((tmp_path / "split_check.json").read_text())
    assert ("whole_batch" not in record) == (name.removesuffix("_as_shipped") in EXACT_WHEN_SPLIT)
    assert all(own["share"] > 0.9 for own in record.get("whole_batch", {}).values())


def compiled_gap(name, folder):
    with without_code_generation():
        return gap_to_plain_loop(name, folder, compile=True)


@pytest.mark.long
@pytest.mark.parametrize("name", [name for name in PROGRAMS if not name.endswith("_as_shipped")])
def test_compile_changes_no_weight(pools, tmp_path, name):
    assert max(pools[2].run(compiled_gap, name, tmp_path, time_limit=240)) <= PROGRAMS[name]().tolerance

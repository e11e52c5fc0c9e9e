"""Cross-entropy and NLL give the result of one process as they are written."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.training.cases import Case, assert_close, assert_same, fit, rows

WEIGHT = torch.tensor([0.2, 1.0, 3.0, 0.0], dtype=torch.float64)


def ignoring(labels, is_ignored):
    return labels.masked_fill(is_ignored, -100)


LOSSES = {
    "plain": lambda logits, labels, index: F.cross_entropy(logits, labels),
    "class weights": lambda logits, labels, index: nn.CrossEntropyLoss(WEIGHT)(logits, labels),
    "ignored": lambda logits, labels, index: F.cross_entropy(logits, labels, ignore_index=1),
    "ignored later": lambda logits, labels, index: F.cross_entropy(logits, ignoring(labels, index == 17)),
    "a whole part ignored": lambda logits, labels, index: F.cross_entropy(logits, ignoring(labels, index % 7 < 4)),
    "a whole batch ignored": lambda logits, labels, index: F.cross_entropy(logits, ignoring(labels, index // 7 == 1)),
    "sum": lambda logits, labels, index: F.cross_entropy(logits / 4, labels, reduction="sum"),
    "nll": lambda logits, labels, index: F.nll_loss(logits.log_softmax(1), labels, WEIGHT + 1).mean(),
    "pixels": lambda logits, labels, index: F.cross_entropy(
        logits.view(-1, 2, 2, 1), torch.stack([labels % 2, ignoring(index % 2, labels < 2)], 1)[..., None]
    ),
    "chosen rows": lambda logits, labels, index: F.cross_entropy(logits[index % 7 > 2], labels[index % 7 > 2]),
    # These are means over the samples, and nothing may be inferred from the calls inside them.
    "each sample's": lambda logits, labels, index: (
        sum(F.cross_entropy(row[None], label[None], WEIGHT + 1) for row, label in zip(logits, labels, strict=True))
        / len(labels)
    ),
    "a sum over its length": lambda logits, labels, index: (
        F.cross_entropy(logits, labels, reduction="sum") / len(labels)
    ),
}


class Classified(Case):
    name, beside = "plain", False

    def loss(self, model, batch, step):
        logits = model(batch[0])
        terms = {"classes": LOSSES[self.name](logits, batch[1].argmax(1), batch[2])}
        return terms | ({"size": logits.square().mean()} if self.beside else {})

    def plain_loss(self, model, batch, step):
        return sum(self.loss(model, batch, step).values())


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize(
    "world_size, accumulation, beside", [(1, 2, False), (2, 1, False), (3, 1, True), (2, 2, True), (3, 3, False)]
)
def test_it_equals_the_plain_loop_with_no_alarm(pools, name, world_size, accumulation, beside):
    case = Classified(name=name, accumulation=accumulation, beside=beside, steps=6, samples=23)
    assert assert_same(pools[world_size], case) == []


class LanguageModel(Case):
    steps, samples, batch_size = 4, 14, 5

    def model(self):
        from transformers import GPT2Config, GPT2LMHeadModel

        dropouts = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
        sizes = {"vocab_size": 11, "n_positions": 8, "n_embd": 8, "n_layer": 1, "n_head": 2}
        return GPT2LMHeadModel(GPT2Config(**sizes, **dropouts, bos_token_id=0, eos_token_id=0))

    def dataset(self):
        tokens = (rows(self.samples, 8).tensors[0].abs() * 4).long().clamp(max=10)
        masks = [torch.arange(8) < 2 + 3 * number % 7 for number in range(self.samples)]
        return [
            {"input_ids": row * mask, "attention_mask": mask.long(), "labels": ignoring(row, ~mask)}
            for row, mask in zip(tokens, masks, strict=True)
        ]

    def loss(self, model, batch, step):
        return model(**batch).loss


@pytest.mark.parametrize("accumulation", [1, 2])
@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_a_hugging_face_loss_on_padded_text(pools, world_size, accumulation):
    case = LanguageModel(accumulation=accumulation, split_check="error")
    # The library computes its loss in float32.
    assert_close(pools[world_size].run(fit, case)[-1][0], case.expected(), 1e-7)


@pytest.mark.parametrize("settings", [{"recompute": "GPT2Block"}, {"micro_batch_size": 2}], ids=str)
def test_a_hugging_face_model_in_less_memory(pools, settings):
    case = LanguageModel(split_check="error", **settings)
    assert_close(pools[2].run(fit, case)[-1][0], case.expected(), 1e-7)


class WithLoss(nn.Linear):
    def forward(self, x, labels):
        return F.cross_entropy(super().forward(x), labels, ignore_index=1)


class Compiled(Case):
    steps, samples, batch_size = 2, 24, 12

    def build_model(self):
        model = WithLoss(4, 4).double()
        model.compile(backend="aot_eager")
        return model

    def loss(self, model, batch, step):
        return model(batch[0], batch[1].argmax(1))


def test_a_cross_entropy_that_a_compiled_graph_hides_is_named(pools):
    (warning,) = pools[2].run(fit, Compiled(split_check="warn"))[0][1]
    assert "the term loss is" in warning

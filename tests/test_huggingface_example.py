"""The language-model example against a plain loop, on a tiny random GPT-2."""

import math
import random
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional as F

transformers = pytest.importorskip("transformers")

from examples import finetune_language_model as example  # noqa: E402
from safedist import SafedistError  # noqa: E402
from tests.training.cases import collected_warnings  # noqa: E402

WORDS = ["<end>", *["the", "a", "ship", "sails", "sinks", "north", "south", "slowly", "and", "then"]]
EPOCHS, LR = 4, 0.01


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    from tokenizers import Tokenizer, models, pre_tokenizers

    folder = tmp_path_factory.mktemp("gpt2")
    tokenizer = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, unk_token="<end>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>").save_pretrained(folder)
    shape = {"vocab_size": len(WORDS), "n_positions": 32, "n_embd": 16, "n_layer": 2, "n_head": 2}
    no_dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    torch.manual_seed(0)
    config = transformers.GPT2Config(**shape, **no_dropout, bos_token_id=0, eos_token_id=0)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder)
    return folder


def run_example(argv):
    torch.set_default_dtype(torch.float64)
    try:
        # transformers calls .float() on the logits, which would round float64 ones.
        with mock.patch.object(torch.Tensor, "float", torch.Tensor.double):
            return example.main(argv)
    finally:
        torch.set_default_dtype(torch.float32)


def loss_per_token(model, lines):
    """Line by line, so that there is no padding to get wrong."""
    sequences = [torch.tensor([*map(WORDS.index, line.split()), 0]) for line in lines]
    total = sum(F.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="sum") for ids in sequences)
    return total / sum(len(ids) - 1 for ids in sequences)


def plain_loop(model_folder, lines):
    model = transformers.AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.float64)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LR)
    for step in range(EPOCHS):
        optimizer.param_groups[0]["lr"] = LR * (1 - step / EPOCHS)
        optimizer.zero_grad()
        loss_per_token(model, lines).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return model


# An update spans all 27 training lines, so the plain loop needs no knowledge of how they were shuffled.
@pytest.mark.parametrize(
    ("batch_size", "accumulation_steps", "shard"), [(27, 1, "none"), (13, 3, "none"), (13, 3, "model")]
)
def test_two_ranks_match_a_plain_loop(pools, model_folder, tmp_path, batch_size, accumulation_steps, shard):
    draw = random.Random(0)
    lines = [" ".join(draw.choices(WORDS[1:], k=draw.randint(1, 20))) for _ in range(30)]
    (tmp_path / "text.txt").write_text("\r\n\r\n".join(lines), encoding="utf-8-sig")
    options = {"model": model_folder, "out": tmp_path / "run", "epochs": EPOCHS, "lr": LR}
    options |= {"batch-size": batch_size, "accumulation-steps": accumulation_steps, "shard": shard}

    scores = pools[2].run(run_example, [str(tmp_path / "text.txt"), *(f"--{k}={v}" for k, v in options.items())])

    expected = plain_loop(model_folder, lines[:27])
    weights = load_file(tmp_path / "run" / "pretrained" / "model.safetensors")
    torch.testing.assert_close(weights, dict(expected.named_parameters()), rtol=0, atol=1e-9)
    assert (
        scores[0] == scores[1] == pytest.approx({"perplexity": math.exp(loss_per_token(expected, lines[27:]).item())})
    )


def warnings_of(argv):
    with collected_warnings() as messages:
        example.main(argv)
    return messages


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_split_check_is_silent(pools, model_folder, tmp_path, precision):
    draw = random.Random(0)
    lines = [" ".join(draw.choices(WORDS[1:], k=draw.randint(1, 20))) for _ in range(16)]
    (tmp_path / "text.txt").write_text("\n".join(lines))
    options = {"model": model_folder, "out": tmp_path / "run", "epochs": 1, "precision": precision}
    argv = [str(tmp_path / "text.txt"), "--split-check=error", *(f"--{k}={v}" for k, v in options.items())]
    assert pools[2].run(warnings_of, argv) == [[], []]


def test_every_token_of_a_long_line_is_predicted_once(model_folder, tmp_path):
    (tmp_path / "text.txt").write_text(" ".join(WORDS[1:8]))
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_folder)
    passages = example.read_passages(tmp_path / "text.txt", tokenizer, max_tokens=4)
    assert [passage["input_ids"] for passage in passages] == [[1, 2, 3, 4], [4, 5, 6, 7], [7, 0]]


@pytest.mark.parametrize("content", [b"", b"\xff\xfe\x00"], ids=["empty", "not-utf-8"])
def test_an_unusable_text_file_is_named(model_folder, tmp_path, content):
    (tmp_path / "text.txt").write_bytes(content)
    with pytest.raises(SafedistError, match=r"text\.txt"):
        example.read_passages(tmp_path / "text.txt", transformers.AutoTokenizer.from_pretrained(model_folder), 8)

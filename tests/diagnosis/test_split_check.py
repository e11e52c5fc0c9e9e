"""A loss, buffer or loader that depends on the split is named, and a sound program gets no alarm."""

import json

import pytest
import torch

from safedist import SafedistError
from tests.diagnosis.programs import FAULTY, OTHERS, SOUND, Program, loader_of, other_classes, single_precision
from tests.training.cases import Case, assert_close, collected_warnings, fit


def train(table, name, is_single=False, **settings):
    """The weights, and the warnings or the error."""
    program = {"faulty": FAULTY, "sound": SOUND, "others": OTHERS}[table][name]
    program, settings = program[0] if table == "faulty" else program, {"split_check": "warn"} | settings
    with collected_warnings() as messages:
        trainer = (single_precision(program) if is_single else program)(**settings).trainer()
        try:
            trainer.fit()
        except SafedistError as error:
            return None, [f"error: {error}"]
    return trainer.model.state_dict(), messages


@pytest.mark.parametrize("name", FAULTY)
def test_a_fault_is_named_once(ranks, name):
    (report,) = ranks.run(train, "faulty", name)[0][1]
    assert report.startswith("the split check found")
    for words in FAULTY[name][1]:
        assert words in report
    assert "the term main" not in report or "extra" not in " ".join(FAULTY[name][1])


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", ["dice", "balancing", "a queue", "under dropout", "TorchScript"])
def test_a_fault_is_named_in_single_and_half_precision(pools, name, precision):
    (report,) = pools[2].run(train, "faulty", name, True, precision=precision)[0][1]
    assert FAULTY[name][1][0] in report


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_program_gets_no_alarm_and_the_check_leaves_no_trace(ranks, name):
    checked, unchecked = (ranks.run(train, "sound", name, split_check=check) for check in ("error", "off"))
    for (state, messages), (expected, _) in zip(checked, unchecked, strict=True):
        assert messages == []
        assert_close(state, expected, 0)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("name", ["attention and dropout", "batch norm", "noise_prediction", "gathered"])
def test_rounding_raises_no_alarm(pools, name, precision):
    assert pools[3].run(train, "sound", name, True, precision=precision, split_check="error")[0][1] == []


@pytest.mark.parametrize("name", ["a codebook", "GradNorm", "mixup"])
def test_a_finding_leaves_no_trace_either(pools, name):
    checked, unchecked = (pools[2].run(train, "faulty", name, split_check=check)[1][0] for check in ("warn", "off"))
    assert_close(checked, unchecked, 0)


def test_local_batch_norm_is_the_users_choice_and_hides_nothing(pools):
    assert pools[2].run(train, "sound", "batch norm", batch_norm="local")[0][1] == []


def test_with_many_ranks_two_parts_are_compared(pools):
    assert "on 2 ranks" in pools[4].run(train, "faulty", "dice")[0][1][0]
    assert pools[4].run(train, "sound", "gathered", split_check="error")[0][1] == []


def test_one_report_lists_every_finding_and_is_kept(pools, tmp_path):
    (report,) = pools[2].run(train, "others", "several", output_dir=tmp_path)[0][1]
    findings = json.loads((tmp_path / "split_check.json").read_text())["findings"]
    assert [(finding["kind"], finding["name"]) for finding in findings] == [("term", "extra"), ("buffer", "1.keys")]
    assert all(finding["message"] in report for finding in findings)
    assert json.loads((tmp_path / "warnings.json").read_text()) == [report]


def test_the_size_of_the_difference_is_that_of_arithmetic(pools, tmp_path):
    pools[3].run(train, "faulty", "summed", output_dir=tmp_path)
    (finding,) = json.loads((tmp_path / "split_check.json").read_text())["findings"]
    # Each of three ranks has its sum weighted by a third.
    assert finding["difference"] == pytest.approx(2 / 3)


def test_error_stops_every_rank_before_the_first_update(pools, tmp_path):
    for _, (message,) in pools[2].run(train, "faulty", "dice", split_check="error", output_dir=tmp_path):
        assert message.startswith("error: the split check found")
        assert "at step 0" in message


@pytest.mark.parametrize(
    "table, name, words",
    [
        ("sound", "numpy_noise", "the term extra depends on the split: it draws for each sample from NumPy"),
    ],
)
def test_where_it_cannot_tell_it_says_so(pools, tmp_path, table, name, words):
    pools[2].run(train, table, name, output_dir=tmp_path, split_check="error")
    assert words in " ".join(json.loads((tmp_path / "split_check.json").read_text())["cannot_tell"])


@pytest.mark.parametrize(
    "name, words",
    [("a dropped part", "one that drops bad samples may be left with none"), ("squeeze", "had one sample")],
)
def test_an_error_that_one_process_never_meets_says_why(pools, name, words):
    with pytest.raises(AssertionError, match=words):
        pools[2].run(fit_or_fail, name)


def fit_or_fail(name):
    OTHERS[name](split_check="warn").trainer().fit()


def check(name):
    return FAULTY[name][0](split_check="error").trainer().check().as_dict()["findings"]


def test_check_lists_the_same_findings(pools):
    (finding,) = pools[2].run(check, "dice")[0]
    assert (finding["kind"], finding["term"]) == ("depends on the split", "extra")


def other_validation_classes():
    case = Program(split_check="error")
    trainer = case.trainer(val_loader=loader_of(other_classes)(case))
    with torch.no_grad():
        return [finding.message for finding in trainer.check().findings]


def test_a_validation_set_that_differs_between_ranks_is_named(pools):
    (message,) = pools[2].run(other_validation_classes)[0]
    assert message.startswith("val_loader: 12 of 12 samples")


class OneLabel(torch.utils.data.Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.full((4,), index / 8).double(), torch.ones(4).double(), torch.tensor(index).expand(1)


class Expanded(Case):
    steps = 1

    def dataset(self):
        return OneLabel()


def test_it_can_compare_samples_with_a_stride_of_zero(pools, tmp_path):
    pools[2].run(fit, Expanded(output_dir=tmp_path, split_check="error"))
    assert json.loads((tmp_path / "split_check.json").read_text()) == {"findings": [], "cannot_tell": []}

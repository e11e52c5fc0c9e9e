import pytest
import torch

from safedist.tasks.schedules import warmup_then_decay


def rates(steps, **options):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
    scheduler = warmup_then_decay(optimizer, steps, **options)
    seen = []
    for _ in range(steps + 1):
        seen.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    return seen


def test_warm_up_rises_from_a_tenth_and_steps_divide_by_ten():
    expected = [0.1, 0.4, 0.7, 1, 0.1, 0.1, 0.01, 0.01, 0.01]
    assert rates(8, decay="steps", warmup_steps=3, milestones=[0.5, 0.75]) == pytest.approx(expected)


def test_cosine_starts_after_the_hold_and_ends_at_the_final_share():
    assert rates(6, hold=0.5, final=0.2) == pytest.approx([1, 1, 1, 1, 0.8, 0.4, 0.2])


def test_polynomial_decay_follows_its_power():
    assert rates(4, decay="polynomial", power=2) == pytest.approx([1, 9 / 16, 4 / 16, 1 / 16, 0])

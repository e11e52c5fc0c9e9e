"""Which metric gives a key of the evaluation, and whether a higher score is better there."""

from collections.abc import Iterator
from typing import Any

from torch import nn


def members(metrics: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each metric that is computed by itself. A collection stands for its members."""
    for name, metric in metrics.items():
        if isinstance(metric, nn.ModuleDict):
            yield from members(metric, f"{prefix}{name}/")
        else:
            yield f"{prefix}{name}", metric


def sources_of(key: str, metrics: Any) -> Iterator[tuple[Any, str]]:
    """Yields each metric that may give the key, with the key as its `compute` would name it. The likeliest is first."""
    # "ema" and the name of a set may come before the metric's own part.
    words = key.split("/")
    tails = ["/".join(words[start:]) for start in range(len(words))]
    for tail in tails:
        for name, metric in members(metrics):
            if f"{tail}/".startswith(f"{name}/"):
                yield metric, tail[len(name) + 1 :]
    for _, metric in members(metrics):
        if getattr(metric, "bare_keys", False):
            yield from ((metric, tail) for tail in tails)


def mode_of(key: str, metrics: Any) -> str | None:
    """A metric whose keys differ in their direction says so through a method `higher_is_better_for(key)`."""
    sources = list(sources_of(key, metrics))
    named = [source for source in sources[:1] if not getattr(source[0], "bare_keys", False)]
    answers = [(hasattr(metric, "higher_is_better_for"), _answer(metric, own)) for metric, own in named or sources]
    # Before the first evaluation it is not known which of several metrics with bare keys has this one.
    known = {answer for knows_keys, answer in answers if knows_keys} - {None}
    directions = known or {answer for knows_keys, answer in answers if not knows_keys}
    return {True: "max", False: "min", None: None}[directions.pop()] if len(directions) == 1 else None


def _answer(metric: Any, key: str) -> bool | None:
    return getattr(metric, "higher_is_better_for", lambda _: metric.higher_is_better)(key)

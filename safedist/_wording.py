"""Phrases that many messages share."""

import difflib
import re
import textwrap
from collections.abc import Hashable, Iterable, Sequence
from itertools import groupby
from typing import TypeVar

Value = TypeVar("Value", bound=Hashable)
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """The text with control characters spelt out, so that a name cannot steer a terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def listing(names: Iterable[object], most: int = 8) -> str:
    words = [str(name) for name in names]
    if len(words) > most:
        return f"{', '.join(words[:most])} and {len(words) - most} more"
    return f"{', '.join(words[:-1])} and {words[-1]}" if len(words) > 1 else "".join(words)


def brief(error: BaseException) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:500]}"


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    """`0:07`, `12:30` or `26:00:00`."""
    minutes, rest = divmod(round(max(seconds, 0)), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{rest:02}" if minutes >= 60 else f"{minutes}:{rest:02}"


def name_ranks(ranks: Iterable[int]) -> str:
    """`rank 1`, `ranks 0 and 2` or `ranks 0-63`."""
    ordered = sorted(ranks)
    spans = []
    for _, pairs in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        run = [str(rank) for _, rank in pairs]
        spans += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else run
    return f"rank{'s' * (len(ordered) > 1)} {listing(spans, most=16)}"


def by_ranks(values: Sequence[Value]) -> list[tuple[str, Value]]:
    """Each distinct value of a list with one for each rank, beside the ranks that have it."""
    holders: dict[Value, list[int]] = {}
    for rank, value in enumerate(values):
        holders.setdefault(value, []).append(rank)
    return [(name_ranks(ranks), value) for value, ranks in holders.items()]


def table_by_ranks(texts: Sequence[str]) -> str:
    return "\n".join(textwrap.indent(f"{ranks}: {text}", "  ") for ranks, text in by_ranks(texts))


def suggestion(word: str, choices: Iterable[str]) -> str:
    options = list(choices)
    if nearest := difflib.get_close_matches(word, options, n=1):
        return f"Did you mean {nearest[0]}?"
    return f"The choices are {listing(options, most=24)}." if options else "There is nothing to choose from."

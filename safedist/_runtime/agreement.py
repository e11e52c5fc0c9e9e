"""Checking that all ranks have built the same thing."""

from collections.abc import Hashable, Mapping

from safedist._runtime.communication import gather_objects, is_equal_everywhere, tag_of
from safedist._wording import by_ranks
from safedist.errors import SafedistError

_MOST_LINES = 6


def require_agreement(subject: str, facts: Mapping[str, Hashable], cure: str) -> None:
    """Raises on every rank, with the facts that differ. The facts travel only then."""
    if is_equal_everywhere(subject, tag_of(repr(sorted(facts.items())))):
        return
    views = gather_objects(subject, dict(facts))
    lines = []
    for name in dict.fromkeys(name for view in views for name in view):
        values = by_ranks([view.get(name, "absent") for view in views])
        if len(values) > 1:
            lines.append(f"  {name}: " + "; ".join(f"{value} on {ranks}" for ranks, value in values))
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES:] = [f"  and {len(lines) - _MOST_LINES} more"]
    if lines:
        raise SafedistError("\n".join([f"the ranks disagree on {subject}.", *lines, cure]))

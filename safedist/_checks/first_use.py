"""A model may install hooks on its first call, and note that where no rehearsal can undo it."""

from collections.abc import Callable, Iterable
from typing import TypeVar

from safedist._compat import HOOK_TABLES, gradient_hooks
from safedist._runtime.communication import AbandonedError, gather_objects
from safedist._runtime.failures import PeerLostError, is_out_of_memory
from safedist._step.window import Window
from safedist._wording import listing
from safedist.errors import SafedistError

T = TypeVar("T")


def keeping_hooks(window: Window, rehearse: Callable[[], T]) -> T:
    """Rehearses. If that has installed hooks, which are then taken off, a second rehearsal must install them too."""
    result, hooked = _watched(window, rehearse)
    if hooked:
        try:
            hooked -= _watched(window, rehearse)[1]
        except Exception as error:
            if isinstance(error, AbandonedError | PeerLostError) or is_out_of_memory(error):
                raise
            raise _refusal(hooked) from error
        if hooked:
            raise _refusal(hooked)
    return result


def _watched(window: Window, rehearse: Callable[[], T]) -> tuple[T, set[str]]:
    """Also names the modules whose hooks have changed on any rank."""
    known = window.program.side_effects
    earlier, result, names = known.get(window.optimizer), rehearse(), []
    if (effects := known.get(window.optimizer)) is not earlier:
        changed = set(map(id, effects.changed)) if effects else set()
        for name, module in window.program.named_modules():
            tables = [table for parameter in module.parameters(recurse=False) for table in gradient_hooks(parameter)]
            if not changed.isdisjoint(map(id, [*tables, *map(vars(module).get, HOOK_TABLES)])):
                names.append(name or "the model")
    return result, {name for own in gather_objects("the hooks of a rehearsal", names) for name in own}


def _refusal(names: Iterable[str]) -> SafedistError:
    return SafedistError(
        f"the first pass installs hooks on {listing(sorted(names), most=3)}, and does so only once in a process. A "
        "rehearsal has removed them, so training would go on without them.\nRun one batch through the model before "
        "you build the trainer."
    )

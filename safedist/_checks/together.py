"""Trying something on all ranks, so that all learn of a failure on any."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from safedist._data.whole import CollateError
from safedist._runtime.communication import AbandonedError, gather_objects, giving_up_together
from safedist._runtime.failures import PeerLostError, is_out_of_memory
from safedist._wording import brief
from safedist.errors import SafedistError


class CannotTellError(Exception):
    """A check could not finish. It is raised on every rank, with the reason."""

    def __init__(self, reason: str, *, is_refusal: bool = False, is_out_of_memory: bool = False) -> None:
        super().__init__(reason)
        self.is_refusal, self.is_out_of_memory = is_refusal, is_out_of_memory

    @property
    def may_follow_split(self) -> bool:
        """Says whether the program itself has failed, which it may not do on the whole batch."""
        return not (self.is_refusal or self.is_out_of_memory)

    def original(self) -> BaseException:
        """Returns what this rank would have raised outside a check."""
        cause = self.__cause__
        is_own = cause is not None and not isinstance(cause, AbandonedError)
        return cause if cause and is_own else PeerLostError(f"another rank failed: {self}")


@contextmanager
def failing_together(*, is_guarded: bool = False) -> Iterator[None]:
    """`is_guarded` says that the code inside already makes all ranks leave together."""
    try:
        with nullcontext() if is_guarded else giving_up_together():
            yield
    except Exception as error:
        is_own = not isinstance(error, AbandonedError | PeerLostError)
        is_refusal = isinstance(error, SafedistError) and not isinstance(error, CollateError)
        reason = f"it raised {brief(error)}"
        everyones = gather_objects("a failure", (reason, is_refusal, is_out_of_memory(error)) if is_own else None)
        failures = list(filter(None, everyones)) or [("the ranks took different collectives", True, False)]
        reasons, refusals, lacks = zip(*failures, strict=True)
        raise CannotTellError(reasons[0], is_refusal=any(refusals), is_out_of_memory=any(lacks)) from error

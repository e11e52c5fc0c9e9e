"""The earlier names of what is now in `reach`, `randomness` and `saved_state`."""

from safedist._runtime.randomness import set_state, state_of
from safedist._runtime.reach import LONGEST_TO_OPEN, captured_by, generators_among, reachable
from safedist._runtime.saved_state import SavedState, is_writable

Holdings = SavedState
__all__ = ["LONGEST_TO_OPEN", "captured_by", "generators_among", "is_writable", "reachable", "set_state", "state_of"]

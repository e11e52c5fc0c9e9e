"""The numbers that one update hands to the next: the loss's scale, and how many were skipped."""

from dataclasses import dataclass

# The values of torch.amp.GradScaler, which cannot learn of an overflow that only another rank's loss had.
_FIRST_FP16_SCALE = 2.0**16
_UPDATES_BEFORE_GROWTH = 2000


@dataclass
class Scaler:
    expected_count: float = 1.0
    """What a sole `Mean` is divided by until its true count is known, so that half precision stays in range."""
    fp16_scale: float = _FIRST_FP16_SCALE
    updates_at_this_scale: int = 0
    skipped_in_a_row: int = 0

    def adapt_scale(self, overflowed: bool) -> None:
        self.updates_at_this_scale += 1
        if overflowed or self.updates_at_this_scale == _UPDATES_BEFORE_GROWTH:
            self.fp16_scale *= 0.5 if overflowed else 2.0
            self.updates_at_this_scale = 0

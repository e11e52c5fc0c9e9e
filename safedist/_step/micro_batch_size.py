"""The size of micro-batches, which `micro_batch_size="auto"` shrinks until an update fits."""


class MicroBatchSize:
    """The most samples that go through the loss at once."""

    def __init__(self, setting: int | str | None) -> None:
        self.samples = setting if isinstance(setting, int) else None
        self._is_automatic, self._news = setting == "auto", ""

    def shrink(self, samples: int, cause: str) -> None:
        self.samples, self._news = samples, self._news or cause

    def take_news(self) -> str:
        news, self._news = self._news, ""
        return news

    def state_dict(self) -> int | None:
        return self.samples if self._is_automatic else None

    def load_state_dict(self, state: int | None) -> None:
        if self._is_automatic:
            self.samples = state

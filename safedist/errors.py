"""The error and the warning that safedist raises."""


class SafedistError(RuntimeError):
    """A fault that safedist can name: what happened, where, and what to change."""


class SafedistWarning(UserWarning):
    """Something that is probably a mistake, but does not stop the run."""

"""Finding the code that a `_target_` names."""

import pkgutil
import re
from collections.abc import Callable
from importlib import import_module
from typing import Any

from safedist._wording import suggestion
from safedist.errors import SafedistError


def locate(name: Any, key: str) -> Callable[..., Any]:
    if not isinstance(name, str) or not re.fullmatch(r"\w+([.:]\w+)+", name):
        raise SafedistError(f"{key} must name a module and its class or function, like torch.optim.SGD, not {name!r}.")
    parts = re.split(r"[.:]", name)
    found: Any = None
    for depth, part in enumerate(parts):
        holder = ".".join(parts[:depth])
        if depth and hasattr(found, part):
            found = getattr(found, part)
            continue
        module = ".".join(parts[: depth + 1])
        try:
            found = import_module(module)
        except ModuleNotFoundError as error:
            if error.name not in (module, holder):
                raise SafedistError(f"{key}: {module} imports {error.name}, which is not installed.") from None
            if not depth:
                raise SafedistError(
                    f"{key}: there is no module {part}. Install it, or put it beside the recipe."
                ) from None
            inner = [found_module.name for found_module in pkgutil.iter_modules(getattr(found, "__path__", []))]
            public = [attribute for attribute in [*dir(found), *inner] if not attribute.startswith("_")]
            in_other_case = [one for one in public if one.lower() == part.lower() and callable(getattr(found, one, 0))]
            hint = suggestion(in_other_case[0] if in_other_case else part, public)
            raise SafedistError(f"{key}: {holder} has no {part}. {hint}") from None
    if not callable(found):
        raise SafedistError(f"{key}: {name} is not a class or a function.")
    return found

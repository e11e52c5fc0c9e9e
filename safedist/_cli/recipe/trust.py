"""Which code a run folder may name. It may be a stranger's, and a recipe calls whatever it names."""

import inspect
import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from safedist._cli.recipe.tree import TARGET, Key, dotted
from safedist.errors import SafedistError

# The classes of these packages only build parts of a model or a run. None runs what its arguments say.
_PACKAGES = (
    "safedist.tasks.",
    "torch.nn.",
    "torch.optim.",
    "torchmetrics.",
    "torchvision.models.",
    "torchvision.transforms.",
)
_FUNCTIONS = re.compile(r"(safedist\.tasks\.\w+|torchvision\.models(\.\w+)?)\.\w+|timm\.create_model")
# These fetch a model by its name, and may run the code that comes with it.
_FETCHING = ("torchmetrics.text.bert", "torchmetrics.text.infolm", "torchmetrics.multimodal")


@dataclass(frozen=True)
class Distrust:
    """Lets the recipe of `run` name our tasks, torch's building blocks, the working folder's modules and `known`."""

    run: Path
    known: frozenset[str]
    cure: str
    is_whole: bool = True
    """False on a resume, where most of the recipe is the user's own."""

    def locate(self, name: Any, key: Key, locate: Callable[[Any, Key], Any]) -> Any:
        """Importing runs code too, so the name is judged first, and then what it leads to."""
        if not isinstance(name, str) or name in self.known:
            self._open_working_folder()
            return locate(name, key)
        path = name.replace(":", ".")
        if path.startswith(_PACKAGES) or path == "timm.create_model":
            if "._" not in path and _builds_a_part(path, found := locate(name, key)):
                return found
        elif "__" not in path and self._is_users(path):
            self._open_working_folder()
            found = locate(name, key)
            # A module's imports are its attributes too, as in my_project.os.system.
            if self._is_users(getattr(found, "__module__", None) or "") or _is_part(found):
                return found
        raise SafedistError(
            f"{self.run} would run {name} ({dotted((*key, TARGET))}), which is neither a part of safedist or torch nor "
            f"in the working folder.\n{self.cure}"
        )

    def _is_users(self, module: str) -> bool:
        """Whether it is in the working folder. A package that holds the run folder may have come with it."""
        package = module.partition(".")[0]
        spec = PathFinder.find_spec(package, [os.getcwd()]) if package else None
        # A module of that name from elsewhere may have been imported already.
        imported = getattr(sys.modules.get(package), "__file__", None) or ""
        if spec is None or package in sys.stdlib_module_names or "site-packages" in imported:
            return False
        places = [Path(place).resolve() for place in spec.submodule_search_locations or [str(spec.origin)]]
        return not any(place.is_relative_to(self.run) or self.run.is_relative_to(place) for place in places)

    def _open_working_folder(self) -> None:
        if os.getcwd() not in sys.path and not Path.cwd().is_relative_to(self.run):
            sys.path.insert(0, os.getcwd())


def _is_part(found: Any) -> bool:
    return inspect.isclass(found) and _is_in_packages(found)


def _is_in_packages(found: Any) -> bool:
    home = f"{getattr(found, '__module__', '')}."
    return home.startswith(_PACKAGES) and not home.startswith(_FETCHING)


def _builds_a_part(path: str, found: Any) -> bool:
    return (
        _is_part(found) or path == "timm.create_model" or (bool(_FUNCTIONS.fullmatch(path)) and _is_in_packages(found))
    )

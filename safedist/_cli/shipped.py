"""The recipes that come with safedist."""

from functools import cache
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]


@cache
def shipped_recipes() -> dict[str, Path]:
    """Each recipe's file by its name, such as `reid/small`."""
    # A wheel holds them inside the package, and a checkout beside it.
    folder = _PACKAGE / "_recipes" if (_PACKAGE / "_recipes").is_dir() else _PACKAGE.parent / "recipes"
    return {path.relative_to(folder).with_suffix("").as_posix(): path for path in sorted(folder.rglob("*.yaml"))}


def description(recipe: Path) -> str:
    return recipe.read_text(encoding="utf-8").partition("\n")[0].removeprefix("# ")

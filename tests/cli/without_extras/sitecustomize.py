"""Hides two packages that only the tests need from the commands that they start, as in a user's installation.

torchmetrics imports both wherever it finds them, which costs every new rank over a second.
"""

import sys
from importlib.machinery import PathFinder

HIDDEN = ("scipy", "transformers")


class WithoutExtras(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if name in HIDDEN else super().find_spec(name, path, target)

    @staticmethod
    def find_distributions(*args, **kwargs):
        if args and args[0].name in HIDDEN:
            return iter(())
        return PathFinder.find_distributions(*args, **kwargs)


sys.meta_path[sys.meta_path.index(PathFinder)] = WithoutExtras

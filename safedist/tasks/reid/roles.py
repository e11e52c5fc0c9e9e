"""What a folder or list is for, by its name: training, queries or the gallery."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from safedist import SafedistError
from safedist.tasks._folders.inventory import Inventory
from safedist.tasks._folders.lists import (
    GALLERY_WORDS,
    QUERY_WORDS,
)
from safedist.tasks._folders.names import HELD_OUT, below_common_folder, is_split_word, kind_of, terms, words
from safedist.tasks._folders.notes import some

KEYS = ("data.train_split", "data.query_split", "data.gallery_split")
_FILLERS = frozenset(
    {"set", "image", "images", "img", "imgs", "bounding", "box", "bbox", "list", "data", "name", "split"}
)
Names = tuple[str | None, str | None, str | None]


class Role(NamedTuple):
    kind: str | None
    side: str | None


def role_of(name: str) -> Role:
    own = set(terms(name))
    return Role(kind_of(name), "query" if own & QUERY_WORDS else "gallery" if own & GALLERY_WORDS else None)


def roles_of_folders(folders: Iterable[str]) -> dict[str, tuple[str, Role]]:
    """For each folder of images, the folder of its split and what that is for."""
    homes, below = {}, below_common_folder(folders)
    for folder, parts in below.items():
        end, role = 0, Role(None, None)
        for index, own in enumerate(map(role_of, parts), start=1):
            if (own.kind and not role.kind) or (own.side and not role.side):
                end, role = index, Role(role.kind or own.kind, role.side or own.side)
        whole = folder.split("/")
        homes[folder] = "/".join(whole[: len(whole) - len(parts) + end]), role
    # Among many identities, a few may be called `train` or `Val Smith`.
    with_role = {home for home, role in homes.values() if any(role)}
    others = {parts[0] for folder, parts in below.items() if parts and not any(homes[folder][1])}
    if len(others) > 4 * len(with_role) + 4:
        return {
            folder: (folder.removesuffix("/".join(parts)).rstrip("/"), Role(None, None))
            for folder, parts in below.items()
        }
    return homes


def names_splits(folders: Iterable[str]) -> bool:
    """One folder called `train` or `test` may be an identity's."""
    return len({role for _, role in roles_of_folders(folders).values() if any(role)}) > 1


def choose_parts(inventory: Inventory, roles: dict[str, Role], names: Names) -> list[str | None]:
    """The names of the training, query and gallery parts."""

    def having(kinds: Iterable[str | None], side: str | None) -> list[str]:
        by_kind = ([name for name, role in roles.items() if role == (kind, side)] for kind in kinds)
        return next(filter(None, by_kind), [])

    scored = [kind for kind in ("val", "eval", None, "test") if having([kind], "query")]
    query = having(scored, "query")
    if query:
        gallery = having([scored[0], None, "test"], "gallery") or having([scored[0] or "test", "test"], None)
    else:
        gallery = having(HELD_OUT, None) or having([*HELD_OUT, None], "gallery")
    chosen: list[str | None] = []
    for key, name, found in zip(KEYS, names, (having(("train", "trainval"), None), query, gallery), strict=True):
        if name:
            found = [name] if name in roles else [one for one in roles if set(words(name)) <= set(words(one))]
            if not found:
                raise SafedistError(f"{key}: no folder or list is named {name!r}. There are: {some(roles, 10)}.")
        found = [one for one in found if _is_plain(one)] or found
        if len(found) > 1:
            raise SafedistError(
                f"data.root: {inventory.root} holds several sets or splits, such as {some(found)}. "
                f"Give the folder of one set, or name one split, as in {key}={found[0]}."
            )
        chosen.append(found[0] if found else None)
    return chosen


def _is_plain(name: str) -> bool:
    """`train` is meant sooner than `train_all`, and `query` than `multi-query`."""
    own = terms(re.sub(r"\.\w+$", "", name.rpartition("/")[2]))
    return all(is_split_word(term) or term in _FILLERS | QUERY_WORDS | GALLERY_WORDS for term in own)

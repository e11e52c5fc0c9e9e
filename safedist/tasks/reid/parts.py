"""The training, query and gallery images of a set, from the names of its folders or lists."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from safedist import SafedistError
from safedist.tasks._folders.inventory import LIST_SUFFIXES, Inventory
from safedist.tasks._folders.lists import Listing, find_listings
from safedist.tasks._folders.names import terms
from safedist.tasks._folders.notes import some
from safedist.tasks._folders.splits import NOT_LISTS
from safedist.tasks.reid.identities import Naming, Seen, clearly_named, identify, plain
from safedist.tasks.reid.lists import has_identities, lists_images, read_list
from safedist.tasks.reid.roles import KEYS, Names, Role, choose_parts, names_splits, role_of, roles_of_folders

Homes = dict[str, tuple[str, Role]]


class Parts(NamedTuple):
    """Without a `query`, the queries are drawn from the `gallery`. Without either, identities are held out."""

    train: list[Seen]
    query: list[Seen]
    gallery: list[Seen]


def split_lists(inventory: Inventory) -> dict[str, Listing]:
    """The lists that are named for training and for validation, if there are both."""
    named = [
        one for one in find_listings(inventory) if any(role_of(one.name)) and NOT_LISTS.isdisjoint(terms(one.name))
    ]
    return _by_name(inventory, named) if len({role_of(listing.name) for listing in named}) > 1 else {}


def _by_name(inventory: Inventory, listings: list[Listing]) -> dict[str, Listing]:
    return {inventory.name_of(one.path) + (f" ({one.name})" if one.part else ""): one for one in listings}


def find_parts(inventory: Inventory, names: Names, naming: Naming) -> Parts:
    homes = roles_of_folders(dict.fromkeys(map(inventory.folder_of, inventory.images)))
    listings = [listing for listing in find_listings(inventory) if lists_images(inventory, listing)]
    names_a_list = any(name and name.lower().endswith(LIST_SUFFIXES) for name in names)
    if names_a_list or _lists_know_more(inventory, listings, homes, naming):
        return _from_lists(inventory, listings, homes, names, naming)
    return _from_folders(inventory, homes, names, naming)


def _lists_know_more(inventory: Inventory, listings: list[Listing], homes: Homes, naming: Naming) -> bool:
    """Many sets have lists that only repeat their folders, with other columns than an identity."""
    roles = {role_of(listing.name) for listing in listings}
    has_query = any(role.side == "query" for _, role in homes.values())
    if has_query and (naming.pattern or clearly_named(inventory.images) or not any(role.side for role in roles)):
        return False
    if len(listings) == 1:
        return has_identities(listings[0]) and not (names_splits(homes) and clearly_named(inventory.images))
    return any(role.kind in ("train", "trainval") for role in roles)


def _from_folders(inventory: Inventory, homes: Homes, names: Names, naming: Naming) -> Parts:
    by_home: dict[str, list[Path]] = defaultdict(list)
    for image in inventory.images:
        by_home[homes[inventory.folder_of(image)][0]].append(image)
    roles = {home: role for home, role in homes.values() if any(role)}
    if not roles and not any(names):
        (home,) = by_home
        seen = identify(inventory, inventory.images, [home] * len(inventory.images), naming)
        return _by_listed_identities(inventory, seen)

    for name in filter(None, names):
        if below := [image for image in inventory.images if inventory.name_of(image).startswith(f"{name}/")]:
            by_home[name], roles[name] = below, roles.get(name, Role(None, None))
    chosen = choose_parts(inventory, roles, names)
    if chosen[0] is None or (chosen[1] and not chosen[2]):
        missing = "gallery" if chosen[0] else "training"
        raise SafedistError(
            f"data.root: {inventory.root} has {some(roles)}, but no {missing} folder. "
            f"Add one, or name it with {KEYS[2 if chosen[0] else 0]}."
        )
    if not chosen[2] and not names[0] and (others := [folder for folder, (_, role) in homes.items() if not any(role)]):
        raise SafedistError(
            f"data.root: {inventory.root} has {chosen[0]}, and {some(others)}, which is not the name of a split. "
            f"Name the images to score with {KEYS[2]}, or set {KEYS[0]}={chosen[0]} to leave them out."
        )

    def read(*used: str | None) -> list[list[Seen]]:
        """Together, so that an identity has one name in both the query and the gallery."""
        images = [image for home in used if home for image in by_home[home]]
        own_homes = [home for home in used if home for _ in by_home[home]]
        seen = iter(identify(inventory, images, own_homes, naming) if images else ())
        return [[next(seen) for _ in by_home[home]] if home else [] for home in used]

    (train,) = read(chosen[0])
    val = [home for home, role in roles.items() if role == ("val", None)]
    # A validation folder of new identities comes before a test's query and gallery. One of known identities is no test.
    is_tested = chosen[1] and roles[chosen[1]].kind == "test"
    if len(val) == 1 and not any(names[1:]) and (chosen[2] == val[0] or is_tested):
        tests = choose_parts(inventory, {home: role for home, role in roles.items() if home != val[0]}, names)
        is_known = {one.identity for one in read(val[0])[0]} <= {one.identity for one in train}
        chosen = tests if is_known and tests[2] else [chosen[0], None, val[0]]
    inventory.notes.split = _describe(chosen)
    return Parts(train, *read(*chosen[1:]))


def _by_listed_identities(inventory: Inventory, seen: list[Seen]) -> Parts:
    """A set's lists may name whole identities, and not images."""
    if not (lists := split_lists(inventory)):
        return Parts(seen, [], [])
    train, _, val = choose_parts(
        inventory, {name: role_of(one.name) for name, one in lists.items()}, (None, None, None)
    )
    parts = []
    for name in (train, val):
        rows = [[line, *lists[name].cells(line)] for _, line in lists[name].lines] if name else []
        listed = {plain(cell) for row in rows for cell in row}
        parts.append([one for one in seen if one.identity in listed])
    if not all(parts):
        raise SafedistError(
            f"data.root: {some(lists)} in {inventory.root} look like the lists of a split, but name none of its images "
            "or identities. Put an image or an identity on each line, or move them away."
        )
    inventory.notes.split = _describe([train, None, val])
    return Parts(parts[0], [], parts[1])


def _describe(chosen: list[str | None]) -> str:
    train, query, gallery = chosen
    if query:
        return f"{train} for training, {query} as queries, {gallery} as the gallery"
    return f"{train} for training, and queries drawn from {gallery}"


def _from_lists(inventory: Inventory, listings: list[Listing], homes: Homes, names: Names, naming: Naming) -> Parts:
    by_name = _by_name(inventory, listings)
    for name in filter(None, names):
        if (inventory.root / name).is_file():
            by_name[name] = Listing(inventory.root / name, Path(name).stem)
    roles = {name: role_of(listing.name) for name, listing in by_name.items()}
    train, query, gallery = choose_parts(inventory, roles, names) if len(by_name) > 1 else (*by_name, None, None)
    if train is None or (query and not gallery):
        raise SafedistError(
            f"data.root: {inventory.root} has the lists {some(by_name)}. Say which is which with {some(KEYS)}."
        )
    # A competition's test list keeps the identities back.
    if gallery and not query and has_identities(by_name[train]) and not has_identities(by_name[gallery]):
        gallery = None
    parts = [read_list(inventory, by_name[name], naming) if name else [] for name in (train, query, gallery)]
    inventory.notes.layout = "lists of images with their identities"
    inventory.notes.split = _describe([train, query, gallery])
    if naming.pattern or any(one.identity is None for part in parts for one in part):
        paths = [one.path for part in parts for one in part]
        own_homes = [homes.get(inventory.folder_of(path), ("",))[0] for path in paths]
        found = iter(identify(inventory, paths, own_homes, naming))
        parts = [[next(found) for _ in part] for part in parts]
    return Parts(*parts)

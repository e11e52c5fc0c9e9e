"""Reading a list of images with their identities, and perhaps their cameras."""

from pathlib import Path

from safedist import SafedistError
from safedist.tasks._folders.cells import cells, filled
from safedist.tasks._folders.inventory import Inventory
from safedist.tasks._folders.lists import Listing, Locator, cut_paths, is_header, path_readings
from safedist.tasks._folders.names import terms
from safedist.tasks._folders.notes import brief
from safedist.tasks.reid.identities import MSMT17_NAME, Naming, Seen, agree, camera_of, clearly_named, plain
from safedist.tasks.reid.roles import role_of

_IDENTITY_COLUMNS = (
    *("pid", "personid", "identity", "identityid", "vehicleid", "individualid", "itemid", "classid"),
    *("person", "individual", "label", "class", "target", "id"),
)
_CAMERA_COLUMNS = ("camid", "cameraid", "camera", "cam", "cid")


def lists_images(inventory: Inventory, listing: Listing) -> bool:
    own = set(terms(listing.name))
    is_named = any(role_of(listing.name)) or own & {"label", "labels", "list"} or listing.path.suffix.lower() != ".txt"
    if any(role_of(listing.name)) and not listing.first_lines:
        return True  # Reading it will say that it is empty.
    entries = (entry for line in listing.first_lines for entry in _entries(listing, line))
    # A bare number that many files have as their name is an identity.
    found = (inventory.has_image(one) if cut_paths(one)[0] else inventory.names_one_image(one) for one in entries)
    return bool(is_named) and "submission" not in own and any(found)


def has_identities(listing: Listing) -> bool:
    return any(len(listing.cells(line)) > 1 for line in listing.first_lines[-1:])


def read_list(inventory: Inventory, listing: Listing, naming: Naming) -> list[Seen]:
    # Some lists start with their number of lines.
    lines = [(number, line) for number, line in listing.lines if not line.isdecimal() or inventory.has_image(line)]
    header: list[str] = []
    while lines and is_header(lines[0][1]) and not inventory.has_image(_entries(listing, lines[0][1])[0]):
        header = ["".join(terms(name)) for name in listing.cells(lines.pop(0)[1])]
    identity, camera = (
        next((header.index(one) for one in names if one in header), None)
        for names in (_IDENTITY_COLUMNS, _CAMERA_COLUMNS)
    )
    side = role_of(listing.name).side

    def suits(folder: str) -> bool:
        role = role_of(folder)
        return role.side == side or (side is not None and role == ("test", None))

    locator = Locator(inventory, listing, [listing.path.parent, inventory.root], suits)
    seen = []
    identities: dict[Path, str | None] = {}
    for number, line in lines:
        entries, where = _entries(listing, line), f"{listing.path}, line {number}"
        path = next(filter(None, map(locator.find, entries)), None)
        path = path or inventory.image(next(filter(inventory.has_image, entries), entries[0]), listing.name, where)
        row = dict(
            enumerate(listing.cells(line) if identity is not None else _after_the_image(listing, line, entries[0]))
        )
        labels = (
            row.get(column, "") if column is not None else ""
            for column in ((0, 1) if identity is None else (identity, camera))
        )
        seen.append(Seen(path, *(plain(filled(label)) or None if label != "None" else None for label in labels)))
        if (first := identities.setdefault(path, seen[-1].identity)) != seen[-1].identity:
            raise SafedistError(
                f"{where} gives {path.name} the identity {brief(seen[-1].identity)}, and an earlier line "
                f"{brief(first)}. Remove one of the two."
            )
    if not seen:
        raise SafedistError(f"{listing.path} lists no images. Give an image and its identity on each line.")
    blank = [number for (number, _), one in zip(lines, seen, strict=True) if not one.identity]
    if 0 < len(blank) < len(seen):
        raise SafedistError(f"{listing.path}, line {blank[0]} has no identity. Give it one, or remove it.")
    unknown = [number for (number, _), one in zip(lines, seen, strict=True) if not one.camera]
    # One unknown camera would let every query match the images from its own.
    if camera is not None and 0 < len(unknown) < len(seen):
        raise SafedistError(f"{listing.path}, line {unknown[0]} has no camera. Give it one, or remove it.")
    return _with_cameras(inventory, listing, seen, naming, are_named=identity is not None)


def _entries(listing: Listing, line: str) -> list[str]:
    return [path for reading in path_readings(line) for path in reading[:1]] or listing.cells(line)[:1]


def _after_the_image(listing: Listing, line: str, entry: str) -> list[str]:
    paths, rest = cut_paths(line)
    rest = rest if paths else line.partition(entry)[2].strip(' \t,;"')
    row = listing.cells(line)
    # An empty cell keeps its place, so that the camera after it is not taken for the identity.
    images = [column for column, cell in enumerate(row) if cut_paths(cell)[0]]
    labels = row[images[-1] + 1 :] if images and len(row) > 1 else cells(rest, listing.separator)
    return [label for label in labels if not any(role_of(label))]


def _with_cameras(
    inventory: Inventory, listing: Listing, seen: list[Seen], naming: Naming, are_named: bool
) -> list[Seen]:
    """Columns without names are checked against the files' names and each other."""
    identities, cameras = [one.identity for one in seen], [one.camera for one in seen]
    named = clearly_named([one.path for one in seen])
    is_in_doubt = not (are_named or naming.pattern) and named and identities[0] and not agree(named, identities)
    conflict = f"the second column of {listing.path} is not the identity that the files' names give"
    if named and is_in_doubt and naming.believes_names("list", conflict):
        return [
            Seen(one.path, identity, camera_of(inventory, one.path)) for one, identity in zip(seen, named, strict=True)
        ]
    if not are_named and not named and all(cameras) and len(set(cameras)) > max(len(set(identities)), 20):
        raise SafedistError(
            f"{listing.path} has more values in its third column than in its second, so they may not be an identity "
            "and a camera. Add a first line that names the columns, such as `image camera identity`."
        )
    if all(cameras):
        return seen
    return [one._replace(camera=camera_of(inventory, one.path) or _third_number(one)) for one in seen]


def _third_number(seen: Seen) -> str | None:
    return plain(found["camera"]) if (found := MSMT17_NAME.match(seen.path.name)) else None

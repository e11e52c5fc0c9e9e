"""What the pages share. Each is one file, with no scripts, in which a user's text stays text."""

import base64
import io
import json
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader
from PIL import Image

from safedist._reporting import charts
from safedist._runtime.drafts import write_whole
from safedist._wording import printable

_SMALLEST_SIDE = 256
_HALF_PAGE, _WHOLE_PAGE = (550, 550), (1100, 550)
_LONGEST_VALUE = 200


def write_page(path: Path, template: str, **values: Any) -> None:
    write_whole(path, _environment().get_template(f"{template}.html.jinja").render(values))


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("safedist._reporting", ""),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.filters["number"], environment.globals["frame"] = charts.number, charts
    return environment


def grouped(values: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """`iou/road` and `iou/sky` under `iou`. Names with no slash are under the empty name, which comes first."""
    groups: dict[str, dict[str, Any]] = {"": {}}
    for name, value in values.items():
        group, _, member = name.rpartition("/")
        groups.setdefault(group, {})[member if group else name] = value
    return groups


def as_written(setting: Any) -> str:
    text = setting if isinstance(setting, str) else json.dumps(setting, ensure_ascii=False, default=str)
    return text[:_LONGEST_VALUE] + "..." * (len(text) > _LONGEST_VALUE)


class Thumbnail(NamedTuple):
    name: str
    uri: str
    width: int
    height: int


def thumbnail(image: Image.Image, caption: str, *, enlarge: bool = False) -> Thumbnail:
    """It shrinks the image itself."""
    stream = io.BytesIO()
    image.thumbnail(_WHOLE_PAGE if image.width > 2.5 * image.height else _HALF_PAGE)
    factor = max(_SMALLEST_SIDE // max(image.size), 1) if enlarge else 1
    size = factor * image.width, factor * image.height
    image.convert("RGB").resize(size, Image.Resampling.NEAREST).save(stream, "JPEG", quality=82)
    return Thumbnail(caption, f"data:image/jpeg;base64,{base64.b64encode(stream.getvalue()).decode()}", *size)

"""The `run` section of a recipe as a TrainerConfig."""

import re
from typing import Any, get_args, get_type_hints

from safedist._cli.parsing import parse_yaml
from safedist.config import TrainerConfig
from safedist.errors import SafedistError


def run_config(settings: dict[str, Any]) -> TrainerConfig:
    """Its errors name the keys as a recipe writes them."""
    hints = get_type_hints(TrainerConfig)
    # A number in quotes, or from an environment variable, is text.
    settings = {
        name: parse_yaml(value, f"run.{name}")
        if isinstance(value, str) and {hints[name], *get_args(hints[name])} & {int, float, bool}
        else value
        for name, value in settings.items()
    }
    try:
        return TrainerConfig(**settings)
    except SafedistError as error:
        keys = r"^\w+(?= must| needs)|(?<=Set )\w+|(?<=or )max_epochs"
        raise SafedistError(re.sub(keys, r"run.\g<0>", str(error))) from None

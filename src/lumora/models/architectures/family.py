"""One row of the tables of architectures."""

from collections.abc import Callable
from typing import Any, NamedTuple

from lumora.models.checkpoints.settings import Settings
from lumora.models.kinds import ModelKind


class Family(NamedTuple):
    """`classes` are the names that `architectures` in config.json may hold.

    Any other class has a head for another task, so ignoring that head would give wrong results.
    """

    kind: ModelKind
    config: Callable[[Settings], Any]
    network: Callable[..., Any]
    classes: list[str]

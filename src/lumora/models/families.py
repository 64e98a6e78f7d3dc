"""Which network runs a language model's checkpoint."""

from typing import Any

from lumora.models.config import Config
from lumora.models.llama import Llama
from lumora.models.settings import Settings


def configure(settings: Settings) -> Config:
    """What a config.json says, if its architecture is implemented."""
    return Config(settings)


def network(config: Config, *args: Any) -> Llama:
    return Llama(config, *args)

"""The table of models with a recurrent state beside the KV cache, by their `model_type`."""

from lumora.models.architectures.family import Family

HYBRIDS: dict[str, Family] = {}

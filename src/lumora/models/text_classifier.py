"""A loaded text classifier or reranker."""

from typing import Any

from lumora.models.kinds import TEXT_CLASSIFIER, SingleProgramModel
from lumora.models.source import Source


class TextClassifier(SingleProgramModel):
    kind = TEXT_CLASSIFIER

    def __init__(self, source: Source, max_length: int | None = None, **options: Any) -> None:
        raise NotImplementedError


class Ranked:
    pass

"""One text in the engine, and what its latest step left for its caller."""

from collections import deque
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lumora.errors import LumoraError
from lumora.models.device_sampling import NOT_FINITE, Words
from lumora.models.engine.encoder_step import EncoderInput
from lumora.models.engine.pages import PageTable
from lumora.models.engine.slots import SlotTable
from lumora.models.engine.steps import StepSlots
from lumora.models.sampling import not_finite_error
from lumora.models.vision.encoder import Prompt


class DeviceSampling(NamedTuple):
    """How the device is to draw a sequence's tokens."""

    settings: Words
    max_length: int  # Of the sequence with the last token that is worth drawing.
    stops_at_end: bool


class Sequence:
    """One text in the engine. When it `is_ready`, choose a token, then `append` or `close`.

    If `is_sampled_on_device`, the choice is its `token`. Otherwise it is made from its `logits`.

    `seconds` is its share of the model's running time, `computed` the positions that were run for
    it, and `reused` the positions of its prompt that were cached already.
    """

    def __init__(
        self,
        tokens: Prompt,
        context: int,
        owner: Hashable = None,
        sampling: DeviceSampling | None = None,
        source: EncoderInput | None = None,
    ) -> None:
        self.seconds, self.computed, self.reused = 0.0, 0, 0
        # Every key and value of a decoder depends on its source, so only equal sources share any.
        self._table = SlotTable(context, (owner, source) if source else owner, len(tokens))
        self._source, self._source_table = source, PageTable(source.length if source else 0, owner)
        self._tokens, self._is_closed = tokens, False
        self._sampling = sampling
        self._mask: NDArray[np.uint8] | None = None
        self._logits: Any = None
        self._drawn = deque[int]()  # The next tokens. All but the last have been run already.
        self._error: Exception | None = None

    def __len__(self) -> int:
        return len(self._tokens)

    @property
    def is_ready(self) -> bool:
        return bool(self._drawn) or self._logits is not None or self._error is not None

    @property
    def is_sampled_on_device(self) -> bool:
        return self._sampling is not None

    @property
    def logits(self) -> NDArray[np.float32]:
        """The logits of the next token. If the sequence's step raised an error, so does this."""
        self._raise_for_error()
        if self._logits is None:
            raise LumoraError("this sequence has no logits: it is not ready, or it has a `token`")
        return np.asarray(self._logits).reshape(-1)

    @property
    def token(self) -> int:
        """The next token, as the device has drawn it. It raises if a logit was not finite."""
        self._raise_for_error()
        if not self._drawn:
            raise LumoraError("this sequence has no token: it is not ready, or it has `logits`")
        if (token := self._drawn[0]) < 0:
            raise not_finite_error(NOT_FINITE[token])
        return token

    def append(self, token: int) -> None:
        """Adds the next token. The sequence must be shorter than the context.

        It is ready again at once if that was its `token`, and the device has drawn further.
        """
        self._tokens.append(token)
        self._logits = self._error = self._mask = None
        if self._drawn and self._drawn.popleft() != token:
            self._drawn.clear()

    def constrain(self, mask: NDArray[np.uint8]) -> None:
        """Has the device draw the next token from those whose bits are set, lowest bit first."""
        self._mask = mask
        self._drawn.clear()

    def close(self) -> None:
        """Frees its pages at the next step. This takes no lock, so a finaliser may call it."""
        self._is_closed = True

    def _raise_for_error(self) -> None:
        if self._error is not None:
            cause = str(self._error) or type(self._error).__name__
            raise LumoraError(f"the model failed on this prompt: {cause}") from self._error

    def _step_slots(self) -> StepSlots:
        """Its slots, once those of a step have been reserved."""
        table = self._table
        return StepSlots(
            table.slots[: table.length],
            self._source_table.slots if self._source else None,
            table.window if len(table.window) else None,
            table.state_slots() if len(table.states) else None,
        )

    @property
    def _has_pages(self) -> bool:
        return bool(self._table.length or self._source_table.length)

    @property
    def _pending(self) -> int:
        """How many of its tokens still have to be run. The last one must, for what follows it."""
        return 0 if self.is_ready else max(len(self._tokens) - self._table.length, 1)

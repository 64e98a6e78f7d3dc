"""One text in the engine, and the results of its latest step."""

from collections import deque
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lumora.errors import LumoraError
from lumora.models.checks import whole_number
from lumora.models.device_sampling import NOT_FINITE, Words
from lumora.models.engine.drafter import Drafter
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
    it, and `reused` the positions of its prompt that were cached already. If it speculates,
    `drafted` counts the drafted tokens that steps have checked, and `accepted` the right ones.
    """

    def __init__(
        self,
        tokens: Prompt,
        context: int,
        owner: Hashable = None,
        sampling: DeviceSampling | None = None,
        source: EncoderInput | None = None,
        drafter: Drafter | None = None,
    ) -> None:
        self.seconds, self.computed, self.reused = 0.0, 0, 0
        self.drafted = self.accepted = 0
        # Every key and value of a decoder depends on its source, so only equal sources share any.
        self._table = SlotTable(context, (owner, source) if source else owner, len(tokens))
        self._source, self._source_table = source, PageTable(source.length if source else 0, owner)
        self._tokens, self._context, self._is_closed = tokens, context, False
        self._sampling = sampling
        self._mask: NDArray[np.uint8] | None = None
        self._logits: Any = None
        self._drawn = deque[int]()  # The next tokens. All but the last have been run already.
        self._has_diverged = False  # Whether its table holds drawn tokens that were not appended.
        self._error: Exception | None = None
        self._drafter = drafter
        self._tentative = 0  # How many of its table's last positions hold a draft.
        self._accepted: list[int] = []  # The tokens of that draft that have been appended.
        self._ahead = deque[tuple[int, Any]]()  # The rest of it, with the logits after each token.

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

        It is ready again at once if that was its `token`, and the device has drawn further, or if
        it was the next token of a draft.
        """
        token = whole_number("token", token, 0)
        if len(self) >= self._context:
            raise LumoraError(
                f"the sequence already fills the context of {self._context} tokens: close it, "
                "or load the model with a larger context"
            )
        self._tokens.append(token)
        self._logits = self._error = self._mask = None
        if self._drawn and self._drawn.popleft() != token:
            self._drawn.clear()
        if not self._drawn and self._table.length - self._tentative >= len(self):
            self._has_diverged = True
        if self._ahead and self._ahead[0][0] == token:
            self._logits = self._ahead.popleft()[1]
            self._accepted.append(token)
            self.computed += 1
            self.accepted += 1
        else:
            self._ahead.clear()

    def constrain(self, mask: NDArray[np.uint8]) -> None:
        """Has the device draw the next token from those whose bits are set, lowest bit first."""
        self._mask = mask
        self._drawn.clear()

    def close(self) -> None:
        """Frees its pages at the next step. This takes no lock, so a finaliser may call it."""
        self._is_closed = True
        if self._drafter:
            self._drafter.close()

    def _raise_for_error(self) -> None:
        if self._error is not None:
            cause = str(self._error) or type(self._error).__name__
            raise LumoraError(f"the model failed on this prompt: {cause}") from self._error

    def _step_slots(self, checked: int = 0) -> StepSlots:
        """Its slots, once a step's are reserved. A check runs `checked` of its positions."""
        table, states = self._table, None
        if len(table.states):
            states = table.chained_states(checked) if checked else table.state_slots()
        return StepSlots(
            table.slots[: table.length],
            self._source_table.slots if self._source else None,
            table.window if len(table.window) else None,
            states,
        )

    @property
    def _has_pages(self) -> bool:
        return bool(self._table.length or self._source_table.length)

    @property
    def _pending(self) -> int:
        """How many of its tokens still have to be run. The last always does, for its logits."""
        return 0 if self.is_ready else max(len(self._tokens) - self._table.length, 1)

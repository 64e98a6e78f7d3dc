"""What a trace in progress records besides its nodes: state updates, and facts about sizes."""

from contextvars import ContextVar
from dataclasses import dataclass, field

from lumora.errors import ShapeError
from lumora.graph.index import Index, Var, high, low
from lumora.graph.node import Node, user_line


@dataclass
class Recording:
    updates: dict[Node, Node] = field(default_factory=dict)  # Each state's latest value.
    conditions: dict[Index, str] = field(default_factory=dict)  # See `Graph.conditions`.
    data_sizes: dict[Node, Var] = field(default_factory=dict)  # See `Graph.data_sizes`.
    inputs: frozenset[Node] = frozenset()  # The whole trace's, and not those of a scan's body.


# None outside a trace, where operations run eagerly.
current: ContextVar[Recording | None] = ContextVar("recording", default=None)


def require(margin: Index, message: str) -> None:
    """Check that `margin >= 0`: now if its bounds decide that, and otherwise at each call."""
    if low(margin) >= 0:
        return
    recording = current.get()
    if high(margin) < 0 or recording is None:
        raise ShapeError(f"{message} ({user_line()})")
    recording.conditions.setdefault(margin, f"{message} ({user_line()})")

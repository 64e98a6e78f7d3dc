"""Whether one model can draft for another: each id must be the same token in both."""

from lumora.errors import LumoraError
from lumora.models.source import Source

# Models of one family may differ in control and padding tokens, up to this fraction of all ids.
_MAX_UNSHARED_FRACTION = 0.02


def check_vocabulary(target: Source, target_size: int, draft: Source, draft_size: int) -> None:
    """Without a tokenizer for each, only the sizes of the vocabularies can be compared."""
    ours, theirs = _text_tokens(target), _text_tokens(draft)
    problem = None
    if ours is None or theirs is None:
        if target_size != draft_size:
            problem = f"it has {draft_size} tokens, not {target_size}"
    elif wrong := [i for i in ours.keys() & theirs.keys() if ours[i] != theirs[i]]:
        problem = f"its token {min(wrong)} is {theirs[min(wrong)]!r}, not {ours[min(wrong)]!r}"
    elif len(ours.keys() ^ theirs.keys()) > _MAX_UNSHARED_FRACTION * len(ours):
        problem = f"it has {len(theirs)} tokens of text, not {len(ours)}"
    if problem:
        raise LumoraError(
            f"{draft.name} cannot draft for {target.name}, since {problem}: "
            "choose a draft model with the same tokenizer"
        )


def _text_tokens(source: Source) -> dict[int, str] | None:
    try:
        backend = source.tokenizer.backend_tokenizer
    except LumoraError:
        return None
    added = backend.get_added_tokens_decoder()
    return {i: token for token, i in backend.get_vocab().items() if i not in added}

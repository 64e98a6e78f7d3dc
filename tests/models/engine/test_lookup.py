"""The suffix automaton, against a plain search."""

from itertools import islice

import numpy as np
import pytest

from lumora.models.engine.lookup import TextLookup


@pytest.mark.parametrize("symbols", [1, 2, 5, 30])
def test_it_continues_an_earlier_occurrence_of_the_longest_repeated_suffix(symbols):
    lookup, text = TextLookup(), ""
    for code in np.random.default_rng(symbols).integers(symbols, size=300):
        text += chr(65 + code)
        lookup.add(text[-1])
        length = max(n for n in range(len(text)) if text[len(text) - n :] in text[:-1])
        assert lookup.match_length == length
        guess = "".join(islice(lookup.continuation(), 7))
        assert len(guess) == (7 if length else 0)
        assert not length or text[-length:] + guess in (text + guess)[:-1]

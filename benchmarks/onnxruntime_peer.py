"""ONNX Runtime GenAI on token ids."""

import no_telemetry  # noqa: F401

# isort: split
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import onnxruntime_genai as genai

VERSION = genai.__version__
# Its attention holds the scores of all of the tokens that it is given: 8 GB for 8,192 of them.
MOST_AT_ONCE = 1024

genai.disable_telemetry_events()


class Peer:
    """A model and one generator, whose past and present keys share a buffer of `context` tokens."""

    def __init__(self, folder: Path, *, context: int, threads: int) -> None:
        config = genai.Config(str(folder))
        session = {"intra_op_num_threads": threads, "inter_op_num_threads": 1}
        config.overlay(json.dumps({"model": {"decoder": {"session_options": session}}}))
        self._model = genai.Model(config)
        settings = genai.GeneratorParams(self._model)
        # No end token can be chosen before the least length.
        lengths = {"min_length": context + 1, "max_length": context + 1}
        settings.set_search_options(do_sample=False, past_present_share_buffer=True, **lengths)
        self._generator = genai.Generator(self._model, settings)
        self.weight_bytes = (folder / "model.onnx.data").stat().st_size

    def close(self) -> None:
        del self._generator, self._model

    def reset(self) -> None:
        self._generator.rewind_to(0)

    def generate(self, ids: Sequence[int], *, max_tokens: int) -> Iterator[int]:
        """Yield the likeliest token each time."""
        self._feed(ids)
        for _ in range(max_tokens):
            self._generator.generate_next_token()
            yield int(self._generator.get_next_tokens()[0])

    def logits(self, ids: Sequence[int]) -> np.ndarray:
        """The logits after each of `ids`. The model must be one that was built to give them all."""
        self._feed(ids)
        return self._generator.get_output("logits")[0].copy()

    def _feed(self, ids: Sequence[int]) -> None:
        self.reset()
        for start in range(0, len(ids), MOST_AT_ONCE):
            self._generator.append_tokens(np.array(ids[start : start + MOST_AT_ONCE], np.int32))

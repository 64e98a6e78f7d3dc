"""OpenVINO GenAI on token ids, with either of its two kinds of attention."""

import no_telemetry  # noqa: F401

# isort: split
import queue
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import count
from pathlib import Path

import numpy as np
import openvino
import openvino_genai as genai

from openvino_files import MODEL

VERSION = genai.__version__.partition("-")[0]
# Scoring a text in pieces makes attention read the cache, at the cache's precision.
SCORED_AT_ONCE = 50


class Peer:
    """`paged` attention is GenAI's default. The other kind keeps its cache in the model's state."""

    def __init__(self, folder: Path, *, threads: int, paged: bool, **properties: object) -> None:
        self._folder, self._is_paged, self._requests = folder, paged, count()
        self._properties = {"INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
        self._properties |= properties
        self.weight_bytes = (folder / MODEL).with_suffix(".bin").stat().st_size

    def close(self) -> None:
        vars(self).pop("_pipeline", None)
        vars(self).pop("_scorer", None)

    def reset(self) -> None:
        """Nothing outlives a request, because prefix caching is off."""

    def generate(self, ids: Sequence[int], *, max_tokens: int) -> Iterator[int]:
        """Yield the likeliest token each time, past any end token."""
        config = genai.GenerationConfig(max_new_tokens=max_tokens, ignore_eos=True)
        config.apply_chat_template = False
        run = self._step if self._is_paged else self._stream
        return run(openvino.Tensor(np.array([ids], np.int64)), config)

    def logits(self, ids: Sequence[int]) -> np.ndarray:
        """The logits after each of `ids`. GenAI gives none, so the runtime under it is asked."""
        self._scorer.reset_state()
        pieces = []
        for start in range(0, len(ids), SCORED_AT_ONCE):
            end = min(start + SCORED_AT_ONCE, len(ids))
            inputs = {
                "input_ids": np.array([ids[start:end]]),
                "attention_mask": np.ones((1, end), np.int64),
                "position_ids": np.arange(start, end)[None],
                "beam_idx": np.zeros(1, np.int32),
            }
            pieces.append(self._scorer.infer(inputs)["logits"][0])
        return np.concatenate(pieces)

    @cached_property
    def _scorer(self) -> openvino.InferRequest:
        model = openvino.Core().compile_model(self._folder / MODEL, "CPU", self._properties)
        return model.create_infer_request()

    @cached_property
    def _pipeline(self) -> genai.ContinuousBatchingPipeline | genai.LLMPipeline:
        if not self._is_paged:
            return genai.LLMPipeline(
                self._folder, "CPU", ATTENTION_BACKEND="SDPA", **self._properties
            )
        # This is how LLMPipeline sets up its paged back end, but for the prefix cache.
        scheduler = genai.SchedulerConfig()
        scheduler.max_num_batched_tokens, scheduler.enable_prefix_caching = 1 << 30, False
        return genai.ContinuousBatchingPipeline(self._folder, scheduler, "CPU", self._properties)

    def _step(self, ids: openvino.Tensor, config: genai.GenerationConfig) -> Iterator[int]:
        request = self._pipeline.add_request(next(self._requests), ids, config)
        try:
            while self._pipeline.has_non_finished_requests():
                self._pipeline.step()
                while request.can_read():
                    for output in request.read().values():
                        yield from output.generated_ids
        finally:
            request.cancel()
            while self._pipeline.has_non_finished_requests():
                self._pipeline.step()

    def _stream(self, ids: openvino.Tensor, config: genai.GenerationConfig) -> Iterator[int]:
        """LLMPipeline returns only at the end, so it runs in a thread that waits at each token."""
        streamer = _Streamer()
        with ThreadPoolExecutor(1) as thread:
            run = thread.submit(self._pipeline.generate, ids, config, streamer)
            run.add_done_callback(lambda _: streamer.tokens.put(None))
            try:
                while (token := streamer.tokens.get()) is not None:
                    yield token
                    streamer.orders.put(genai.StreamingStatus.RUNNING)
            finally:
                streamer.is_cancelled = True
                streamer.orders.put(genai.StreamingStatus.CANCEL)
            run.result()


class _Streamer(genai.StreamerBase):
    def __init__(self) -> None:
        super().__init__()
        self.tokens = queue.SimpleQueue[int | None]()
        self.orders = queue.SimpleQueue[genai.StreamingStatus]()
        self.is_cancelled = False

    def write(self, tokens: int | list[int]) -> genai.StreamingStatus:
        for token in tokens if isinstance(tokens, list) else [tokens]:
            self.tokens.put(token)
            if self.is_cancelled or self.orders.get() == genai.StreamingStatus.CANCEL:
                return genai.StreamingStatus.CANCEL
        return genai.StreamingStatus.RUNNING

    def end(self) -> None:
        """The thread's end tells the reader."""

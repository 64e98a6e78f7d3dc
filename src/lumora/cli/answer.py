"""One answer of a model, streamed and timed."""

from collections.abc import Iterator
from time import perf_counter


class Answer:
    """Passes a model's tokens on, and keeps them, their times, and why they ended."""

    def __init__(self, tokens: Iterator[int], prompt: int, max_tokens: int, context: int) -> None:
        self.ids: list[int] = []
        self.prompt_tokens = prompt
        # It stays so if the reader leaves early, which only a stop string makes it do.
        self.finish_reason = "stop"
        self._tokens = tokens
        self._limits = {context - prompt + 1: "context", max_tokens: "max_tokens"}
        self._seconds: list[float] = []

    def __iter__(self) -> Iterator[int]:
        # Only the model is timed: a slow terminal or pipe does not count against it.
        start = perf_counter()
        for token in self._tokens:
            self._seconds.append(perf_counter() - start)
            self.ids.append(token)
            yield token
            start = perf_counter()
        self.finish_reason = self._limits.get(len(self.ids), "end")

    @property
    def first_token_seconds(self) -> float | None:
        return self._seconds[0] if self._seconds else None

    @property
    def decode_rate(self) -> float | None:
        later = self._seconds[1:]
        return len(later) / sum(later) if later else None

    def summary(self) -> str:
        prompt, answer = f"prompt: {self.prompt_tokens} tokens", f"answer: {len(self.ids)} tokens"
        if self.first_token_seconds is not None:
            prompt += f" in {self.first_token_seconds:.2f} s"
        if self.decode_rate is not None:
            answer += f" at {self.decode_rate:.1f} tokens/s"
        cuts = {"max_tokens": ", cut short by --max-tokens", "context": ", cut short by --context"}
        return f"[{prompt}; {answer}{cuts.get(self.finish_reason, '')}]"

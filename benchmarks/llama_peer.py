"""llama.cpp through its C API, so that a token costs next to no Python."""

import ctypes
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import llama_cpp
import numpy as np

VERSION = llama_cpp.__version__

# What Linux calls each set of vector instructions, and what llama.cpp's system info does.
VECTOR_INSTRUCTIONS = {
    "avx2": "AVX2",
    "fma": "FMA",
    "f16c": "F16C",
    "avx_vnni": "AVX_VNNI",
    "avx512f": "AVX512",
    "avx512_vnni": "AVX512_VNNI",
    "asimd": "NEON",
    "asimddp": "DOTPROD",
    "i8mm": "MATMUL_INT8",
}
ERROR_LEVEL = 4


@llama_cpp.llama_log_callback
def _log_errors(level: int, text: bytes, _: object) -> None:
    if level == ERROR_LEVEL:
        sys.stderr.write(text.decode(errors="replace"))


def start() -> None:
    """Start llama.cpp, and refuse a generic build: it is several times slower than a native one."""
    llama_cpp.llama_log_set(_log_errors, None)
    llama_cpp.llama_backend_init()
    description = Path("/proc/cpuinfo")
    flags = description.read_text().split() if description.exists() else []
    wanted = [name for flag, name in VECTOR_INSTRUCTIONS.items() if flag in flags]
    built = llama_cpp.llama_print_system_info().decode()
    if not wanted:
        print(f"check that this lists the processor's instructions: {built}", file=sys.stderr)
    if missing := [name for name in wanted if f" {name} = 1" not in built]:
        sys.exit(
            f"llama.cpp was built without {', '.join(missing)}: uninstall llama-cpp-python, "
            "delete .venv/.llama-cpp and run `make bench`"
        )


class Peer:
    """A model and one context. Like Lumora's, it keeps the tokens that a prompt shares with it."""

    def __init__(self, path: Path, *, context: int, threads: int, flash: bool) -> None:
        loading = llama_cpp.llama_model_default_params()
        loading.n_gpu_layers = 0
        self._model = llama_cpp.llama_model_load_from_file(bytes(path), loading)
        if not self._model:
            sys.exit(f"llama.cpp could not load {path}: delete it, and it is made again")
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = settings.n_batch = context
        settings.n_threads = settings.n_threads_batch = threads
        settings.flash_attn_type = (
            llama_cpp.LLAMA_FLASH_ATTN_TYPE_ENABLED
            if flash
            else llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
        )
        self._context = llama_cpp.llama_init_from_model(self._model, settings)
        if not self._context:
            sys.exit(f"llama.cpp could not make a context of {context} tokens")
        self._memory = llama_cpp.llama_get_memory(self._context)
        vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self._model))
        self._row = ctypes.c_float * vocabulary
        self._cached: list[int] = []
        weights = llama_cpp.llama_model_n_params(self._model)
        self.weight_bytes = llama_cpp.llama_model_size(self._model)
        self.bytes_per_weight = self.weight_bytes / weights

    def close(self) -> None:
        llama_cpp.llama_free(self._context)
        llama_cpp.llama_model_free(self._model)

    def reset(self) -> None:
        self._keep(0)

    def generate(self, ids: Sequence[int], *, max_tokens: int) -> Iterator[int]:
        """Yield the likeliest token each time, past any end token."""
        fresh = self._uncached(ids)
        for _ in range(max_tokens):
            token = int(self._feed(fresh).argmax())
            yield token
            fresh = [token]

    def logits(self, ids: Sequence[int]) -> np.ndarray:
        """The logits after each of `ids`, from an empty context."""
        self.reset()
        self._feed(ids, keep_all=True)
        return np.stack([self._logits(place) for place in range(len(ids))])

    def shortfall(self, ids: Sequence[int], continuation: Sequence[int]) -> float:
        """How far each token of `continuation` lies below this model's choice, in mean nats."""
        fresh, gaps = self._uncached(ids), []
        for token in continuation:
            logits = self._feed(fresh)
            gaps.append(logits.max() - logits[token])
            fresh = [token]
        return float(np.mean(gaps))

    def _uncached(self, ids: Sequence[int]) -> Sequence[int]:
        # The last token always runs again, for its logits.
        shared, most = 0, min(len(ids) - 1, len(self._cached))
        while shared < most and ids[shared] == self._cached[shared]:
            shared += 1
        self._keep(shared)
        return ids[shared:]

    def _keep(self, count: int) -> None:
        llama_cpp.llama_memory_seq_rm(self._memory, 0, count, -1)
        del self._cached[count:]

    def _feed(self, ids: Sequence[int], keep_all: bool = False) -> np.ndarray:
        """The logits after `ids`. Those of the other tokens are computed only if kept."""
        tokens = (llama_cpp.llama_token * len(ids))(*ids)
        batch = llama_cpp.llama_batch_get_one(tokens, len(ids))
        if keep_all:
            batch.logits = (ctypes.c_int8 * len(ids))(*[1] * len(ids))
        if status := llama_cpp.llama_decode(self._context, batch):
            sys.exit(f"llama_decode failed with status {status}")
        self._cached += ids
        return self._logits(-1)

    def _logits(self, place: int) -> np.ndarray:
        logits = llama_cpp.llama_get_logits_ith(self._context, place)
        return np.frombuffer(self._row.from_address(ctypes.addressof(logits.contents)), np.float32)

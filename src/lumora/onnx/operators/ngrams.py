"""TfIdfVectorizer, which counts the n-grams of rows of integers."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

import numpy as np

import lumora as lm
from lumora import Tensor
from lumora.onnx import values
from lumora.onnx.table import operator, require
from lumora.onnx.values import Ints


def _occurrences(x: Tensor, grams: Tensor, max_skip_count: int) -> Tensor:
    """How often each of `grams`, which are equally long, is in each row."""
    length, total = values.static_size(grams.shape[1]), lm.zeros((*x.shape[:-1], grams.shape[0]))
    fitting = (values.static_size(x.shape[-1]) - 1) // max(length - 1, 1)
    for step in range(1, 1 + (min(max_skip_count + 1, fitting) if length > 1 else 1)):
        windows = lm.sliding_window(x, length, x.ndim - 1, dilation=step)
        total = total + lm.sum(
            lm.all(windows[..., None, :] == grams, axis=-1).astype(lm.float32), -2
        )
    return total


@operator("TfIdfVectorizer")
def tf_idf(
    x: Tensor,
    *,
    mode: Literal["TF", "IDF", "TFIDF"],
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: Ints,
    ngram_indexes: Ints,
    pool_int64s: Ints | None = None,
    weights: Sequence[float] | None = None,
) -> Tensor:
    """The pool holds the 1-grams, then the 2-grams and so on. `ngram_counts` are their starts."""
    pool, parts = np.array(pool_int64s or [], np.int64), []
    for length, (start, end) in enumerate(pairwise([*ngram_counts, pool.size]), 1):
        grams = pool[start:end].reshape(-1, length)
        if grams.size and min_gram_length <= length <= max_gram_length:
            parts.append(_occurrences(x.astype(lm.int64), lm.asarray(grams), max_skip_count))
        else:
            parts.append(lm.zeros((*x.shape[:-1], len(grams))))
    counts = lm.concat(parts, axis=-1)
    fits = counts.shape[-1] == len(ngram_indexes) and min(ngram_indexes) >= 0
    require(fits, f"needs {counts.shape[-1]} non-negative ngram_indexes, one for each n-gram")
    counts = lm.minimum(counts, 1) if mode == "IDF" else counts
    if weights and mode != "TF":
        counts = counts * np.array(weights, np.float32)
    y = lm.zeros((*x.shape[:-1], max(ngram_indexes) + 1))
    return y.at[..., np.array(ngram_indexes)].add(counts)

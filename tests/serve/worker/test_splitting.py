"""A request with more rows than one call takes runs in parts."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from support.onnx_text import interpreted
from support.service import Server

import lumora as lm
from lumora.errors import LumoraError
from lumora.serve.protocol import WorkerMessage, WorkerSpec
from lumora.serve.worker import batching
from lumora.serve.worker.handler import WorkerRequest
from lumora.serve.worker.openai.embeddings import EmbeddingHandler

TABLE = np.arange(30, dtype=np.int32).reshape(10, 3)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The output has its rows on axis 1. `plain` is the same function, without a batch."""
    folder, rows = tmp_path_factory.mktemp("splitting"), {0: lm.Dim("rows", 4, buckets=())}
    lookup = lm.compile(
        lambda ids, offsets: lm.asarray(TABLE)[ids].T + offsets,
        dynamic={"ids": rows, "offsets": rows},
    )
    for name, batch in (("lookup", "rows"), ("plain", None)):
        example = np.zeros(2, np.int32), np.zeros(2, np.int32)
        lm.export(lookup, folder / f"{name}.lumora", *example, batch=batch)
    return folder


def batcher(files, name="lookup", max_batch=256):
    function = lm.load(files / f"{name}.lumora", device="reference")
    return batching.DynamicBatcher(function, WorkerSpec(name, "", "reference", 1, max_batch, {}))


def submit(handler, ids, offsets=None):
    """Returns the request, and the list that its replies will be added to."""
    arrays = {"ids": ids, "offsets": offsets or ids}
    inputs = [dict(name=k, shape=[len(x)], datatype="INT32", data=x) for k, x in arrays.items()]
    body, replies = json.dumps({"inputs": inputs}).encode(), []
    message = WorkerMessage({"encoding": None, "json_size": None}, body)
    handler.submit(request := WorkerRequest(message, replies.append))
    return request, replies


def drain(handler):
    steps = 0
    while handler.max_wait() is not None:
        handler.step()
        steps += 1
    return steps


@pytest.mark.parametrize(("max_batch", "calls"), [(256, 3), (2, 5)])
def test_parts_are_joined_in_order(files, max_batch, calls):
    handler, ids = batcher(files, max_batch=max_batch), [9, 1, 8, 2, 7, 3, 6, 4, 5]
    _, replies = submit(handler, ids)
    assert drain(handler) == calls
    (output,) = json.loads(replies[-1].payload)["outputs"]
    np.testing.assert_array_equal(np.reshape(output["data"], output["shape"]), TABLE[ids].T + ids)


def test_another_caller_waits_for_one_part_only(files):
    handler = batcher(files)
    (_, large), (_, small) = submit(handler, [1] * 40), submit(handler, [2])
    handler.step(), handler.step()
    assert small[-1].payload and not large[-1].is_last


def test_the_rest_is_dropped_after_a_failure_or_a_cancellation(files):
    handler = batcher(files)
    _, replies = submit(handler, [1] * 5 + [99] + [1] * 30)
    assert drain(handler) == 2
    assert replies[-1].fields["error"]["status"] == 400
    request, replies = submit(handler, [1] * 40)
    handler.step()
    request.is_cancelled = True
    assert drain(handler) == 1
    assert "only 4 of 40 rows" in replies[-1].fields["error"]["message"]
    assert replies[-1].fields["usage"]["seconds"] > 0


def test_the_joined_outputs_are_limited(files, monkeypatch):
    monkeypatch.setattr(batching, "MAX_JOINED_BYTES", 120)  # Ten rows.
    monkeypatch.setattr(batching, "MAX_QUEUED_BYTES", 200)
    handler = batcher(files)
    replies = [submit(handler, [1] * rows)[1] for rows in (11, 10, 10)]
    drain(handler)
    assert [x[-1].fields.get("error", {}).get("status") for x in replies] == [413, None, 429]


def test_what_cannot_be_split_is_refused_with_the_reason(files):
    with pytest.raises(LumoraError, match=r"cannot be split, since .* without a batch"):
        submit(batcher(files, "plain"), [1] * 5)
    with pytest.raises(LumoraError, match="ids has 8, offsets has 9"):
        submit(batcher(files), [1] * 8, [1] * 9)


def test_the_deadline_ends_a_long_request_and_spares_the_worker(files, tmp_path):
    flags = "--device", "reference", "--deadline", 1, "--max-batch", 1
    server = Server(tmp_path / "data", files / "lookup.lumora", *flags)
    try:
        many = np.ones(200_000, np.int32)
        response = server.post("lookup", ids=many, offsets=many)
        assert response.status_code == 504 and "of 200000 rows had run" in response.text
        ids = np.arange(9, dtype=np.int32)
        np.testing.assert_array_equal(
            server.infer("lookup", ids=ids, offsets=ids), TABLE[:9].T + ids
        )
    finally:
        server.stop()


def test_embedding_requests_take_turns():
    calls = []

    def embed(texts, prompt_tokens):
        calls.append([ids[0] for ids in texts])
        return texts

    sizes = dict(max_length=4, memory_bytes=0, dimensions=1, vocab_size=10, truncation_side="right")
    encoder = SimpleNamespace(embed_tokens=embed, shorten=lambda vectors, _: vectors, **sizes)
    encoder.check_dimensions = encoder.count_prompt_tokens = lambda *_: 0
    handler, replies = EmbeddingHandler(encoder, "m", max_batch=2), []
    for texts in ([[1], [2], [3], [4], [5]], [[9]]):
        body = json.dumps({"model": "m", "input": texts}).encode()
        handler.submit(WorkerRequest(WorkerMessage({}, body), replies.append))
    drain(handler)
    assert calls == [[1, 2], [9, 3], [4, 5]]
    assert [x["embedding"] for x in json.loads(replies[-1].payload)["data"]] == [
        [1],
        [2],
        [3],
        [4],
        [5],
    ]


def test_a_model_with_data_sizes_and_a_seed_that_requests_leave_out(tmp_path):
    model = interpreted("""(int32[n] ids, int32[n] offsets) => (y) {
        kept = Greater(ids, offsets) x = Compress(ids, kept) y = RandomUniformLike<dtype = 1>(x)
    }""")
    lm.export(model, tmp_path / "noise.lumora", dims={"n": 8})
    handler = batcher(tmp_path, "noise")
    replies = [submit(handler, ids, [2, 2, 2])[1] for ids in ([1, 5, 7], [1, 5, 7], [0, 0, 0])]
    drain(handler)
    first, second, empty = (json.loads(x[0].payload)["outputs"][0]["data"] for x in replies)
    assert (len(first), len(second), empty) == (2, 2, [])
    assert first != second

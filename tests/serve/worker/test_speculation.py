"""A worker answers alike with speculation and without."""

import json

import pytest
from support.drafts import make_drafts_free, watch_sequences
from support.tiny_llama import save_llama

from lumora import LumoraError
from lumora.serve.protocol import WorkerMessage, WorkerSpec
from lumora.serve.settings import ServerSettings
from lumora.serve.worker.handler import WorkerRequest
from lumora.serve.worker.loading import load_handlers

WORD = {"type": "string", "minLength": 20}
REQUESTS = [
    {"temperature": 0, "logprobs": True, "frequency_penalty": 0.2},
    {"temperature": 0.2, "seed": 1, "n": 2, "stop": "e"},
    {
        "temperature": 0,
        "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": WORD}},
    },
]


def answers(monkeypatch, folder, **speculation):
    """To all requests at once: each choice's text and logprobs. And how many drafts were right."""
    spec = WorkerSpec("m", str(folder), "reference", 1, 1, {"kv_cache": "int8"}, **speculation)
    (handler,), _ = load_handlers(spec)
    sequences, replies = watch_sequences(monkeypatch, handler._model), [[] for _ in REQUESTS]
    for fields, reply in zip(REQUESTS, replies, strict=True):
        body = {"model": "m", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 12}
        route = {"route": "chat/completions", "owner": 0}
        message = WorkerMessage(route, json.dumps(body | fields).encode())
        handler.submit(WorkerRequest(message, reply.append))
    while handler._running:
        handler.step()
    choices = [choice for x in replies for choice in json.loads(x[-1].payload)["choices"]]
    texts = [(x["message"]["content"], x["finish_reason"]) for x in choices]
    logprobs = [x["logprob"] for x in choices[0]["logprobs"]["content"]]
    return texts, logprobs, sum(x.accepted for x in sequences)


def test_penalties_seeds_grammars_and_logprobs_in_one_batch(tmp_path, monkeypatch):
    make_drafts_free(monkeypatch)
    folder = save_llama(tmp_path)
    texts, logprobs, accepted = answers(monkeypatch, folder, speculate=False)
    drafted = answers(monkeypatch, folder, draft=str(folder))
    assert drafted[0] == texts and drafted[1] == pytest.approx(logprobs, abs=1e-4)
    assert accepted == 0 < drafted[2]


def test_a_draft_model_that_nothing_would_use_is_refused():
    with pytest.raises(LumoraError, match="--no-speculate turns off"):
        ServerSettings(models=["a"], draft="b", speculate=False)
    with pytest.raises(LumoraError, match="name one"):
        ServerSettings(draft="b")

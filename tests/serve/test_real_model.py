"""SmolLM2 on the service, with the official client."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import numpy as np
import openai
import pydantic
import pytest
from support.service import Server, wait_until

from lumora import models

pytestmark = pytest.mark.slow
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Person(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=12)
    age: int = pydantic.Field(ge=0, le=120)
    pets: list[Literal["cat", "dog"]] = pydantic.Field(max_length=2)


class Weather(pydantic.BaseModel):
    """The weather in a city."""

    city: Literal["Paris", "Oslo"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("real") / "data", MODEL, "--quantize", "q8")
    yield server
    server.stop()


@pytest.fixture
def completions(server):
    return server.openai().chat.completions


def said(text):
    return [{"role": "user", "content": text}]


def test_a_tool_loop_of_two_turns(completions):
    messages, tools = (
        said("What is the weather in Paris?"),
        [openai.pydantic_function_tool(Weather)],
    )
    fields = {"model": MODEL, "tools": tools, "temperature": 0, "max_completion_tokens": 60}
    with completions.stream(messages=messages, tool_choice="required", **fields) as stream:
        message = stream.get_final_completion().choices[0].message
    call = message.tool_calls[0]
    assert call.function.parsed_arguments.city == "Paris"
    result = {"role": "tool", "tool_call_id": call.id, "content": json.dumps({"sky": "sunny"})}
    answer = completions.create(messages=[*messages, message, result], tool_choice="none", **fields)
    assert "sunny" in answer.choices[0].message.content


def test_a_hundred_sampled_answers_fit_their_schema(completions):
    def person(seed):
        fields = {"model": MODEL, "response_format": Person, "seed": seed, "temperature": 1}
        return completions.parse(messages=said("Invent a person."), **fields).choices[0].message

    with ThreadPoolExecutor(16) as pool:
        assert len({x.parsed.name for x in pool.map(person, range(100))}) > 30


def test_a_follow_up_computes_only_its_new_tokens(completions):
    messages = said(" ".join(f"Room {n} is free." for n in range(510)))
    first = completions.create(model=MODEL, messages=messages, temperature=0, max_tokens=8)
    messages += [first.choices[0].message, *said("And the last room?")]
    second = completions.create(model=MODEL, messages=messages, max_tokens=1).usage
    assert first.usage.prompt_tokens >= 4000
    # The answer's last token was never fed back.
    assert second.prompt_tokens_details.cached_tokens == first.usage.total_tokens - 1


def test_every_page_is_free_after_a_thousand_requests(server, completions):
    def call(number):
        fields = {"model": MODEL, "messages": said(f"Count from {number}.")}
        if number % 6 == 0:
            with completions.create(**fields, stream=True, extra_body={"ignore_eos": True}) as some:
                return next(some) and "left"
        if number % 6 == 1:
            with pytest.raises(openai.BadRequestError, match="context length"):
                completions.create(model=MODEL, messages=said("1" * 9000))
            return "refused"
        return completions.create(**fields, max_tokens=3) and "answered"

    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(call, range(1000))).count("answered") == 666
    wait_until(lambda: server.metric("used_pages", MODEL) == 0, seconds=10)
    assert sum(server.metric(f"{x}_pages", MODEL) for x in ("cached", "empty")) == 8192 // 64 + 2
    assert server.shown(MODEL)["queued"] == 0


def test_logits_in_a_batch_are_those_of_a_sequence_alone():
    model = models.load(MODEL, context=256)
    text = model.tokenizer.encode(" ".join(f"Room {n} is free." for n in range(60)))
    texts = [text[:40] + text[50 * n :][:90] for n in range(6)]  # Together they pass the cache.
    alone = [model.logits(ids) for ids in texts]
    open_ones = {model.sequence(ids[:50]): n for n, ids in enumerate(texts)}
    worst = 0
    while model.engine.has_work:
        for sequence in filter(lambda x: x.is_ready, model.engine.step()):
            ids, expected = texts[n := open_ones[sequence]], alone[n][len(sequence) - 1]
            worst = max(
                worst, np.linalg.norm(sequence.logits - expected) / np.linalg.norm(expected)
            )
            if len(sequence) < len(ids):
                sequence.append(ids[len(sequence)])
            else:
                sequence.close()
    assert model.engine.preemptions and all(x.reused for x in list(open_ones)[1:])
    assert worst < 1e-4

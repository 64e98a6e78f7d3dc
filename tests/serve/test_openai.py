"""The `openai` client against a real server. Expected values are Transformers'."""

import base64
import io
import json
import socket
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import openai
import pytest
import torch
from playwright.sync_api import expect
from sentence_transformers import SentenceTransformer
from support import tiny_smolvlm
from support.browser import chromium, tab
from support.manual import examples
from support.service import Server, wait_until
from support.tiny_families import WORDS, save_bert
from support.tiny_llama import reference_greedy, reference_logits, reference_tokenizer, save_llama

import lumora as lm
from lumora.cli import main

HELLO = [{"role": "user", "content": "Hello"}]
ENDLESS = {"ignore_eos": True}
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 8},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "pets": {"type": "array", "items": {"enum": ["cat", "dog"]}, "maxItems": 2},
    },
    "required": ["name", "age", "pets"],
    "additionalProperties": False,
}
HELD = {"type": "json_schema", "json_schema": {"name": "person", "schema": SCHEMA, "strict": True}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("openai")


@pytest.fixture(scope="module")
def llama(folder):
    return save_llama(folder / "llama")


@pytest.fixture(scope="module")
def server(folder, llama):
    (folder / "vlm").mkdir()
    others = save_bert(folder / "bert"), tiny_smolvlm.save_smolvlm(folder / "vlm")
    flags = "--device", "reference", "--admin-key", "secret", "--search", 0
    server = Server(folder / "data", llama, *others, *flags)
    yield server
    server.stop()


@pytest.fixture
def client(server):
    return server.openai()


def prompt_of(llama):
    return (
        reference_tokenizer(llama).apply_chat_template(HELLO, add_generation_prompt=True).input_ids
    )


def chat(client, **fields):
    return client.chat.completions.create(**{"model": "llama", "messages": HELLO} | fields)


def tokens_of(choice):
    return [bytes(x.bytes) for x in choice.logprobs.content]


def test_models_keys_and_errors(server, client):
    assert {x.id for x in client.models.list()} == {"llama", "bert", "vlm"}
    assert client.models.retrieve("llama").object == "model"
    with pytest.raises(openai.NotFoundError) as caught:
        chat(client, model="gpt-4o")
    assert caught.value.code == "model_not_found"
    with pytest.raises(openai.AuthenticationError):
        chat(client.with_options(api_key="wrong"))
    with pytest.raises(openai.BadRequestError, match="does not answer"):
        chat(client, model="bert")
    with pytest.raises(openai.BadRequestError) as caught:
        chat(client, messages=[{"role": "user", "content": "x" * 600}], stream=True)
    assert caught.value.code == "context_length_exceeded"
    broken = server.http.post("/v1/chat/completions", content="{").json()["error"]
    assert set(broken) == {"message", "type", "param", "code"}


def test_greedy_text_and_log_probabilities(client, llama):
    ids = prompt_of(llama)
    expected = reference_greedy(llama, ids, 5)
    rows = torch.tensor(reference_logits(llama, ids + expected[:-1])[-5:]).log_softmax(-1)
    answer = chat(client, temperature=0, max_tokens=5, logprobs=True, top_logprobs=3)
    assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (len(ids), 5)
    entries = answer.choices[0].logprobs.content
    tops = [[x.logprob for x in entry.top_logprobs] for entry in entries]
    np.testing.assert_allclose(tops, rows.topk(3).values, atol=1e-4)
    text = reference_tokenizer(llama).decode(expected).rstrip("\N{REPLACEMENT CHARACTER}")
    assert answer.choices[0].message.content == text


def test_a_seed_holds_whoever_else_is_calling(client):
    def sampled(seed):
        answer = chat(client, seed=seed, n=2, max_tokens=6, logprobs=True, extra_body=ENDLESS)
        return [tokens_of(choice) for choice in answer.choices]

    alone = [sampled(seed) for seed in range(3)]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(sampled, range(3))) == alone
    assert len({tuple(tokens) for choices in alone for tokens in choices}) == 6


def test_penalties_follow_openais_formula(client, llama):
    ids, counts, bias = prompt_of(llama), np.zeros(259), np.zeros(259)
    bias[[64, 65]] = 9
    for _ in range(8):
        logits = reference_logits(llama, ids)[-1] + bias - 1.5 * counts - 0.5 * (counts > 0)
        ids.append(int(logits.argmax()))
        counts[ids[-1]] += 1
    fields = {"frequency_penalty": 1.5, "presence_penalty": 0.5, "logit_bias": {64: 9, 65: 9}}
    text = chat(client, temperature=0, max_tokens=8, **fields).choices[0].message.content
    assert text == reference_tokenizer(llama).decode(ids[-8:]).rstrip("\N{REPLACEMENT CHARACTER}")


def test_even_a_random_model_keeps_to_a_schema(client):
    for choice in chat(client, n=12, seed=0, response_format=HELD).choices:
        jsonschema.validate(json.loads(choice.message.content), SCHEMA)


def test_tokens_are_metered_and_a_caller_that_leaves_frees_its_pages(server, client):
    def metered():
        (row,) = server.usage("llama") or [{}]
        return np.array([row.get(x, 0) for x in ("input_tokens", "output_tokens")])

    before, usage = metered(), chat(client, max_tokens=3, extra_body=ENDLESS).usage
    assert (metered() - before).tolist() == [usage.prompt_tokens, 3]
    with chat(client, stream=True, extra_body=ENDLESS) as stream:
        next(stream)
        assert server.metric("used_pages", "llama") > 0
    wait_until(lambda: server.metric("used_pages", "llama") == 0)
    assert 3 < (metered() - before)[1] < 500
    for name in ("time_to_first_token_seconds", "tokens_per_second"):
        assert server.metric(f"{name}_sum", "llama") > 0


def test_a_key_reuses_its_own_prefixes_and_no_other_keys(server, client, capsys):
    def with_new_key():
        assert main(["keys", "add", "team", "--data", str(server.data)]) == 0
        return client.with_options(api_key=capsys.readouterr().out.split()[-1])

    def completion(caller, text, **fields):
        usage = caller.completions.create(model="llama", prompt=text, max_tokens=1, **fields).usage
        return usage.prompt_tokens_details.cached_tokens

    def chat_turn(caller, text, **fields):
        answer = chat(caller, messages=[{"role": "user", "content": text}], max_tokens=1, **fields)
        return answer.usage.prompt_tokens_details.cached_tokens

    def response(caller, text, **fields):
        answer = caller.responses.create(model="llama", input=text, max_output_tokens=1, **fields)
        return answer.usage.input_tokens_details.cached_tokens

    # Whatever a caller says of itself, its key decides. The admin's number is -2.
    claims = {"user": "admin-key", "extra_body": {"owner": -2, "prompt_cache_key": "admin-key"}}
    for cached_tokens in (completion, chat_turn, response):
        cached_tokens(client, "Code 4711")
        team = with_new_key()  # It has the name of the one that was revoked.
        assert cached_tokens(team, "Code 4711", **claims) == 0
        assert cached_tokens(team, "Code 4711!") >= len("Code 4711")
        assert main(["keys", "--data", str(server.data), "revoke", "team"]) == 0


def test_embeddings(client, folder):
    texts = [WORDS[:9], WORDS]
    expected = SentenceTransformer(str(folder / "bert"), device="cpu").encode(texts)
    for form in (openai.omit, "float"):
        answer = client.embeddings.create(
            model="bert", input=texts, encoding_format=form, extra_body={"truncate": True}
        )
        np.testing.assert_allclose([x.embedding for x in answer.data], expected, atol=1e-4)


def test_a_long_text_is_embedded_only_if_truncation_is_asked_for(client, folder):
    def embed(text, **fields):
        return (
            client.embeddings.create(model="bert", input=["a", text], extra_body=fields)
            .data[1]
            .embedding
        )

    peer = SentenceTransformer(str(folder / "bert"), device="cpu")
    long, gap = "the dog " * 9, " " * 100_000
    for text, length in [
        (long, "20"),
        (gap + long + gap, "20"),
        (long * 2000, "over"),
        ([5] * 13, "13"),
    ]:
        message = rf"input\[1\] .*has {length} .*tokens, but the limit is 12"
        with pytest.raises(openai.BadRequestError, match=message) as caught:
            embed(text)
        assert (caught.value.param, caught.value.code) == ("input", "context_length_exceeded")
    for text, fields, kept in [
        (gap + "a cat" + gap, {}, "a cat"),
        (long * 2000, {"truncate_prompt_tokens": -1}, long),
        (long * 2000 + "a cat", {"truncate_prompt_tokens": 4, "truncation_side": "left"}, "a cat"),
    ]:
        np.testing.assert_allclose(embed(text, **fields), peer.encode(kept), atol=1e-4)
    np.testing.assert_allclose(embed([5] * 12 + [6], truncate=True), embed([5] * 12), atol=1e-6)
    for name, value in [("truncate_prompt_tokens", 13), ("add_special_tokens", False)]:
        with pytest.raises(openai.BadRequestError, match=name):
            embed("a", **{name: value})


def test_images_come_inline_and_no_url_is_fetched(client, folder):
    def ask(url):
        parts = [{"type": "image_url", "image_url": {"url": url}}]
        messages = [{"role": "user", "content": [*parts, {"type": "text", "text": "What is it?"}]}]
        fields = {"temperature": 0, "max_tokens": 1, "logprobs": True}
        return chat(client, model="vlm", messages=messages, **fields).choices[0].logprobs

    for seed in range(2):  # The second has the same tokens, and must not reuse the first's pages.
        (image := tiny_smolvlm.picture(20, 20, seed)).save(file := io.BytesIO(), "png")
        found = ask(f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}")
        messages = tiny_smolvlm.question([image])
        logits = tiny_smolvlm.reference_answer(folder / "vlm", messages, [image])[0]
        expected = float(torch.tensor(logits[-1]).log_softmax(-1).max())
        assert found.content[0].logprob == pytest.approx(expected, abs=1e-4)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        with pytest.raises(openai.BadRequestError, match="fetches no URL"):
            ask(f"http://127.0.0.1:{listener.getsockname()[1]}/cat.png")
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()
    with pytest.raises(openai.BadRequestError, match="image"):
        ask("data:image/png;base64,AAAA")


def test_an_exported_model_is_deployed_like_any_file(server, client, folder, llama):
    lm.export(lm.models.load(llama, device="reference"), folder / "file.lumora")
    assert server.deploy(folder / "file.lumora", "file")["url"] == f"{server.url}/v1"
    texts = [chat(client, model=x, temperature=0, max_tokens=4) for x in ("file", "llama")]
    assert texts[0].choices == texts[1].choices
    server.http.delete("/api/deployments/file")


def test_the_chat_box(server):
    with chromium() as browser, tab(browser) as page:
        page.goto(server.url)
        page.get_by_label("API key").fill("secret")
        page.keyboard.press("Enter")
        page.get_by_label("Model", exact=True).select_option("llama")
        box, markup = page.get_by_label("Message"), "<img src=x onerror=alert(1)>"
        box.fill(markup)
        box.press("Enter")
        expect(page.locator("#chat-log .user")).to_have_text(markup)
        expect(page.locator("#chat-log .assistant")).not_to_be_empty()
        page.get_by_role("button", name="New chat").click()
        expect(page.get_by_role("button", name="Send")).to_be_visible()
        box.fill("x" * 700)
        box.press("Enter")
        expect(page.locator("#chat-error")).to_contain_text("maximum context length is 600")
        expect(box).to_have_value("x" * 700)
        expect(page.locator("#chat-log")).to_be_empty()
        box.fill("x" * 575)
        box.press("Enter")
        expect(page.locator("#chat-rate")).to_contain_text("tokens in")


def test_the_example_in_the_manual(client, capsys):
    code = examples("docs/openai.md").replace("http://127.0.0.1:8000/v1", str(client.base_url))
    code = code.replace("stream=True", "stream=True, temperature=0")  # A draw may end at once.
    exec(code.replace("unused", client.api_key).replace("SmolLM2-135M-Instruct", "llama"), {})
    assert capsys.readouterr().out

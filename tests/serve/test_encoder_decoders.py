"""Speech and T5 on a real server, through the `openai` client."""

import json
import os
import socket
import subprocess
from urllib.parse import urlsplit

import numpy as np
import openai
import pytest
import torch
import transformers
from support.browser import chromium, tab
from support.service import Server
from support.tiny_families import WORDS
from support.tiny_speech import chirp, encoded, save_whisper

from lumora import models
from lumora.serve.protocol import WorkerMessage
from lumora.serve.worker.handler import WorkerRequest
from lumora.serve.worker.openai.transcriptions import TranscriptionHandler

WAV, ROUTE = encoded(chirp(3)[None]), "/v1/audio/transcriptions"
PROMPT = "the cat sat on the mat and then the dog ran under a bridge ."
FORM = "multipart/form-data; boundary=cut"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("encoder decoders")


@pytest.fixture(scope="module")
def whisper(folder):
    return models.load(save_whisper(folder / "whisper"), device="reference")


@pytest.fixture(scope="module")
def t5(folder):
    """Transformers' own tokenizer and model."""
    pieces = ["<pad>", "</s>", "<unk>", *(f"▁{word}" for word in WORDS.split()), *"▁</s>"]
    tokenizer = transformers.T5Tokenizer([(x, -1.0) for x in pieces], extra_ids=0)
    sizes = dict(d_model=16, d_kv=8, d_ff=24, num_layers=1, num_heads=2, initializer_factor=3.0)
    torch.manual_seed(0)
    config = transformers.T5Config(vocab_size=len(pieces), decoder_start_token_id=0, **sizes)
    model = transformers.T5ForConditionalGeneration(config).eval()
    for part in (tokenizer, model):
        part.save_pretrained(folder / "t5")
    models.load(folder / "t5", device="reference")  # The worker then need not import PyTorch.
    return tokenizer, model


@pytest.fixture(scope="module")
def server(folder, whisper, t5):
    flags = "--device", "reference", "--search", 0, "--context", 6
    server = Server(folder / "data", folder / "whisper", folder / "t5", *flags)
    yield server
    server.stop()


def form(**fields):
    start = b'--cut\r\nContent-Disposition: form-data; name="%s"\r\n\r\n'
    return b"".join(start % k.encode() + x + b"\r\n" for k, x in fields.items()) + b"--cut--\r\n"


def test_every_format_has_the_transcription(server, whisper):
    def transcribe(**fields):
        return server.openai().audio.transcriptions.create(model="whisper", file=WAV, **fields)

    expected = whisper.transcribe(WAV)
    assert expected.text and expected.segments[-1].end > 2  # That is the second window.
    found = transcribe()
    assert (found.text, found.usage.seconds) == (expected.text, 3)
    texts = {"text": f"{expected.text}\n", "srt": expected.srt(), "vtt": expected.vtt()}
    assert {name: transcribe(response_format=name) for name in texts} == texts
    found = transcribe(response_format="verbose_json", timestamp_granularities=["segment"])
    assert (found.language, found.duration) == (expected.language, 3)
    assert [x.model_dump(exclude={"id", "seek"}) for x in found.segments] == [
        x._asdict() for x in expected.segments
    ]
    tokens = sum(len(x.tokens) for x in expected.segments)
    assert [(x["requests"], x["output_tokens"]) for x in server.usage("whisper")] == [
        (5, 5 * tokens)
    ]


def test_language_prompt_and_translation_reach_the_model(server, whisper):
    audio, plain = server.openai().audio, whisper.transcribe(WAV)
    other = {"en": "de", "de": "en"}[plain.language]
    for route, fields, task in [
        (audio.transcriptions, {"language": other}, "transcribe"),
        (audio.transcriptions, {"prompt": "Hi"}, "transcribe"),
        (audio.translations, {}, "translate"),
    ]:
        found = route.create(model="whisper", file=WAV, response_format="srt", **fields)
        assert found == whisper.transcribe(WAV, task=task, **fields).srt() != plain.srt()


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"timestamp_granularities": ["word"]}, "timestamp_granularities 'word' is not impl"),
        ({"include": ["logprobs"]}, r"include\[\] is not implemented"),
        ({"stream": True}, "stream is not implemented"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"temperature": 2}, "temperature"),
        ({"language": "xx"}, "'xx' is not one of"),
        ({"file": b""}, "empty, damaged or not audio"),
        ({"model": "t5"}, "does not answer /v1/audio/transcriptions"),
    ],
)
def test_mistakes_are_refused_by_name(server, fields, message):
    with pytest.raises(openai.BadRequestError, match=message):
        server.openai().audio.transcriptions.create(**{"model": "whisper", "file": WAV} | fields)


@pytest.mark.parametrize(
    ("body", "content_type", "message"),
    [
        (b"{}", "application/json", "must be multipart/form-data"),
        (b"hello", FORM, "form"),
        (form(file=WAV)[:-99], FORM, "cut short"),
        (form(prompt=b"Hi"), FORM, "needs a recording"),
        (form(file=WAV, prompt=b"\xff"), FORM, "prompt is not UTF-8"),
        (form(file=WAV).removesuffix(b"--cut--\r\n") + form(file=WAV), FORM, "given 2 times"),
    ],
    ids=range(6),
)
def test_a_bad_form_is_refused(server, body, content_type, message):
    response = server.http.post(ROUTE, content=body, headers={"Content-Type": content_type})
    assert response.status_code == 400 and message in response.json()["error"]["message"]


def test_a_recording_may_be_larger_than_other_requests(server):
    body = form(file=bytes(65 << 20), stream=b"true")
    response = server.http.post(ROUTE, content=body, headers={"Content-Type": FORM})
    assert response.json()["error"]["param"] == "stream"  # Only the worker knows that.
    with socket.create_connection(("127.0.0.1", urlsplit(server.url).port)) as connection:
        head = f"POST {ROUTE} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {257 << 20}\r\n\r\n"
        connection.sendall(head.encode())
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_recordings_take_turns_and_a_cancelled_one_stops(whisper):
    handler, requests, replies = TranscriptionHandler(whisper), [], ([], [])
    for seconds, messages in zip((60, 1), replies, strict=True):
        fields = {"route": "audio/transcriptions", "content_type": FORM}
        message = WorkerMessage(fields, form(file=encoded(chirp(seconds)[None])))
        requests.append(WorkerRequest(message, messages.append))
        handler.submit(requests[-1])
    while not any(x.is_last for x in replies[1]):
        handler.step()
    assert replies[1][-1].payload and replies[0] and not replies[0][-1].is_last
    requests[0].is_cancelled = True
    handler.step()
    assert replies[0][-1].fields["usage"]["seconds"] > 0 and handler.max_wait() is None


@pytest.mark.slow
def test_the_command_that_the_page_shows_for_speech_works(server, whisper, folder):
    (folder / "speech.wav").write_bytes(WAV)
    script = """async (deployment) => {
        const { endpoint } = await import("/page/endpoint.js");
        return endpoint(deployment, { keyless: true })[1].querySelector("pre").textContent;
    }"""
    with chromium() as browser, tab(browser) as page:
        page.goto(server.url)
        command = ["sh", "-c", page.evaluate(script, server.shown("whisper"))]
    variables = os.environ | {"no_proxy": "*"}
    output = subprocess.run(command, env=variables, cwd=folder, capture_output=True).stdout
    assert json.loads(output)["text"] == whisper.transcribe(WAV).text


def test_an_encoder_takes_the_prompt_and_leaves_the_context_to_the_answer(server, t5):
    (tokenizer, peer), client = t5, server.openai()
    inputs = tokenizer(PROMPT, return_tensors="pt")
    options = dict(max_new_tokens=6, repetition_penalty=5.0, eos_token_id=-1)
    expected = peer.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True)
    ids, text = expected.sequences[0, 1:], tokenizer.decode(expected.sequences[0], True)
    fields = {"temperature": 0, "extra_body": {"ignore_eos": True, "repetition_penalty": 5.0}}
    completion = client.completions.create(model="t5", prompt=PROMPT, logprobs=0, **fields)
    system, _, user = PROMPT.partition(" and")
    messages = [{"role": "system", "content": system}, {"role": "user", "content": f"and{user}"}]
    chat = client.chat.completions.create(model="t5", messages=messages, **fields)
    assert completion.choices[0].text == chat.choices[0].message.content == text
    logprobs = torch.cat(expected.logits).log_softmax(-1)[range(6), ids]
    np.testing.assert_allclose(completion.choices[0].logprobs.token_logprobs, logprobs, atol=1e-4)
    for answer in (completion, chat):
        assert (answer.usage.prompt_tokens, answer.usage.completion_tokens) == (16, 6)
        assert answer.choices[0].finish_reason == "length"
    assert server.usage("t5")[0]["input_tokens"] == 32 == 2 * inputs.input_ids.numel()


def test_what_a_model_with_no_chat_template_is_given(server, t5):
    def chat(content, **fields):
        messages = [{"role": "user", "content": content}]
        return server.openai().chat.completions.create(model="t5", messages=messages, **fields)

    # As text, </s> is a space and four characters, and the end token follows.
    assert chat("</s>", max_tokens=1).usage.prompt_tokens == 6
    with pytest.raises(openai.BadRequestError, match=r"the prompt has 5001: shorten it$"):
        chat("a " * 5000)
    with pytest.raises(openai.BadRequestError, match="tools for this model"):
        chat("a", tools=[{"type": "function", "function": {"name": "f"}}])
    with pytest.raises(openai.BadRequestError, match="response_format"):
        chat("a", response_format={"type": "json_object"})

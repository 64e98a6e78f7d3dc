"""`generate` and `chat`, against Transformers."""

import json
import signal
import subprocess
import sys

import pytest
from support.tiny_llama import edit_json, reference_greedy, reference_tokenizer

from lumora.models import Tokenizer

SHORT = ("--device", "reference", "--max-tokens", 12)


def user(text):
    return {"role": "user", "content": text}


def expected_answer(folder, prompt):
    """The text and the tokens that follow plain text or messages."""
    tokenizer = reference_tokenizer(folder)
    if isinstance(prompt, str):
        ids = tokenizer.encode(prompt)
    else:
        ids = tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]
    tokens = reference_greedy(folder, ids, 12)
    return tokenizer.decode(tokens, skip_special_tokens=True).rstrip("\ufffd"), tokens


@pytest.fixture
def answer(lumora):
    def run(folder, *arguments, **options):
        result = lumora("generate", folder, *SHORT, "--json", *arguments, **options)
        assert result.status == 0, result.err
        return json.loads(result.out)

    return run


def test_text_goes_to_stdout_and_rates_to_stderr(lumora, tiny):
    status, out, err = lumora("generate", tiny, "[bold]Hi[/]", *SHORT, "--system", "Be brief.")
    messages = [{"role": "system", "content": "Be brief."}, user("[bold]Hi[/]")]
    assert (status, out) == (0, expected_answer(tiny, messages)[0] + "\n")
    assert "tokens/s, cut short by --max-tokens" in err


def test_raw_and_json(answer, tiny):
    record = answer(tiny, "Once", "--raw")
    assert (record["text"], record["tokens"]) == expected_answer(tiny, "Once")
    assert (record["prompt_tokens"], record["finish_reason"]) == (5, "max_tokens")
    assert record["first_token_seconds"] > 0 and record["decode_tokens_per_second"] > 0


def test_only_a_raw_prompt_can_spell_a_control_token(answer, tiny):
    assert answer(tiny, "<|end|>")["prompt_tokens"] == answer(tiny, "1234567")["prompt_tokens"]
    assert answer(tiny, "<|end|>", "--raw")["prompt_tokens"] == 2


def test_a_model_with_no_template_continues_the_prompt(lumora, folder):
    edit_json(folder / "tokenizer_config.json", chat_template=None)
    _, out, err = lumora("generate", folder, "Once", *SHORT)
    assert out == expected_answer(folder, "Once")[0] + "\n"
    assert "no chat template" in err


@pytest.mark.parametrize("text", ["é\nb", "é\nb\n", "\ufeffé\r\nb\r\n", "é\rb\r", "é\nb \n\n"])
def test_the_prompt_from_stdin(answer, tiny, text):
    record = answer(tiny, "-", stdin=text.encode())
    assert record["tokens"] == expected_answer(tiny, [user("é\nb")])[1]


def test_each_way_to_finish(answer, folder):
    text, tokens = expected_answer(folder, "Once")
    stop = next(letter for letter in text[1:] if letter.isascii())
    record = answer(folder, "Once", "--raw", "--stop", "never", f"--stop={stop}")
    assert (record["text"], record["finish_reason"]) == (text.partition(stop)[0], "stop")
    record = answer(folder, "Once", "--raw", "--context", 7)
    assert (record["tokens"], record["finish_reason"]) == (tokens[:3], "context")
    edit_json(folder / "generation_config.json", eos_token_id=tokens[0])
    record = answer(folder, "Once", "--raw")
    assert (record["text"], record["finish_reason"]) == ("", "end")


def test_sampling_options(answer, tiny):
    def sample(*options):
        return answer(tiny, "Once", "--raw", "--temperature", 2, *options)["tokens"]

    assert sample("--seed", 1) == sample("--seed", 1) != sample("--seed", 2)
    assert sample("--top-k", 1) == sample("--top-p", 0.001) == expected_answer(tiny, "Once")[1]


def test_sampling_options_default_to_the_checkpoints(answer, lumora, folder):
    def sample(*options):
        return answer(folder, "Once", "--raw", "--temperature", 2, "--seed", 1, *options)["tokens"]

    free, greedy = sample(), expected_answer(folder, "Once")[1]
    said = expected_answer(folder, [user("Hi")])[0]
    edit_json(folder / "generation_config.json", do_sample=True, top_k=1, min_p=1.0)
    assert sample("--top-k", 0) == sample("--min-p", 0) == greedy != free
    assert sample("--top-k", 0, "--min-p", 0) == free
    assert lumora("chat", folder, *SHORT, "--temperature", 2, stdin=b"Hi\n").out == said + "\n"


@pytest.mark.parametrize(("start", "end"), [("", "\n"), ("\ufeff", "\r\n"), ("", "\r")])
def test_chat_remembers_until_reset(lumora, tiny, start, end):
    lines = (start + "Hi\n\nMore\n/reset\nHi\n/quit\nUnheard\n".replace("\n", end)).encode()
    status, out, _ = lumora("chat", tiny, *SHORT, stdin=lines)
    first = expected_answer(tiny, [user("Hi")])[0]
    messages = [user("Hi"), {"role": "assistant", "content": first}, user("More")]
    assert (status, out) == (0, f"{first}\n{expected_answer(tiny, messages)[0]}\n{first}\n")


def test_a_long_chat_forgets_its_oldest_turns(lumora, tiny, monkeypatch):
    seen, encode = [], Tokenizer.encode_chat
    monkeypatch.setattr(Tokenizer, "encode_chat", lambda *a: seen.append(a[1]) or encode(*a))
    options = ("--context", 100, "--system", "S")
    status, _, err = lumora("chat", tiny, *SHORT, *options, stdin=b"1\n2\n3\n4\n5\n")
    assert (status, err.count("[prompt:")) == (0, 5)
    assert "oldest messages are forgotten" in err
    assert [message["role"] for message in seen[-1][:2]] == ["system", "user"]
    assert user("1") not in seen[-1] and seen[-1][-1] == user("5")


def start(*arguments, python=()):
    command = [sys.executable, *python, "-m", "lumora", *map(str, arguments)]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    # A test run in the background inherits an ignored SIGINT, and would pass that on.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        return subprocess.Popen(command, **pipes)
    finally:
        signal.signal(signal.SIGINT, previous)


def test_a_closed_pipe_ends_quietly(tiny):
    with start("generate", tiny, "-", *SHORT) as process:
        process.stdout.close()
        process.stdin.write(b"Hi")
        process.stdin.close()
        assert process.stderr.read() == b""


def test_ctrl_c_ends_quietly(tiny):
    with start("chat", tiny, *SHORT) as process:
        process.stdin.write(b"Hi\n")
        process.stdin.flush()
        assert process.stderr.readline().startswith(b"[prompt:")
        process.send_signal(signal.SIGINT)
        assert (process.wait(60), process.stderr.read()) == (130, b"")


def test_generating_imports_nothing_heavy(tiny):
    with start("generate", tiny, "Hi", "--raw", *SHORT, python=("-X", "importtime")) as process:
        log = process.communicate()[1].decode()
    imported = {line.rpartition("|")[2].strip() for line in log.splitlines()}
    assert process.returncode == 0 and "tokenizers" in imported
    assert not imported & {"torch", "transformers", "huggingface_hub", "jinja2", "rich", "egglog"}


def test_a_draft_model_and_no_speculation_give_the_same_answer(lumora, answer, tiny, folder):
    expected = expected_answer(tiny, [user("Hi")])[1]
    assert answer(tiny, "Hi", "--draft", folder)["tokens"] == expected
    assert answer(tiny, "Hi", "--no-speculate")["tokens"] == expected
    assert lumora("generate", tiny, "Hi", "--draft", folder, "--no-speculate").status == 2
    status, _, err = lumora("chat", tiny, *SHORT, "--draft", folder / "missing")
    assert status == 1 and "missing" in err

"""`lumora finetune`, and the commands that use its adapter."""

import json
from contextlib import closing

from support.adapters import chat, write_lines
from support.tiny_llama import save_llama


def test_an_adapter_changes_what_generate_and_chat_answer(lumora, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TTY_COMPATIBLE", "0")
    model = save_llama(tmp_path / "model", num_hidden_layers=1)
    data = write_lines(tmp_path / "data", [chat("a", "zzzzzzzz"), chat("a")])
    settings = ["--epochs", 12, "--learning-rate", 0.03, "--max-length", 25, "--held-out", data]
    command = ["finetune", model, data, *settings, "--device", "reference"]
    status, out, err = lumora(*command)
    assert status == 0 and out.startswith("held-out loss: ") and out.endswith("adapter: adapter\n")
    for news in (
        "1 line cut to 25 tokens (line 1)",
        "tokens (line 2)",
        "12/12 recent mean loss",
    ):
        assert news in err

    options = ["--device", "reference", "--max-tokens", 4, "--adapter", "adapter"]
    assert lumora("generate", model, "a", *options[:-2]).out != " zzz\n"
    assert lumora("generate", model, "a", *options, "--quantize", "q8").out == " zzz\n"
    assert lumora("chat", model, *options, stdin=b"a\n").out == " zzz\n"

    again = json.loads(lumora(*command, "--resume", "--json").out)
    assert f"{again['loss_before']:.4f} before, {again['loss_after']:.4f} after" in out


def test_a_terminal_gets_a_bar(capsys, monkeypatch):
    from lumora.cli.progress import TrainingProgress

    for name, value in {"TTY_COMPATIBLE": "1", "TTY_INTERACTIVE": "1", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)
    with closing(TrainingProgress()) as progress:
        progress.step(1, 2, 3.0)
        progress.step(2, 2, 2.0)
    out, err = capsys.readouterr()
    assert not out and "━" in err and "2/2" in err and "loss 2.5000" in err


def test_a_bad_line_ends_in_one_line(lumora, tiny, tmp_path):
    data = write_lines(tmp_path / "data", [chat("a", "b"), {"txt": "a"}])
    status, out, err = lumora("finetune", tiny, data, "--output", tmp_path / "out")
    assert (status, out, err.count("\n")) == (1, "", 1) and "data, line 2: " in err
    assert not (tmp_path / "out").exists()

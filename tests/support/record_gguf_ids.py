"""Makes fixtures/gguf-token-ids.json: two small vocabularies, and llama.cpp's ids for some texts.

    python tests/support/record_gguf_ids.py PATH/TO/llama-tokenize BUILD_NUMBER

The vocabularies are trained on the texts themselves with no pre-tokenizer, so that their merges
cross every place where one might cut, and a wrong cut changes the ids.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import tokenizers
from tokenizers import pre_tokenizers, trainers

FIXTURE = Path(__file__).parents[1] / "fixtures" / "gguf-token-ids.json"
TEXTS = [
    "Hello, world! I'm sure it's fine; they'RE not, we'Ll see. camelCaseHTTP o'clock 'tis",
    "  two\tthree   four\n\n five \r\n\r\n\t\n six" + " " * 11 + "seven \u00a0\u3000x\u2028 ",
    "1 12 123 1234 1234567 3.14159 x86_64 $5+<=>^~|` a/b//\n/ \u00b2\u00bd\u0663\u0664 ...!?\n",
    "naïve cafe\u0301 Straße ÉCOLE Привет Мир 你好世界。한국어 مرحبا हिन्दी 🦙👩\u200d💻 \u2581x",
    "<|im_start|>user\n hi<|im_end|> <think>a</think><think> <|im_end <|im_end|><|im_end|>b",
    " ",
]
UNSEEN = "zq\x01\x7f ŉ 𝔘 ß's"  # noqa: RUF001
# Their types: unknown is 2, control 3, and user-defined 4.
SPECIAL = {"<unk>": 2, "<s>": 3, "</s>": 3, "<|im_start|>": 3, "<|im_end|>": 3, "<think>": 4}
SPLITTINGS = "default gpt-2 smollm llama-bpe dbrx qwen2 tekken gpt-4o deepseek-coder".split()  # noqa: SIM905


def _trained(size, pre_tokenizer, alphabet):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer
    trainer = trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, max_token_length=7)
    tokenizer.train_from_iterator(TEXTS, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return [token for token in model["vocab"] if token not in SPECIAL], model["merges"]


def _vocabularies():
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokens, merges = _trained(480, as_bytes, pre_tokenizers.ByteLevel.alphabet())
    tokens += [word for word in ["Ġworld", "Hello", "Ġfine"] if word not in tokens]  # No merges.
    byte_level = {
        "model": "gpt2",
        "tokens": [*SPECIAL, *tokens],
        "token_type": [*SPECIAL.values(), *[1] * len(tokens)],
        "merges": [" ".join(pair) for pair in merges],
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    tokens, _ = _trained(260, pre_tokenizers.Metaspace(split=False), [])
    runs = ["\u2581" * count for count in range(2, 6)]  # As in Llama 2, these have equal scores.
    tokens = [token for token in tokens if token not in runs]
    fallback = [f"<0x{byte:02X}>" for byte in range(256)]
    first = len(SPECIAL) + len(fallback)
    sentencepiece = {
        "model": "llama",
        "tokens": [*SPECIAL, *fallback, *tokens, *runs],
        "token_type": [*SPECIAL.values(), *[6] * 256, *[1] * len(tokens + runs)],
        "scores": [0.0] * first + [-float(i) for i in range(len(tokens))] + [-1e9] * len(runs),
    }
    return {"gpt2": byte_level, "llama": sentencepiece}


def write_vocabulary(path, settings):
    writer = gguf.GGUFWriter(path, "llama")
    for key, value in settings.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else None
        kind = kind or gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"tokenizer.ggml.{key}", value, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


def main(program, build):
    vocabularies, texts, cases = _vocabularies(), [*TEXTS, UNSEEN], []
    changes = [("gpt2", {"pre": name}) for name in SPLITTINGS]
    changes += [("gpt2", {"pre": "llama-bpe", "add_bos_token": False})]
    changes += [("gpt2", {"pre": "qwen2", "add_bos_token": True, "add_eos_token": True})]
    changes += [("llama", {}), ("llama", {"add_space_prefix": False})]
    with tempfile.TemporaryDirectory() as folder:
        for kind, settings in changes:
            path = write_vocabulary(Path(folder, "v.gguf"), vocabularies[kind] | settings)
            command = [program, "-m", path, "--stdin", "--ids", "--no-escape", "--log-disable"]
            runs = (subprocess.check_output(command, input=text.encode()) for text in texts)
            cases.append({"kind": kind, "settings": settings, "ids": [*map(json.loads, runs)]})
    note = f"Made by tests/support/{Path(__file__).name}, with llama-tokenize of build {build}."
    recorded = {"note": note, "texts": texts, "vocabularies": vocabularies, "cases": cases}
    FIXTURE.write_text(json.dumps(recorded, separators=(",", ":")) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])

"""The text commands on other families than Llama, and `generate --image`."""

import json

import pytest
from support.tiny_decoders import save_family
from support.tiny_llama import reference_greedy, reference_tokenizer
from support.tiny_smolvlm import picture, question, reference_answer, save_smolvlm

QUICK = "--device", "reference", "--max-tokens", 3


@pytest.fixture(scope="module")
def smolvlm(tmp_path_factory):
    return save_smolvlm(tmp_path_factory.mktemp("smolvlm"))


def test_generate_and_chat_with_experts(lumora, tmp_path):
    folder = save_family(tmp_path, "qwen3_moe")
    tokenizer = reference_tokenizer(folder)
    chat = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Hi"}], add_generation_prompt=True
    )
    tokens = reference_greedy(folder, chat["input_ids"], 3)
    assert json.loads(lumora("generate", folder, "Hi", "--json", *QUICK).out)["tokens"] == tokens
    whole_characters = tokenizer.decode(tokens).rstrip("\ufffd")
    assert lumora("chat", folder, *QUICK, stdin=b"Hi\n").out == whole_characters + "\n"


@pytest.mark.parametrize("sizes", [[], [(30, 9), (9, 20)]], ids=str)
def test_generate_with_images(lumora, smolvlm, tmp_path, sizes):
    images, options = [picture(*size) for size in sizes], []
    for number, image in enumerate(images):
        image.save(path := tmp_path / f"{number}.png")
        options += ["--image", path]
    record = json.loads(lumora("generate", smolvlm, "Say", "--json", *options, *QUICK).out)
    logits, tokens = reference_answer(smolvlm, question(images, "Say"), images, 3)
    assert (record["tokens"], record["prompt_tokens"]) == (tokens, len(logits))
    if not images:
        assert lumora("chat", smolvlm, *QUICK, stdin=b"Say\n").out == record["text"] + "\n"


def test_image_mistakes_are_refused_before_the_weights_are_read(lumora, smolvlm, folder, tmp_path):
    picture(8, 8).save(path := tmp_path / "image.png")
    (folder / "model.safetensors").unlink()
    for model, image, phrase in [(folder, path, "takes only text"), (smolvlm, "no.png", "no.png")]:
        status, out, err = lumora("generate", model, "Say", "--image", image)
        assert (status, out, err.count("\n")) == (1, "", 1)
        assert phrase in err

"""Tiny random Llama checkpoints, saved by Transformers, and what Transformers makes of them."""

import json

import numpy as np
import tokenizers
import torch
import transformers
from tokenizers import decoders, pre_tokenizers, processors

BOS, EOS, END_OF_TURN = 256, 257, 258
VOCABULARY = 259
# Every test shares these shapes where it can, and so shares their compiled kernels.
CONFIG = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 600,
    "initializer_range": 0.2,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ message.role }}: {{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)

transformers.logging.disable_progress_bar()


def save_llama(folder, *, dtype=torch.float32, shard_size="1GB", **settings):
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**CONFIG | settings))
    for name, parameter in model.named_parameters():
        # Norms start as ones and biases as zeros, which would hide their being left out.
        if parameter.ndim == 1:
            torch.nn.init.normal_(parameter, float("norm" in name), 0.2)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    save_tokenizer(folder)
    return folder


def save_tokenizer(folder, template=TEMPLATE):
    """One token for each byte, so that every character outside ASCII spans tokens."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    model = tokenizers.models.BPE({letter: i for i, letter in enumerate(alphabet)}, [])
    tokenizer = tokenizers.Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", "<|end|>"])
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", BOS)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def edit_json(path, **changes):
    """Change the settings in a JSON file. None removes one."""
    values = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: x for key, x in values.items() if x is not None}))


def random_ids(count, seed=0):
    return np.random.default_rng(seed).integers(256, size=count).tolist()


def reference_model(name):
    return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def reference_tokenizer(folder):
    return transformers.PreTrainedTokenizerFast.from_pretrained(folder)


def reference_logits(name, ids):
    with torch.no_grad():
        return reference_model(name)(torch.tensor([ids])).logits[0].numpy()


def reference_greedy(name, ids, count):
    """The next `count` tokens, past any end token."""
    model, ids = reference_model(name), torch.tensor([ids])
    model.generation_config.eos_token_id = None
    mask = torch.ones_like(ids)
    tokens = model.generate(ids, attention_mask=mask, max_new_tokens=count, do_sample=False)
    return tokens[0, ids.shape[1] :].tolist()


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def worst_row_error(actual, expected):
    """The largest `relative_error` of a row, so that one bad position cannot hide among many."""
    assert actual.shape == expected.shape and len(actual) > 0
    return np.max([*map(relative_error, actual, expected)])


def run_together(model, texts, prompts):
    """The logits after each text's prompt and each later token. A step's size comes too."""
    sequences = [model.sequence(ids[:count]) for ids, count in zip(texts, prompts, strict=True)]
    rows, widths = [[] for _ in texts], []
    while model.engine.has_work:
        widths.append(len(ran := model.engine.step()))
        for sequence in (x for x in ran if x.is_ready):
            rows[place := sequences.index(sequence)].append(sequence.logits)
            if len(sequence) < len(texts[place]):
                sequence.append(texts[place][len(sequence)])
            else:
                sequence.close()
    return sequences, rows, widths


def assert_as_alone(folder, texts, rows):
    reference = reference_model(folder)
    for ids, logits in zip(texts, rows, strict=True):
        assert logits
        with torch.no_grad():
            expected = reference(torch.tensor([ids])).logits[0, -len(logits) :]
        np.testing.assert_allclose(logits, expected, atol=1e-4, rtol=0)

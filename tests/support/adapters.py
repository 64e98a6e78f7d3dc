"""Adapters that PEFT makes, what it makes of ours, and data to train them on."""

import json

import peft
import torch
from support.tiny_llama import reference_model


def peft_model(model, **settings):
    """Both factors are random, so that the adapter changes the logits."""
    torch.manual_seed(1)
    config = peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **settings)
    return peft.get_peft_model(reference_model(model), config)


def peft_logits(model, adapter, ids):
    with torch.no_grad():
        adapted = peft.PeftModel.from_pretrained(reference_model(model), adapter)
        return adapted(torch.tensor([ids])).logits[0].numpy()


def chat(*contents):
    roles = ["user", "assistant"] * len(contents)
    return {"messages": [{"role": r, "content": c} for r, c in zip(roles, contents, strict=False)]}


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_chats(path, count=12):
    return write_lines(path, [chat("n" * (i % 3) + str(i), "yes") for i in range(count)])

"""A tiny random SmolVLM, saved by Transformers, and what its processor makes of a prompt."""

import numpy as np
import torch
import transformers
from PIL import Image
from support.tiny_decoders import randomised
from support.tiny_llama import CONFIG, reference_tokenizer, save_tokenizer
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

# Like the first that SmolVLM had, it writes nothing for content that is not a list of parts.
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}:"
    "{% for part in message.content %}{% if part['type'] == 'image' %}<image>"
    "{% elif part['type'] == 'text' %}{{ part.text }}{% endif %}{% endfor %}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
_VISION = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "patch_size": 4}
_VISION |= {"num_attention_heads": 2, "image_size": 16, "initializer_range": 0.2}


def save_smolvlm(folder, **processing):
    tokenizer = reference_tokenizer(save_tokenizer(folder, TEMPLATE))
    places = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    tokenizer.add_tokens(["<global-img>", *places], special_tokens=True)
    sizes = {"size": {"longest_edge": 40}, "max_image_size": {"longest_edge": 16}}
    images = Idefics3ImageProcessorPil(**sizes | processing)
    processor = transformers.Idefics3Processor(images, tokenizer, 4, chat_template=TEMPLATE)
    processor.save_pretrained(folder)
    torch.manual_seed(0)
    config = transformers.Idefics3Config(
        text_config=CONFIG
        | {"model_type": "llama", "vocab_size": len(tokenizer), "pad_token_id": 0},
        vision_config=_VISION,
        image_token_id=processor.image_token_id,
        initializer_range=0.2,
    )
    randomised(transformers.Idefics3ForConditionalGeneration(config)).save_pretrained(folder)
    return folder


def picture(width, height, seed=0):
    return Image.fromarray(
        np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype="u1")
    )


def question(images, text="What is it?"):
    parts = [{"type": "image"} for _ in images]
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]


def reference_inputs(name, messages, images):
    processor = transformers.Idefics3Processor(
        Idefics3ImageProcessorPil.from_pretrained(name),
        transformers.AutoTokenizer.from_pretrained(name),
        **{
            key: transformers.Idefics3Processor.get_processor_dict(name)[0][key]
            for key in ("image_seq_len", "chat_template")
        },
    )
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    return processor(images or None, text, add_special_tokens=False, return_tensors="pt")


def reference_answer(name, messages, images, count=1):
    """The logits of the prompt, and the next `count` tokens."""
    model = transformers.Idefics3ForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
    model.generation_config.eos_token_id = None
    inputs, logits = reference_inputs(name, messages, images), []
    model.lm_head.register_forward_hook(lambda module, given, result: logits.append(result))
    tokens = model.generate(**inputs, max_new_tokens=count, do_sample=False, logits_to_keep=0)
    return logits[0][0].numpy(), tokens[0, -count:].tolist()

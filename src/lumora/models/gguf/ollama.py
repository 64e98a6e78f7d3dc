"""Converts the metadata of Ollama's Gemma 3 files to what llama.cpp's converter would write.

They name some settings differently and omit others, which Ollama supplies as it loads them.
"""

from collections.abc import Mapping
from typing import Any

# The vision tower and its projector, which llama.cpp keeps in a file of their own.
VISION_TENSORS = ("v.", "mm.")
_VISION_KEYS = ("gemma3.vision.", "gemma3.mm.", "gemma3.mm_")
_RENAMED = {
    "gemma3.rope.global.freq_base": "gemma3.rope.freq_base",
    "gemma3.rope.local.freq_base": "gemma3.rope.freq_base_swa",
}
_OWN_KEYS = (*_RENAMED, *_VISION_KEYS, "tokenizer.ggml.add_padding_token")
_PER_TOKEN = [f"tokenizer.ggml.{name}" for name in ("tokens", "scores", "token_type")]
# The files do not say which of Google's models they hold, so Ollama goes by the number of layers.
_LAYERS_OF_1B, _LAYERS_FROM_4B = 26, (34, 48, 62)

# Gemma's chat format. It has no system turn, so a system message opens the first user turn.
_TEMPLATE = r"""
{%- macro text_of(content) -%}
  {%- if content is string -%}{{ content | trim }}
  {%- else -%}{%- for part in content -%}{{ part.text | trim }}{%- endfor -%}
  {%- endif -%}
{%- endmacro -%}
{%- set has_system = messages[0].role == 'system' -%}
{{ bos_token }}
{%- for message in (messages[1:] if has_system else messages) -%}
  {%- if message.role not in ('user', 'assistant') -%}
    {{ raise_exception('Gemma takes one system message, then only user and assistant turns') }}
  {%- endif -%}
  {{ '<start_of_turn>user\n' if message.role == 'user' else '<start_of_turn>model\n' }}
  {%- if has_system and loop.first -%}{{ text_of(messages[0].content) }}{{ '\n\n' }}{%- endif -%}
  {{ text_of(message.content) }}{{ '<end_of_turn>\n' }}
{%- endfor -%}
{%- if add_generation_prompt -%}{{ '<start_of_turn>model\n' }}{%- endif -%}
"""
_DEFAULTS: dict[str, Any] = {
    "gemma3.attention.layer_norm_rms_epsilon": 1e-6,
    "gemma3.rope.freq_base": 1e6,
    "tokenizer.ggml.add_space_prefix": False,
    "tokenizer.chat_template": _TEMPLATE,
}


def is_gemma3(metadata: Mapping[str, Any]) -> bool:
    """Whether this is a Gemma 3 with a key that only Ollama writes."""
    is_gemma = metadata.get("general.architecture") == "gemma3"
    return is_gemma and any(key.startswith(_OWN_KEYS) for key in metadata)


def convert_gemma3_metadata(metadata: Mapping[str, Any], embeddings: int | None) -> dict[str, Any]:
    """The metadata of the text model, whose embedding table has this many rows."""
    text_only = {key: x for key, x in metadata.items() if not key.startswith(_VISION_KEYS)}
    renamed = {new: text_only.pop(old) for old, new in _RENAMED.items() if old in text_only}
    converted = _DEFAULTS | renamed | text_only
    layers = converted.get("gemma3.block_count")
    if layers in _LAYERS_FROM_4B:
        converted.setdefault("gemma3.rope.scaling.factor", 8.0)
    if layers == _LAYERS_OF_1B and converted.get("gemma3.final_logit_softcapping") == 30:
        del converted["gemma3.final_logit_softcapping"]  # The model was trained with no cap.
    for key in _PER_TOKEN:  # The last token may stand for an image, and have no embedding.
        if isinstance(converted.get(key), list):
            converted[key] = converted[key][:embeddings]
    return converted

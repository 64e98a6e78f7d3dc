"""The table of models with a recurrent state beside the KV cache, by their `model_type`."""

from lumora.models.architectures.family import Family
from lumora.models.architectures.qwen3_next import Qwen3Next, Qwen3NextConfig, Qwen35Config
from lumora.models.kinds import LANGUAGE

# A checkpoint with a vision tower may name either class. Only its language model is loaded.
_DENSE = ["Qwen3_5ForCausalLM", "Qwen3_5ForConditionalGeneration"]
_SPARSE = ["Qwen3_5MoeForCausalLM", "Qwen3_5MoeForConditionalGeneration"]
HYBRIDS = {
    "qwen3_next": Family(LANGUAGE, Qwen3NextConfig, Qwen3Next, ["Qwen3NextForCausalLM"]),
    "qwen3_5": Family(LANGUAGE, Qwen35Config, Qwen3Next, _DENSE),
    "qwen3_5_text": Family(LANGUAGE, Qwen35Config, Qwen3Next, _DENSE),
    "qwen3_5_moe": Family(LANGUAGE, Qwen35Config, Qwen3Next, _SPARSE),
    "qwen3_5_moe_text": Family(LANGUAGE, Qwen35Config, Qwen3Next, _SPARSE),
}

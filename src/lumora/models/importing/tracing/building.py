"""Builds a Transformers model from its config.json. A checkpoint's own Python is never run."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, cast

import torch
import transformers
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.models.auto import modeling_auto as auto

from lumora.errors import LumoraError
from lumora.models.importing.definition import NotImportableError
from lumora.models.kinds import CLASSIFIER, ENCODER, LANGUAGE, SPEECH, TEXT_CLASSIFIER, ModelKind

# A config may name kernels on the Hub for these, which would be downloaded and run.
PLAIN_KERNELS = {"attn_implementation": "eager", "experts_implementation": "eager"}
_UNSTATED_POSITIONS = 2048  # For a model with relative positions, such as T5, which has no limit.
_NO_REMOTE_CODE = " (a checkpoint's own Python is never run)"


@contextmanager
def quietly() -> Iterator[None]:
    """Silences Transformers' advice, and turns whatever it raises into a short reason."""
    logging = transformers.utils.logging
    verbosity, has_progress = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity(logging.CRITICAL)
    logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(), torch.no_grad(), torch.random.fork_rng(devices=[]):
            warnings.simplefilter("ignore")
            yield
    except (LumoraError, MemoryError):
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:300]
        raise NotImportableError(
            f"Transformers raises {type(error).__name__} ({reason})"
        ) from error
    finally:
        logging.set_verbosity(verbosity)
        if has_progress:
            logging.enable_progress_bar()


def read_config(folder: Path) -> Any:
    values = transformers.PreTrainedConfig.get_config_dict(folder, local_files_only=True)[0]
    if values.get("model_type") not in transformers.CONFIG_MAPPING:
        own_code = _NO_REMOTE_CODE if values.get("auto_map") else ""
        raise NotImportableError(
            f"Transformers {transformers.__version__} does not have it{own_code}"
        )
    return transformers.AutoConfig.from_pretrained(
        folder, trust_remote_code=False, local_files_only=True
    )


def model_class(config: Any, kind: ModelKind) -> Any:
    """The class that config.json names. An encoder has no head, whichever it was trained with."""
    named = [getattr(transformers, name, None) for name in config.architectures or ()]
    for name, found in zip(config.architectures or (), named, strict=True):
        if not (isinstance(found, type) and issubclass(found, transformers.PreTrainedModel)):
            own_code = _NO_REMOTE_CODE if hasattr(config, "auto_map") else ""
            raise NotImportableError(f"Transformers has no {name}{own_code}")
        # Some model types, such as InternLM3, have a config of their own for another's class.
        is_borrowed = auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type) == name
        if not (is_borrowed or isinstance(config, cast(Any, found).config_class)):
            raise NotImportableError(f"{name} is not of the model type {config.model_type}")
    if named and (kind is not ENCODER or config.architectures[0].endswith("EncoderModel")):
        return named[0]
    language_models = auto.MODEL_FOR_CAUSAL_LM_MAPPING
    if getattr(config, "is_encoder_decoder", False):
        language_models = auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING
    classes = {
        LANGUAGE: language_models,
        SPEECH: auto.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING,
        ENCODER: auto.MODEL_MAPPING,
        TEXT_CLASSIFIER: auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING,
        CLASSIFIER: auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING,
    }[kind]
    if type(config) not in classes:
        raise NotImportableError(f"Transformers does not have it as {kind.noun}")
    return classes[type(config)]


def without_weights(folder: Path, kind: ModelKind) -> Any:
    """The model in float32. Its parameters have no values, but its buffers do."""

    def on_meta(module: Any, name: str, parameter: Any) -> Any:
        if parameter is not None and not parameter.is_meta:
            return torch.nn.Parameter(parameter.to("meta"), requires_grad=False)
        return None

    config = read_config(folder)
    # The later checks would refuse these too, but only after minutes of tracing.
    layer_types = getattr(config.get_text_config(), "layer_types", None) or ()
    if "linear_attention" in layer_types or "mamba" in layer_types:
        raise NotImportableError("it has recurrent layers, which mix tokens outside attention")
    with register_module_parameter_registration_hook(on_meta):
        model = model_class(config, kind)._from_config(config, dtype=torch.float32, **PLAIN_KERNELS)
    # Whether weights are tied is for the checkpoint to say: Transformers unties any that differ.
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            setattr(module, name, torch.nn.Parameter(parameter.to("meta"), requires_grad=False))
    return model.eval()


def use_kernels(model: Any, *, attention: str, experts: str) -> None:
    """A model's parts may each have a copy of its config."""
    for module in model.modules():
        if isinstance(config := getattr(module, "config", None), transformers.PreTrainedConfig):
            config._attn_implementation, config._experts_implementation = attention, experts


def fix_positions(model: Any) -> int:
    """The most positions that the model has, and within which its rotary angles stay the same.

    Dynamic scaling and LongRoPE change every token's angles once a sequence passes some length.
    Up to it they change nothing, so their test of the length, which cannot be traced, is removed.
    """
    config = model.config.get_text_config(decoder=True)
    names = "max_target_positions", "max_position_embeddings", "max_seq_len", "n_ctx"
    stated = (getattr(config, name, None) for name in names)
    limit = next((x for x in stated if isinstance(x, int) and x > 0), _UNSTATED_POSITIONS)
    for module in model.modules():
        types = getattr(module, "rope_type", None)
        for layer_type, name in types.items() if isinstance(types, dict) else [(None, types)]:
            if name not in ("dynamic", "longrope"):
                continue
            rope = module.config.rope_parameters
            rope = rope[layer_type] if layer_type else rope
            if name == "longrope":
                limit = min(limit, rope["original_max_position_embeddings"])
            module.rope_type = (
                module.rope_type | {layer_type: "default"} if layer_type else "default"
            )
        # RoBERTa and its relatives number their positions from the padding index plus 1.
        table = getattr(module, "position_embeddings", None)
        if isinstance(table, torch.nn.Embedding) and table.padding_idx is not None:
            limit = min(limit, table.num_embeddings - table.padding_idx - 1)
    return limit

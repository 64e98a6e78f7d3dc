"""Finds which of Transformers' image processors a classifier has, and what that class assumes."""

import re
from typing import Any

from lumora.errors import LumoraError
from lumora.models.checkpoints.settings import Settings
from lumora.models.source import Source

_BILINEAR, _BICUBIC = 2, 3  # Pillow's filters.
_SQUARE = {"resample": _BICUBIC, "default_to_square": True, "size": 224, "crop_size": 224}
_CROPPED = _SQUARE | {"default_to_square": False, "do_center_crop": True}
_CLIP = _CROPPED | {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "Beit": _SQUARE,
    "Bit": _CLIP,
    "CLIP": _CLIP,
    "ConvNext": {"resample": _BICUBIC, "size": 384},
    "DeiT": _SQUARE | {"size": 256, "do_center_crop": True},
    "MobileNetV1": _CROPPED | {"resample": _BILINEAR, "size": 256},
    "MobileNetV2": _CROPPED | {"resample": _BILINEAR, "size": 256},
    "Siglip": {"resample": _BICUBIC, "size": {"height": 224, "width": 224}, "crop_size": None},
    "ViT": _SQUARE | {"resample": _BILINEAR, "crop_size": None},
}
# For settings that name no class.
_CLASS_OF_MODEL = {
    **{name.lower(): name for name in ("Beit", "Bit", "CLIP", "ConvNext", "DeiT", "Siglip", "ViT")},
    **dict.fromkeys(("convnextv2", "cvt", "regnet", "resnet"), "ConvNext"),
    **dict.fromkeys(("dinat", "ijepa", "swiftformer", "swin", "swinv2", "vit_msn"), "ViT"),
    **dict.fromkeys(("dinov2", "focalnet", "hiera"), "Bit"),
    "data2vec-vision": "Beit",
    "mobilenet_v1": "MobileNetV1",
    "mobilenet_v2": "MobileNetV2",
}
_CLASS_SUFFIX = re.compile(r"(ImageProcessor(Fast|Pil)?|FeatureExtractor)$")


def read_image_processor(source: Source) -> tuple[str, Settings]:
    """The class's name without its suffix, and its settings with the defaults filled in."""
    settings = source.settings("preprocessor_config.json", optional=True)
    if not settings.values:  # A processor of both images and text nests them.
        nested = source.settings("processor_config.json", optional=True).section("image_processor")
        settings = nested if nested.values else source.settings("preprocessor_config.json")
    declared = settings.get("image_processor_type", settings.get("feature_extractor_type"))
    model_type = str(source.config.get("model_type"))
    name = _CLASS_SUFFIX.sub("", str(declared)) if declared else _CLASS_OF_MODEL.get(model_type, "")
    if name not in _DEFAULTS:
        raise LumoraError(
            f"{settings.path}: the image processor {declared or f'of {model_type}'} is not "
            f"implemented: choose a model with that of {', '.join(_DEFAULTS)}"
        )
    given = {key: value for key, value in settings.values.items() if value is not None}
    return name, Settings(settings.path, _DEFAULTS[name] | given)

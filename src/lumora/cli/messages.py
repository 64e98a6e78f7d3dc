"""A turn of a conversation, in the form that the model's chat template reads."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lumora.models import Model


def message(model: Model, role: str, text: str, images: int = 0) -> dict[str, Any]:
    if model.image_token_id is None:
        return {"role": role, "content": text}
    # Some templates for images silently drop content that is not a list of parts.
    parts = [{"type": "image"}] * images
    return {"role": role, "content": [*parts, {"type": "text", "text": text}]}

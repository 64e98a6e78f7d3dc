"""Operators whose results have a size that depends on the data."""

import lumora as lm
from lumora import Tensor, nn
from lumora.graph import least
from lumora.onnx import values
from lumora.onnx.table import index_axis, normalise_axis, operator, require
from lumora.onnx.values import Value


@operator("NonZero")
def non_zero(x: Tensor) -> Tensor:
    coordinates = lm.stack(lm.nonzero(x if x.ndim else x[None]))
    return coordinates[: x.ndim]


@operator("Compress", any_dtype=True)
def compress(x: Tensor, condition: Tensor, *, axis: int | None = None) -> Tensor:
    """The condition may be shorter than the axis, or longer."""
    x, axis = (x.reshape(x.size), 0) if axis is None else (x, normalise_axis(axis, x.ndim))
    require(condition.ndim == 1, f"needs a vector as its condition, not {condition.shape}")
    (chosen,) = lm.nonzero(condition[: least(condition.shape[0], x.shape[axis])])
    return index_axis(x, axis, chosen)


@operator("Unique")
def unique(x: Tensor, *, axis: int | None = None, sorted: int) -> tuple[Tensor, ...]:
    """Unless `sorted`, the values come in the order in which they first occur."""
    distinct, first, inverse, counts = lm.unique_all(x, axis=axis)
    inverse = inverse.reshape(inverse.size)
    if sorted:
        return distinct, first, inverse, counts
    order = lm.argsort(first)
    ranks = lm.zeros_like(order).at[order].set(lm.arange(order.size))
    return index_axis(distinct, axis or 0, order), first[order], ranks[inverse], counts[order]


@operator("NonMaxSuppression")
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    limit: Value = None,
    iou_threshold: Tensor | None = None,
    score_threshold: Tensor | None = None,
    *,
    center_point_box: int,
) -> Tensor:
    """A row `(image, class, box)` for each box that is kept."""
    are_shapes_right = boxes.ndim == scores.ndim == 3 and boxes.shape[2] == 4
    expected = "needs boxes [batch, boxes, 4] and scores [batch, classes, boxes]"
    require(are_shapes_right, f"{expected}, not {boxes.shape} and {scores.shape}")
    if center_point_box:
        centres, halves = boxes[..., :2], boxes[..., 2:] / 2
        boxes = lm.concat([centres - halves, centres + halves], axis=-1)
    overlap, lowest = (x if x is None else x.reshape(()) for x in (iou_threshold, score_threshold))
    kept = nn.non_max_suppression(
        boxes[:, None],
        scores,
        0.0 if overlap is None else overlap,
        score_threshold=lowest,
        max_boxes=0 if limit is None else values.as_tensor(limit).reshape(()),
    )
    return lm.stack(kept, axis=1)

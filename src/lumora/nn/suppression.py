"""Non-maximum suppression: of boxes that overlap, a detector keeps the one with the best score."""

from typing import Any

import lumora as lm
from lumora import Tensor
from lumora.graph import ending_early, high
from lumora.graph.primitives import check
from lumora.nn.layers.base import upcast


def non_max_suppression(
    boxes: Any,
    scores: Any,
    iou_threshold: Any,
    *,
    score_threshold: Any = None,
    max_boxes: Any = None,
) -> tuple[Tensor, ...]:
    """The coordinates in `scores` of the boxes that are kept, as `lm.nonzero` gives them.

    `boxes` is `[..., n, 4]`, two opposite corners each, and `scores` is `[..., n]`. Each entry of
    the leading axes is a group of its own, which gives up to `max_boxes`, the best first. A box is
    dropped if its score is not over `score_threshold`, or if its intersection over union with a
    better one that is kept is over `iou_threshold`.
    """
    # In float16, the area of a box of 256 by 256 would overflow.
    boxes, scores = upcast(boxes), lm.asarray(scores)
    fits = scores.ndim > 0 and boxes.ndim > 1 and boxes.shape[-1] == 4
    problem = f"needs boxes [..., n, 4] and scores [..., n], not {boxes.shape} and {scores.shape}"
    check(fits, f"non_max_suppression: {problem}")
    boxes = lm.broadcast_to(boxes, (*scores.shape, 4))
    is_candidate = ~lm.isnan(scores) if score_threshold is None else scores > score_threshold
    # The loop below reads every box once per kept box, so drop the low scores first.
    candidates, is_used = _compact(is_candidate)
    boxes = lm.take_along_axis(boxes, candidates[..., None], axis=-2)
    scores = lm.take_along_axis(scores, candidates, axis=-1)
    ranks = _greedy_ranks(boxes, scores, is_used, iou_threshold, max_boxes)
    in_order = _scatter_rows(candidates, ranks, ranks >= 0)
    *group, rank = lm.nonzero(lm.arange(ranks.shape[-1]) < lm.sum(ranks >= 0, -1, keepdims=True))
    return *group, in_order[(*group, rank)]


def _compact(mask: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's true positions, padded to the longest row, and a mask of the real entries."""
    size, counts = mask.shape[-1], lm.sum(mask, axis=-1, keepdims=True)
    most = lm.read_size(lm.max(counts, initial=0), max=high(size))
    places = lm.cumulative_sum(mask, axis=-1, dtype=lm.int64) - 1
    packed = _scatter_rows(lm.arange(size), places, mask)
    return packed[..., lm.arange(most)], lm.arange(most) < counts


def _scatter_rows(items: Tensor, places: Tensor, is_used: Tensor) -> Tensor:
    """Rows of zeros with `items` at their `places`. Unused ones go to a spare last column."""
    *groups, size = places.shape
    rows = (x[..., None] for x in lm.meshgrid(*map(lm.arange, groups), indexing="ij"))
    empty = lm.zeros((*groups, size + 1), lm.int64)
    return empty.at[(*rows, lm.where(is_used, places, size))].set(items)


def _greedy_ranks(
    boxes: Tensor, scores: Tensor, is_candidate: Tensor, iou_threshold: Any, max_boxes: Any
) -> Tensor:
    """The step at which each box is kept, or -1. Each step keeps every group's best one."""
    size = scores.shape[-1]
    corners = boxes[..., :2], boxes[..., 2:]
    lower, upper = lm.minimum(*corners), lm.maximum(*corners)
    areas = lm.prod(upper - lower, axis=-1)
    positions, limit = lm.arange(size), size if max_boxes is None else max_boxes

    def keep_best(carry: list[Tensor], row: None) -> tuple[list[Tensor], None]:
        _, step, is_left, ranks = carry
        is_left = is_left & (step < limit)
        best_score = lm.max(lm.where(is_left, scores, -lm.inf), -1, keepdims=True, initial=-lm.inf)
        tied = lm.where(is_left & (scores == best_score), positions, size)
        best = lm.min(tied, axis=-1, keepdims=True, initial=size)
        is_best, at = positions == best, lm.minimum(best, size - 1)
        own_lower, own_upper = (lm.take_along_axis(x, at[..., None], -2) for x in (lower, upper))
        sides = lm.relu(lm.minimum(upper, own_upper) - lm.maximum(lower, own_lower))
        intersection = lm.prod(sides, axis=-1)
        union = areas + lm.take_along_axis(areas, at, -1) - intersection
        overlaps = intersection / union > iou_threshold
        is_left = is_left & ~is_best & ~overlaps
        following = step + lm.any(is_best)
        return [lm.any(is_left), following, is_left, lm.where(is_best, step, ranks)], None

    ranks = lm.full(scores.shape, -1, lm.int64)
    if size == 0:
        return ranks
    start = [lm.any(is_candidate), lm.zeros((), lm.int64), is_candidate, ranks]
    return ending_early(lm.scan(keep_best, start, length=size)[0])[-1]

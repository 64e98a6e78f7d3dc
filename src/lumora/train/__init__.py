"""Training: gradients as a transformation of the graph, and what is built on them."""

from lumora.train._checkpoints import load, save
from lumora.train._gradients import custom_gradient, grad, stop_gradient, value_and_grad, vjp
from lumora.train._optimizers import SGD, AdamW, Optimizer, clip_by_global_norm, global_norm
from lumora.train._schedules import cosine_schedule, linear_schedule
from lumora.train._trainer import Trainer
from lumora.train._trees import map_tree, named_leaves

__all__ = [
    "SGD",
    "AdamW",
    "Optimizer",
    "Trainer",
    "clip_by_global_norm",
    "cosine_schedule",
    "custom_gradient",
    "global_norm",
    "grad",
    "linear_schedule",
    "load",
    "map_tree",
    "named_leaves",
    "save",
    "stop_gradient",
    "value_and_grad",
    "vjp",
]

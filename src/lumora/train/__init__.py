"""Training: gradients as a transformation of the graph, and what is built on them."""

from lumora.train.checkpoints import load, save
from lumora.train.gradients import custom_gradient, grad, stop_gradient, value_and_grad, vjp
from lumora.train.optimizers import SGD, AdamW, Optimizer, clip_by_global_norm, global_norm
from lumora.train.schedules import cosine_schedule, linear_schedule
from lumora.train.trainer import Trainer
from lumora.train.trees import map_tree, named_leaves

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

"""Training: automatic differentiation, optimisers, checkpoints and a compiled training step."""

from lumora.train.checkpoints import load, map_checkpoint, save, stream_checkpoint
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
    "map_checkpoint",
    "map_tree",
    "named_leaves",
    "save",
    "stop_gradient",
    "stream_checkpoint",
    "value_and_grad",
    "vjp",
]

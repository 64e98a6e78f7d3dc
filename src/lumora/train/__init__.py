"""Training: automatic differentiation, optimisers, checkpoints and a compiled training step."""

from typing import TYPE_CHECKING

from lumora.train.checkpoints import load as load
from lumora.train.checkpoints import map_checkpoint as map_checkpoint
from lumora.train.checkpoints import save as save
from lumora.train.checkpoints import stream_checkpoint as stream_checkpoint
from lumora.train.gradients import custom_gradient as custom_gradient
from lumora.train.gradients import grad as grad
from lumora.train.gradients import stop_gradient as stop_gradient
from lumora.train.gradients import value_and_grad as value_and_grad
from lumora.train.gradients import vjp as vjp
from lumora.train.optimizers import SGD as SGD
from lumora.train.optimizers import AdamW as AdamW
from lumora.train.optimizers import Optimizer as Optimizer
from lumora.train.optimizers import clip_by_global_norm as clip_by_global_norm
from lumora.train.optimizers import global_norm as global_norm
from lumora.train.schedules import cosine_schedule as cosine_schedule
from lumora.train.schedules import linear_schedule as linear_schedule
from lumora.train.trainer import Trainer as Trainer
from lumora.train.trees import map_tree as map_tree
from lumora.train.trees import named_leaves as named_leaves

if not TYPE_CHECKING:  # Type checkers cannot evaluate this, and go by the imports.
    __all__ = [name for name, x in globals().items() if callable(x)]

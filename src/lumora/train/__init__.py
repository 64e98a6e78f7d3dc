"""Training: gradients as a transformation of the graph, and what is built on them."""

from lumora.train._gradients import custom_gradient, grad, stop_gradient, value_and_grad, vjp

__all__ = ["custom_gradient", "grad", "stop_gradient", "value_and_grad", "vjp"]

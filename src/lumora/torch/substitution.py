"""Makes PyTorch trace the functions of `traceable.py` and `ctc.py` in place of its own.

Eager PyTorch is unaffected. So are other back ends, except that they also trace `causal_hint`.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from torch._dynamo.variables import (
    TorchInGraphFunctionVariable,
    UserFunctionVariable,
    VariableTracker,
)
from torch._dynamo.variables.builder import VariableBuilder
from torch.nn.modules import transformer
from torch.nn.modules.batchnorm import _BatchNorm

from lumora.torch import ctc, traceable

# Each is the owner of one of PyTorch's functions, its name there, and its substitute.
_SUBSTITUTES: list[tuple[Any, str, Callable[..., Any]]] = [
    (torch, "ctc_loss", ctc.numbered_ctc_loss),
    (nn.functional, "ctc_loss", ctc.ctc_loss),
    (nn.functional, "gaussian_nll_loss", traceable.gaussian_nll_loss),
    (nn.AdaptiveLogSoftmaxWithLoss, "forward", traceable.adaptive_softmax_loss),
    (nn.AdaptiveLogSoftmaxWithLoss, "predict", traceable.adaptive_softmax_predict),
    (nn.CrossMapLRN2d, "forward", traceable.cross_map_lrn),
    (nn.TransformerEncoder, "forward", traceable.transformer_encoder),
    (nn.SyncBatchNorm, "forward", traceable.sync_batch_norm),
    (_BatchNorm, "forward", traceable.batch_norm),
]
# The attributes by which Dynamo, `functools.wraps` and `partial` hold a function that they wrap.
_WRAPPED = ("_torchdynamo_orig_backend", "compiler_fn", "__wrapped__", "func")
_OWN_FRAME = re.compile(rf' *File "{re.escape(str(Path(__file__).parent))}[/\\].*\n(    .*\n?)*')


def substitute_in_dynamo(backend: Callable[..., Any]) -> None:
    """Changes what Dynamo traces whenever it traces for `backend`.

    `substitute_in_graph` would do so for every back end, and takes neither methods nor functions
    that Dynamo has a rule for. So this intercepts the calls that Dynamo makes as it traces.
    """
    torch.compiler.substitute_in_graph(transformer._detect_is_causal_mask)(traceable.causal_hint)
    substitutes = {id(getattr(owner, name)): ours for owner, name, ours in _SUBSTITUTES}

    def intercept(kind: Any, parts: Callable[[Any], tuple[Any, list[Any]]]) -> None:
        call_function = kind.call_function

        def call(variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
            function, bound = parts(variable)
            ours = substitutes.get(id(function))
            # A substitute may itself call the original.
            if ours and tx.f_code is not ours.__code__ and _wraps(tx.output.compiler_fn, backend):
                return VariableTracker.build(tx, ours).call_function(tx, [*bound, *args], kwargs)
            return call_function(variable, tx, args, kwargs)

        kind.call_function = call

    intercept(UserFunctionVariable, lambda variable: (variable.fn, variable.self_args()))
    intercept(TorchInGraphFunctionVariable, lambda variable: (variable.value, []))
    wrap_module = VariableBuilder.wrap_module

    def wrap_recurrent_too(builder: Any, value: Any) -> Any:
        """Most RNNs are unrolled, which is slow to compile, so they need `fullgraph=True`."""
        output = builder.tx.output
        is_wanted = isinstance(value, nn.RNNBase) and output.root_tx.one_graph
        if is_wanted and _wraps(output.compiler_fn, backend):
            with torch._dynamo.config.patch(allow_rnn=True):
                return wrap_module(builder, value)
        return wrap_module(builder, value)

    VariableBuilder.wrap_module = wrap_recurrent_too  # type: ignore[method-assign,assignment]


def _wraps(compiler: Any, backend: Callable[..., Any]) -> bool:
    inner = (getattr(compiler, name, None) for name in _WRAPPED)
    return compiler is backend or any(_wraps(x, backend) for x in inner if x is not None)


@contextmanager
def substituted_for_export() -> Iterator[None]:
    """`torch.export` runs the model's Python, so the functions are replaced while it does."""
    hint = (transformer, "_detect_is_causal_mask", traceable.causal_hint)
    with ExitStack() as stack:
        for owner, name, ours in (hint, *_SUBSTITUTES):
            stack.enter_context(patch.object(owner, name, ours))
        yield


def hide_own_frames(module: torch.fx.GraphModule) -> None:
    """Errors and reports quote the user's lines, and not those of Lumora that were traced too."""
    graphs = [x.graph for x in module.modules() if isinstance(x, torch.fx.GraphModule)]
    for node in (node for graph in graphs for node in graph.nodes):
        if node.stack_trace:
            node.stack_trace = _OWN_FRAME.sub("", node.stack_trace)

"""Translates a pure function of PyTorch tensors to one of Lumora's, in a single trace.

The caller says which sizes are equal. `torch.export` has to work that out, which makes it run the
function's operations four times.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.source import ConstantSource
from torch._export.utils import _compiling_state_context
from torch._subclasses import FakeTensorMode
from torch._subclasses.functional_tensor import dispatch_functionalize
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

import lumora as lm
from lumora.errors import LumoraError
from lumora.torch import translation
from lumora.torch.aten.table import is_random, op_name
from lumora.torch.decompositions import decompositions
from lumora.torch.size_guards import check_guards
from lumora.torch.symbols import sympy_expr, tensor_operations


def to_function(
    function: Callable[..., list[torch.Tensor]],
    examples: Sequence[torch.Tensor],
    bounds: Mapping[int, int],
) -> Callable[[Sequence[lm.Tensor]], list[lm.Tensor]]:
    """Each axis whose size in `examples` is a key of `bounds` is dynamic, up to that bound.

    Assertions about values, such as that an index is not negative, are dropped.
    """
    environment = ShapeEnv()
    sizes = {example: _new_size(environment, example, bound) for example, bound in bounds.items()}
    symbols = {example: sympy_expr(size) for example, size in sizes.items()}
    with FakeTensorMode(shape_env=environment, allow_non_fake_inputs=True):
        inputs = [torch.empty([sizes.get(n, n) for n in x.shape], dtype=x.dtype) for x in examples]
    module = _trace(function, inputs)
    check_guards(environment, {symbols[example]: bound for example, bound in bounds.items()})
    module.graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output"))
    nodes = tensor_operations(module.graph.nodes)
    unsupported = translation.find_unsupported(nodes) | {
        x: op_name(x) for x in nodes if is_random(x)
    }
    if unsupported:
        raise LumoraError(f"Lumora lacks {translation.describe_unsupported(unsupported)}")

    def translated(tensors: Sequence[lm.Tensor]) -> list[lm.Tensor]:
        pairs = (
            p
            for a, b in zip(examples, tensors, strict=True)
            for p in zip(a.shape, b.shape, strict=True)
        )
        values = {symbols[example]: size for example, size in pairs if example in symbols}
        translator = translation.FxTranslator(values, translation.graph_constants(module), None)
        for node, x in zip(module.graph.find_nodes(op="placeholder"), tensors, strict=True):
            translator.define(node, x)
        for node in nodes:
            translator.translate(node)
        return [translator.look_up(x) for x in module.graph.output_node().args[0]]

    return translated


def _new_size(environment: ShapeEnv, example: int, bound: int) -> Any:
    source = ConstantSource(f"size_{example}")
    symbol = environment.create_symbol(example, source, DimDynamic.DYNAMIC)
    environment.constrain_symbol_range(symbol, 2, bound)
    return environment.create_symintnode(symbol, hint=example, source=source)


def _trace(function: Callable[..., Any], inputs: list[torch.Tensor]) -> Any:
    options: Any = {"tracing_mode": "symbolic", "_allow_non_fake_inputs": True}
    # Libraries skip their checks of values while they are compiled.
    with torch.no_grad(), enable_python_dispatcher(), _compiling_state_context():
        # In-place operations are decomposed only after they have been functionalised.
        table = {op: f for op, f in decompositions().items() if not _is_mutable(op)}
        module = make_fx(function, table, record_stack_traces=True, **options)(*inputs)
        if not any(_is_mutable(node.target) for node in module.graph.nodes):
            return module
        pure = dispatch_functionalize(torch.fx.Interpreter(module).run)
        with torch.fx.traceback.preserve_node_meta():
            return make_fx(pure, decompositions(), **options)(*inputs)


def _is_mutable(operation: Any) -> bool:
    return hasattr(operation, "_schema") and bool(operation._schema.is_mutable)

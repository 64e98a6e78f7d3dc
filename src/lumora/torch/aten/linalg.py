"""Inverses, Cholesky factors and determinants. A singular matrix raises, as it does in PyTorch."""

from typing import Any

from torch.fx import Node

import lumora as lm
from lumora import Tensor
from lumora.torch.aten.table import AtenOp, only_outputs, translates


def _with_status(x: Tensor) -> list[Tensor]:
    """A result and its `info`, which is nonzero for each matrix that has failed."""
    return [x, lm.any(~lm.isfinite(x), axis=(-2, -1))]


@translates("_linalg_check_errors")
def check_status(op: AtenOp, status: Tensor, name: str, *, is_matrix: bool) -> None:
    op.require(status == 0, f"{name}: a matrix is singular, or is not positive definite")


def _other_effect(node: Node) -> str:
    return "" if "_linalg_check_errors" in str(node.args[1]) else f"of {node.args[1]}"


@translates("higher_order.with_effects", _other_effect)
def with_effects(op: AtenOp, token: Tensor, check: Any, *args: Any, **settings: Any) -> list[Any]:
    """The token only keeps side effects in order, and checks are reported in order anyway."""
    check_status(op, *args, **settings)
    return [token, None]


@translates("linalg_inv_ex")
def inverse(op: AtenOp, x: Tensor, *, check_errors: bool = False) -> list[Tensor]:
    return _with_status(lm.linalg.inv(x))


@translates("linalg_cholesky_ex")
def cholesky(op: AtenOp, x: Any, *, upper: bool = False, check_errors: bool = False) -> Any:
    return _with_status(lm.linalg.cholesky(x, upper=upper))


@translates("_linalg_det", only_outputs(0))
def determinant(op: AtenOp, x: Tensor) -> list[Tensor]:
    return [lm.linalg.det(x)]


@translates("_linalg_slogdet", only_outputs(0, 1))
def log_determinant(op: AtenOp, x: Tensor) -> list[Tensor]:
    return [*lm.linalg.slogdet(x)]

"""Factorisations. Where PyTorch would raise for a singular matrix, a check does so here."""

from typing import Any

from torch.fx import Node

import lumora as lm
from lumora.torch.aten.table import Site, only_results, translates


def _with_status(x: lm.Tensor) -> list[lm.Tensor]:
    return [x, lm.any(~lm.isfinite(x), axis=(-2, -1))]


@translates("_linalg_check_errors")
def check_status(site: Site, status: lm.Tensor, name: str, *, is_matrix: bool) -> None:
    message = f"{name}: a matrix is singular, or is not positive definite"
    site.translation.checks.append((message, ~lm.any(status)))


def _other_effect(node: Node) -> str:
    return "" if "_linalg_check_errors" in str(node.args[1]) else f"of {node.args[1]}"


@translates("higher_order.with_effects", _other_effect)
def in_turn(site: Site, token: lm.Tensor, check: Any, *args: Any, **settings: Any) -> list[Any]:
    """The token only keeps effects in order, and checks are made in order anyway."""
    check_status(site, *args, **settings)
    return [token, None]


@translates("linalg_inv_ex")
def inverse(site: Site, x: lm.Tensor, *, check_errors: bool = False) -> list[lm.Tensor]:
    return _with_status(lm.linalg.inv(x))


@translates("linalg_cholesky_ex")
def cholesky(site: Site, x: Any, *, upper: bool = False, check_errors: bool = False) -> Any:
    return _with_status(lm.linalg.cholesky(x, upper=upper))


@translates("_linalg_det", only_results(0))
def determinant(site: Site, x: lm.Tensor) -> list[lm.Tensor]:
    return [lm.linalg.det(x)]


@translates("_linalg_slogdet", only_results(0, 1))
def log_determinant(site: Site, x: lm.Tensor) -> list[lm.Tensor]:
    return [*lm.linalg.slogdet(x)]

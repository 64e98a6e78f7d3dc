"""The array API's linear algebra extension, and some of its parts by their usual names.

Matrices lie in the last two axes.
"""

from typing import TYPE_CHECKING

from lumora.linalg.elements import cross as cross
from lumora.linalg.elements import diagonal as diagonal
from lumora.linalg.elements import outer as outer
from lumora.linalg.elements import trace as trace
from lumora.linalg.elimination import cholesky as cholesky
from lumora.linalg.elimination import det as det
from lumora.linalg.elimination import inv as inv
from lumora.linalg.elimination import lu_factor as lu_factor
from lumora.linalg.elimination import matrix_power as matrix_power
from lumora.linalg.elimination import slogdet as slogdet
from lumora.linalg.elimination import solve as solve
from lumora.linalg.elimination import solve_triangular as solve_triangular
from lumora.linalg.householder import geqrf as geqrf
from lumora.linalg.householder import ormqr as ormqr
from lumora.linalg.householder import qr as qr
from lumora.linalg.jacobi import eigh as eigh
from lumora.linalg.jacobi import eigvalsh as eigvalsh
from lumora.linalg.jacobi import matrix_rank as matrix_rank
from lumora.linalg.jacobi import pinv as pinv
from lumora.linalg.jacobi import svd as svd
from lumora.linalg.jacobi import svdvals as svdvals
from lumora.linalg.norms import matrix_norm as matrix_norm
from lumora.linalg.norms import vector_norm as vector_norm
from lumora.ops import matmul as matmul
from lumora.ops import matrix_transpose as matrix_transpose
from lumora.ops import tensordot as tensordot
from lumora.ops import vecdot as vecdot

if not TYPE_CHECKING:  # Type checkers cannot evaluate this, and go by the imports.
    __all__ = [name for name, x in globals().items() if callable(x)]

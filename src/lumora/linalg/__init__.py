"""The array API's linear algebra extension. Matrices lie in the last two axes."""

from lumora.linalg.elements import cross, diagonal, outer, trace
from lumora.linalg.elimination import cholesky, det, inv, matrix_power, slogdet, solve
from lumora.linalg.householder import qr
from lumora.linalg.jacobi import eigh, eigvalsh, matrix_rank, pinv, svd, svdvals
from lumora.linalg.norms import matrix_norm, vector_norm
from lumora.ops import matmul, matrix_transpose, tensordot, vecdot

__all__ = [
    "cholesky",
    "cross",
    "det",
    "diagonal",
    "eigh",
    "eigvalsh",
    "inv",
    "matmul",
    "matrix_norm",
    "matrix_power",
    "matrix_rank",
    "matrix_transpose",
    "outer",
    "pinv",
    "qr",
    "slogdet",
    "solve",
    "svd",
    "svdvals",
    "tensordot",
    "trace",
    "vecdot",
    "vector_norm",
]

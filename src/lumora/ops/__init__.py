"""Every operation on tensors, composed from the primitives of `lumora.graph`.

What this file imports as `name as name` is public, and becomes `lm.name`.
"""

from math import e as e
from math import inf as inf
from math import nan as nan
from math import pi as pi
from types import ModuleType
from typing import TYPE_CHECKING

from lumora.graph import dtypes, tensor
from lumora.graph.dtypes import bfloat16 as bfloat16
from lumora.graph.dtypes import float16 as float16
from lumora.graph.dtypes import float32 as float32
from lumora.graph.dtypes import float64 as float64
from lumora.graph.dtypes import int8 as int8
from lumora.graph.dtypes import int16 as int16
from lumora.graph.dtypes import int32 as int32
from lumora.graph.dtypes import int64 as int64
from lumora.graph.dtypes import uint8 as uint8
from lumora.graph.dtypes import uint16 as uint16
from lumora.graph.dtypes import uint32 as uint32
from lumora.graph.dtypes import uint64 as uint64
from lumora.ops import methods
from lumora.ops.arithmetic import abs as abs
from lumora.ops.arithmetic import add as add
from lumora.ops.arithmetic import bitwise_and as bitwise_and
from lumora.ops.arithmetic import bitwise_invert as bitwise_invert
from lumora.ops.arithmetic import bitwise_left_shift as bitwise_left_shift
from lumora.ops.arithmetic import bitwise_or as bitwise_or
from lumora.ops.arithmetic import bitwise_right_shift as bitwise_right_shift
from lumora.ops.arithmetic import bitwise_xor as bitwise_xor
from lumora.ops.arithmetic import divide as divide
from lumora.ops.arithmetic import floor as floor
from lumora.ops.arithmetic import floor_divide as floor_divide
from lumora.ops.arithmetic import multiply as multiply
from lumora.ops.arithmetic import negative as negative
from lumora.ops.arithmetic import positive as positive
from lumora.ops.arithmetic import reciprocal as reciprocal
from lumora.ops.arithmetic import remainder as remainder
from lumora.ops.arithmetic import square as square
from lumora.ops.arithmetic import subtract as subtract
from lumora.ops.creation import arange as arange
from lumora.ops.creation import empty as empty
from lumora.ops.creation import empty_like as empty_like
from lumora.ops.creation import eye as eye
from lumora.ops.creation import full as full
from lumora.ops.creation import full_like as full_like
from lumora.ops.creation import linspace as linspace
from lumora.ops.creation import ones as ones
from lumora.ops.creation import ones_like as ones_like
from lumora.ops.creation import tril as tril
from lumora.ops.creation import triu as triu
from lumora.ops.creation import zeros as zeros
from lumora.ops.creation import zeros_like as zeros_like
from lumora.ops.cumulative import cumulative_max as cumulative_max
from lumora.ops.cumulative import cumulative_min as cumulative_min
from lumora.ops.cumulative import cumulative_prod as cumulative_prod
from lumora.ops.cumulative import cumulative_sum as cumulative_sum
from lumora.ops.cumulative import diff as diff
from lumora.ops.data_dependent import nonzero as nonzero
from lumora.ops.data_dependent import repeat as repeat
from lumora.ops.data_dependent import unique_all as unique_all
from lumora.ops.data_dependent import unique_counts as unique_counts
from lumora.ops.data_dependent import unique_inverse as unique_inverse
from lumora.ops.data_dependent import unique_values as unique_values
from lumora.ops.elementary import cos as cos
from lumora.ops.elementary import exp as exp
from lumora.ops.elementary import exp2 as exp2
from lumora.ops.elementary import expm1 as expm1
from lumora.ops.elementary import log as log
from lumora.ops.elementary import log1p as log1p
from lumora.ops.elementary import log2 as log2
from lumora.ops.elementary import log10 as log10
from lumora.ops.elementary import logaddexp as logaddexp
from lumora.ops.elementary import relu as relu
from lumora.ops.elementary import rsqrt as rsqrt
from lumora.ops.elementary import sigmoid as sigmoid
from lumora.ops.elementary import silu as silu
from lumora.ops.elementary import sin as sin
from lumora.ops.elementary import softplus as softplus
from lumora.ops.elementary import sqrt as sqrt
from lumora.ops.elementary import tanh as tanh
from lumora.ops.floats import ceil as ceil
from lumora.ops.floats import conj as conj
from lumora.ops.floats import copysign as copysign
from lumora.ops.floats import fmod as fmod
from lumora.ops.floats import imag as imag
from lumora.ops.floats import nextafter as nextafter
from lumora.ops.floats import real as real
from lumora.ops.floats import round as round
from lumora.ops.floats import sign as sign
from lumora.ops.floats import signbit as signbit
from lumora.ops.floats import trunc as trunc
from lumora.ops.indexing import read_size as read_size
from lumora.ops.indexing import take as take
from lumora.ops.indexing import take_along_axis as take_along_axis
from lumora.ops.inspection import __array_api_version__ as __array_api_version__
from lumora.ops.inspection import __array_namespace_info__ as __array_namespace_info__
from lumora.ops.inspection import can_cast as can_cast
from lumora.ops.inspection import finfo as finfo
from lumora.ops.inspection import iinfo as iinfo
from lumora.ops.inspection import isdtype as isdtype
from lumora.ops.inspection import result_type as result_type
from lumora.ops.logic import clip as clip
from lumora.ops.logic import equal as equal
from lumora.ops.logic import greater as greater
from lumora.ops.logic import greater_equal as greater_equal
from lumora.ops.logic import isfinite as isfinite
from lumora.ops.logic import isinf as isinf
from lumora.ops.logic import isnan as isnan
from lumora.ops.logic import less as less
from lumora.ops.logic import less_equal as less_equal
from lumora.ops.logic import logical_and as logical_and
from lumora.ops.logic import logical_not as logical_not
from lumora.ops.logic import logical_or as logical_or
from lumora.ops.logic import logical_xor as logical_xor
from lumora.ops.logic import maximum as maximum
from lumora.ops.logic import minimum as minimum
from lumora.ops.logic import not_equal as not_equal
from lumora.ops.logic import where as where
from lumora.ops.manipulation import broadcast_arrays as broadcast_arrays
from lumora.ops.manipulation import concat as concat
from lumora.ops.manipulation import meshgrid as meshgrid
from lumora.ops.manipulation import roll as roll
from lumora.ops.manipulation import stack as stack
from lumora.ops.manipulation import tile as tile
from lumora.ops.manipulation import unstack as unstack
from lumora.ops.padding import pad as pad
from lumora.ops.power import pow as pow
from lumora.ops.products import einsum as einsum
from lumora.ops.products import matmul as matmul
from lumora.ops.products import matrix_transpose as matrix_transpose
from lumora.ops.products import tensordot as tensordot
from lumora.ops.products import vecdot as vecdot
from lumora.ops.promotion import asarray as asarray
from lumora.ops.promotion import astype as astype
from lumora.ops.promotion import bitcast as bitcast
from lumora.ops.promotion import from_dlpack as from_dlpack
from lumora.ops.reductions import all as all
from lumora.ops.reductions import any as any
from lumora.ops.reductions import argmax as argmax
from lumora.ops.reductions import argmin as argmin
from lumora.ops.reductions import count_nonzero as count_nonzero
from lumora.ops.reductions import log_softmax as log_softmax
from lumora.ops.reductions import logsumexp as logsumexp
from lumora.ops.reductions import max as max
from lumora.ops.reductions import mean as mean
from lumora.ops.reductions import min as min
from lumora.ops.reductions import prod as prod
from lumora.ops.reductions import softmax as softmax
from lumora.ops.reductions import std as std
from lumora.ops.reductions import sum as sum
from lumora.ops.reductions import var as var
from lumora.ops.shapes import broadcast_to as broadcast_to
from lumora.ops.shapes import expand_dims as expand_dims
from lumora.ops.shapes import flip as flip
from lumora.ops.shapes import moveaxis as moveaxis
from lumora.ops.shapes import permute_dims as permute_dims
from lumora.ops.shapes import reshape as reshape
from lumora.ops.shapes import sliding_window as sliding_window
from lumora.ops.shapes import squeeze as squeeze
from lumora.ops.sorting import argsort as argsort
from lumora.ops.sorting import searchsorted as searchsorted
from lumora.ops.sorting import sort as sort
from lumora.ops.sorting import top_k as top_k
from lumora.ops.special import digamma as digamma
from lumora.ops.special import erf as erf
from lumora.ops.special import erfc as erfc
from lumora.ops.special import erfinv as erfinv
from lumora.ops.special import lgamma as lgamma
from lumora.ops.trigonometry import acos as acos
from lumora.ops.trigonometry import acosh as acosh
from lumora.ops.trigonometry import asin as asin
from lumora.ops.trigonometry import asinh as asinh
from lumora.ops.trigonometry import atan as atan
from lumora.ops.trigonometry import atan2 as atan2
from lumora.ops.trigonometry import atanh as atanh
from lumora.ops.trigonometry import cosh as cosh
from lumora.ops.trigonometry import hypot as hypot
from lumora.ops.trigonometry import sinh as sinh
from lumora.ops.trigonometry import tan as tan

bool = dtypes.bool_
newaxis = None

if not TYPE_CHECKING:  # Type checkers cannot evaluate this, and go by the imports.
    __all__ = ["__array_api_version__", "__array_namespace_info__"]
    __all__ += [
        name for name, x in globals().items() if name[0].islower() and type(x) is not ModuleType
    ]
    # `Tensor`'s operators and methods look their functions up by name.
    tensor.METHODS.update({name: globals()[name] for name in __all__} | methods.BY_NAME)

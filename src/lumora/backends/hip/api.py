"""The ctypes signatures of the HIP functions that Lumora calls. A test checks them against HIP."""

import ctypes
import os
from ctypes import c_char_p as text
from ctypes import c_float, c_int, c_size_t, c_uint
from ctypes import c_void_p as pointer
from ctypes.util import find_library
from pathlib import Path
from typing import Any

from lumora.errors import LumoraError

# The types of output parameters, each with the type that it points to.
OUTPUTS: dict[Any, Any] = {ctypes.POINTER(x): x for x in (c_int, c_size_t, c_float, pointer)}
out_int, out_size, out_float, out_pointer = OUTPUTS
_LAUNCH = (pointer, *[c_uint] * 7, pointer, pointer)
RUNTIME: dict[str, tuple[Any, ...]] = {
    "hipGetDeviceCount": (out_int,),
    "hipGetDevice": (out_int,),
    "hipSetDevice": (c_int,),
    "hipDeviceGetName": (pointer, c_int, c_int),
    "hipDeviceGetAttribute": (out_int, c_int, c_int),
    "hipGetDevicePropertiesR0600": (pointer, c_int),
    "hipDeviceTotalMem": (out_size, c_int),
    "hipMalloc": (out_pointer, c_size_t),
    "hipFree": (pointer,),
    "hipMemsetD8": (pointer, ctypes.c_ubyte, c_size_t),
    "hipMemcpyHtoD": (pointer, pointer, c_size_t),
    "hipMemcpyDtoH": (pointer, pointer, c_size_t),
    "hipStreamSynchronize": (pointer,),
    "hipDeviceSynchronize": (),
    "hipModuleLoadData": (out_pointer, pointer),
    "hipModuleUnload": (pointer,),
    "hipModuleGetGlobal": (out_pointer, out_size, pointer, text),
    "hipModuleGetFunction": (out_pointer, pointer, text),
    "hipModuleOccupancyMaxActiveBlocksPerMultiprocessor": (out_int, pointer, c_int, c_size_t),
    "hipModuleLaunchCooperativeKernel": _LAUNCH,
    "hipModuleLaunchKernel": (*_LAUNCH, pointer),
    "hipEventCreate": (out_pointer,),
    "hipEventRecord": (pointer, pointer),
    "hipEventSynchronize": (pointer,),
    "hipEventElapsedTime": (out_float, pointer, pointer),
    "hipEventDestroy": (pointer,),
}
COMPILER: dict[str, tuple[Any, ...]] = {
    "hiprtcVersion": (out_int, out_int),
    "hiprtcCreateProgram": (out_pointer, text, text, c_int, pointer, pointer),
    "hiprtcCompileProgram": (pointer, c_int, pointer),
    "hiprtcGetProgramLogSize": (pointer, out_size),
    "hiprtcGetProgramLog": (pointer, pointer),
    "hiprtcGetCodeSize": (pointer, out_size),
    "hiprtcGetCode": (pointer, pointer),
    "hiprtcDestroyProgram": (out_pointer,),
}
CONSTANTS = {
    "hipErrorOutOfMemory": 2,
    "hipDeviceAttributeCooperativeLaunch": 10,
    "hipDeviceAttributeMultiprocessorCount": 63,
    "hipDeviceAttributeWarpSize": 87,
    "sizeof(hipDeviceProp_t)": 1472,
    "offsetof(hipDeviceProp_t, gcnArchName)": 1160,
}


def load_library(name: str, functions: dict[str, tuple[Any, ...]]) -> ctypes.CDLL:
    """Looks in `ROCM_PATH` first, and then on the system's library path."""
    path = Path(os.environ.get("ROCM_PATH") or "/opt/rocm") / "lib" / f"lib{name}.so"
    try:
        library = ctypes.CDLL(str(path) if path.exists() else find_library(name) or path.name)
        for function, arguments in functions.items():
            getattr(library, function).argtypes = arguments
    except (OSError, AttributeError) as error:
        remedy = "install it, set ROCM_PATH, or use another device"
        raise LumoraError(f"ROCm 6 or later was not found: {remedy}") from error
    return library

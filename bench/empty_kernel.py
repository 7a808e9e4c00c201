"""The least that a launch costs the host: an empty kernel, given straight to the CUDA driver."""

from __future__ import annotations

from typing import Any

import cffi

DECLARATIONS = """
typedef struct CUmod_st *CUmodule;
typedef struct CUfunc_st *CUfunction;
typedef struct CUstream_st *CUstream;
typedef struct {
    unsigned int gridDimX, gridDimY, gridDimZ;
    unsigned int blockDimX, blockDimY, blockDimZ;
    unsigned int sharedMemBytes;
    CUstream hStream;
    void *attrs;
    unsigned int numAttrs;
} CUlaunchConfig;

int cuModuleLoadData(CUmodule *module, const void *image);
int cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name);
int cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction f, void **params, void **extra);
"""

PTX = b"""
.version 7.0
.target sm_75
.address_size 64

.visible .entry empty()
{
    ret;
}
"""

_ffi: Any = cffi.FFI()
_ffi.cdef(DECLARATIONS)


def _call(driver: Any, name: str, *arguments: Any) -> None:
    result = getattr(driver, name)(*arguments)
    if result:
        raise RuntimeError(f"{name}: CUDA error {result}")


def empty_launch(stream: int) -> tuple[Any, tuple[Any, ...]]:
    """cuLaunchKernelEx and its arguments, which have been tried once.

    The stream's context must be current, as it is once torch has used the device in this thread.
    """
    driver = _ffi.dlopen("libcuda.so.1")  # which _ffi keeps open
    module, function = _ffi.new("CUmodule *"), _ffi.new("CUfunction *")
    _call(driver, "cuModuleLoadData", module, _ffi.new("char[]", PTX))
    _call(driver, "cuModuleGetFunction", function, module[0], b"empty")
    config = _ffi.new("CUlaunchConfig *")
    config.gridDimX = config.gridDimY = config.gridDimZ = 1
    config.blockDimX = config.blockDimY = config.blockDimZ = 1
    config.hStream = _ffi.cast("CUstream", stream)
    arguments = config, function[0], _ffi.NULL, _ffi.NULL
    _call(driver, "cuLaunchKernelEx", *arguments)
    return driver.cuLaunchKernelEx, arguments

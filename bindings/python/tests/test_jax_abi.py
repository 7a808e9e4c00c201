"""The handler's declarations of XLA's interface, against the header of the installed jaxlib."""

import re
import subprocess
from pathlib import Path

from jax_support import jax

HEADER = Path(__file__).parents[1] / "xla/xla.h"

# Each of our structs has XLA's, and for each field that the handler uses, XLA's name for it.
HEAD = "head.size=struct_size head.extension=extension_start"
LIST = "count=size kinds=types"
STRUCTS = [
    ("version", "Api_Version", f"{HEAD} major=major_version minor=minor_version"),
    ("metadata", "Metadata", "version=api_version traits=traits"),
    ("extension", "Metadata_Extension", "kind=extension_base.type metadata=metadata"),
    ("buffer", "Buffer", "type=dtype data=data rank=rank shape=dims"),
    ("buffers", "Args", f"{LIST} buffers=args"),
    ("buffers", "Rets", f"{LIST} buffers=rets"),
    ("text", "ByteSpan", "chars=ptr length=len"),
    ("scalar", "Scalar", "type=dtype value=value"),
    ("array", "Array", "type=dtype count=size values=data"),
    ("attributes", "Attrs", f"{LIST} names=names values=attrs"),
    ("error_request", "Error_Create_Args", f"{HEAD} message=message code=errc"),
    ("stream_request", "Stream_Get_Args", f"{HEAD} execution=ctx stream=stream"),
    ("device_request", "DeviceOrdinal_Get_Args", f"{HEAD} execution=ctx ordinal=device_ordinal"),
    ("api", "Api", "make_error=XLA_FFI_Error_Create get_stream=XLA_FFI_Stream_Get"),
    ("api", "Api", "get_device=XLA_FFI_DeviceOrdinal_Get"),
    ("frame", "CallFrame", f"{HEAD} api=api execution=ctx"),
    ("frame", "CallFrame", "operands=args results=rets attributes=attrs"),
]
CODES = "INVALID_ARGUMENT", "RESOURCE_EXHAUSTED", "FAILED_PRECONDITION", "UNIMPLEMENTED", "INTERNAL"
NUMBERS = {
    "MAJOR": "API_MAJOR",
    "METADATA_QUERY": "Extension_Metadata",
    "BUFFER": "ArgType_BUFFER",
    **{kind: f"AttrType_{kind}" for kind in ("ARRAY", "SCALAR")},
    **{name: f"DataType_{name}" for name in ("U8", "F16", "F32", "BF16")},
    "I8": "DataType_S8",
    "I32": "DataType_S32",
    "E4M3": "DataType_F8E4M3FN",
    "E5M2": "DataType_F8E5M2",
    **{code: f"Error_Code_{code}" for code in CODES},
}


def conditions():
    yield "XLA_MINOR <= XLA_FFI_API_MINOR"
    yield "(int)XLA_BUFFER == (int)XLA_FFI_RetType_BUFFER"
    for ours, theirs in NUMBERS.items():
        yield f"(int)XLA_{ours} == (int)XLA_FFI_{theirs}"
    for ours, theirs, fields in STRUCTS:
        a, b = f"struct xla_{ours}", f"XLA_FFI_{theirs}"
        for x, y in (pair.split("=") for pair in fields.split()):
            yield f"offsetof({a}, {x}) == offsetof({b}, {y})"
            yield f"sizeof((({a} *)0)->{x}) == sizeof((({b} *)0)->{y})"
        if ours.endswith("_request"):
            yield f"sizeof({a}) >= {b}_STRUCT_SIZE"


def test_every_number_is_compared():
    assert set(re.findall(r"XLA_(\w+) =", HEADER.read_text())) == {*NUMBERS, "MINOR"}


def test_layout_and_numbers():
    lines = [f'#include "{HEADER}"', "#include <xla/ffi/api/c_api.h>"]
    lines += [f'_Static_assert({each}, "{each}");' for each in conditions()]
    command = ["cc", "-std=c11", "-fsyntax-only", "-isystem", jax.ffi.include_dir(), "-xc", "-"]
    done = subprocess.run(
        command, input="\n".join(lines), capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr

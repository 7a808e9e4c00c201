"""Loading, and the package's agreement with the header."""

import dataclasses
import inspect
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import attn
from attn._declarations import DECLARATIONS
from attn._library import ffi

BINDING = Path(__file__).parents[1]


def python(code, **variables):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **variables}
    command = [sys.executable, "-c", code]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


def test_generated_files_are_fresh():
    for path, text in runpy.run_path(str(BINDING / "generate.py"))["generated_files"]().items():
        assert path.read_text() == text, "run bindings/python/generate.py"


def test_every_function_is_bound():
    source = "".join(path.read_text() for path in (BINDING / "attn").glob("*.py"))
    assert set(re.findall(r"\.(attn_\w+)", source)) == set(
        re.findall(r"(attn_\w+)\(", DECLARATIONS)
    )


def parameters(function):
    return set(inspect.signature(function).parameters)


@pytest.mark.parametrize(
    ("struct", "names"),
    [
        ("attn_ctx_options", parameters(attn.Context)),
        ("attn_config", {field.name for field in dataclasses.fields(attn.Config)}),
        ("attn_batch", parameters(attn.Plan.schedule)),
        ("attn_cache", parameters(attn.Cache)),
        ("attn_args", parameters(attn.Plan.run) | set(attn.RunOptions.__annotations__)),
        ("attn_slots", parameters(attn.Plan.slots)),
        ("attn_write", parameters(attn.Context.kv_write)),
        ("attn_copy", parameters(attn.Context.kv_copy)),
        ("attn_states", parameters(attn.Context.merge)),
        ("attn_advance", parameters(attn.Context.advance)),
        ("attn_target", set(attn.Target._fields)),
        ("attn_device_info", set(attn.DeviceInfo._fields)),
        ("attn_support", set(attn.Support._fields)),
        ("attn_variant", set(attn.Variant._fields)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_every_field_is_bound(struct, names):
    fields = {name for name, _ in ffi.typeof(struct).fields}
    assert fields - {"struct_size", "flags", "reserved"} <= names


def test_imports_no_array_library():
    done = python("import attn, sys; assert not {'torch', 'numpy'} & set(sys.modules)")
    assert done.returncode == 0, done.stderr


def test_missing_library():
    assert (
        "cannot load /no/libattn.so" in python("import attn", ATTN_LIBRARY="/no/libattn.so").stderr
    )


@pytest.mark.parametrize(("number", "name"), [(7, "0.0.7"), (990100, "99.1.0")])
def test_wrong_version(tmp_path, number, name):
    source, library = tmp_path / "other.c", tmp_path / "other.so"
    source.write_text(f"unsigned attn_version(void) {{ return {number}; }}")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)
    assert f"is libattn {name}, but" in python("import attn", ATTN_LIBRARY=str(library)).stderr


def test_names():
    assert attn.version()[:2] == (attn.constants.VERSION_MAJOR, attn.constants.VERSION_MINOR)
    assert attn.status_name(attn.Status.INVALID_ARGUMENT) == "invalid argument"
    assert (attn.dtype_name(attn.DType.BF16), attn.dtype_size(attn.DType.BF16)) == ("bf16", 2)

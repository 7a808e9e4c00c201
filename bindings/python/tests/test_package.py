"""Loading, and the package's agreement with the header."""

import inspect
import pickle
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import attn
from attn._declarations import DECLARATIONS
from attn._library import failure, ffi
from libraries import python

BINDING = Path(__file__).parents[1]
SOURCE = "".join(
    path.read_text()
    for pattern in ("_*.py", "_operators/*.py")
    for path in (BINDING / "attn").glob(pattern)
)


def test_every_function_is_bound():
    assert set(re.findall(r"\.(attn_\w+)", SOURCE)) == set(
        re.findall(r"(attn_\w+)\(", DECLARATIONS)
    )


def test_every_flag_is_bound():
    flags = {name for name in vars(attn.constants) if name.isupper()}
    flags -= {f"PLAN_{name.upper()}" for name in parameters(attn.Config)}
    unused = flags - set(re.findall(r"\w+", SOURCE))
    assert not [name for name in unused if not name.startswith(("MAX_", "VERSION_"))]


def parameters(function, options=object):
    return {*inspect.signature(function).parameters, *getattr(options, "__annotations__", ())}


NAMES_BY_STRUCT = {
    "attn_error": dir(attn.InvalidArgumentError),
    "attn_target": parameters(attn.Target),
    "attn_device_info": parameters(attn.DeviceInfo),
    "attn_ctx_options": parameters(attn.Context),
    "attn_tensor_desc": {"rank", *parameters(attn.View)},
    "attn_config": parameters(attn.Config),
    "attn_support": parameters(attn.Support),
    "attn_variant": parameters(attn.Variant),
    "attn_batch": parameters(attn.Plan.schedule),
    "attn_cache": parameters(attn.Cache),
    "attn_args": parameters(attn.Plan.run, attn.RunOptions),
    "attn_plan_slots_args": parameters(attn.Plan.slots),
    "attn_cache_slots_args": parameters(attn.Context.cache_slots),
    "attn_kv_write_args": parameters(attn.Context.kv_write) & parameters(attn.Context.rope_write),
    "attn_kv_copy_args": parameters(attn.Context.kv_copy),
    "attn_merge_args": parameters(attn.Context.merge),
    "attn_batch_advance_args": parameters(attn.Context.batch_advance),
    "attn_mask_pack_args": parameters(attn.Context.mask_pack),
    "attn_pages_select_args": parameters(attn.Context.pages_select),
    "attn_top_k_args": parameters(attn.Context.top_k),
    "attn_index_args": parameters(attn.Context.index),
    "attn_index_config": parameters(attn.index_query),
    "attn_compress_args": parameters(attn.Context.compress),
    "attn_rope_args": parameters(attn.Context.rope, attn.RopeOptions),
    "attn_rms_norm_args": parameters(attn.Context.rms_norm),
    "attn_gate_args": parameters(attn.Context.gate),
    "attn_gather_args": parameters(attn.Context.gather),
    "attn_segment_matmul_args": parameters(attn.Context.segment_matmul),
    "attn_sample_args": parameters(attn.Context.sample),
    "attn_chain_verify_args": parameters(attn.Context.chain_verify),
    "attn_state_batch": parameters(attn.StateBatch),
    "attn_causal_conv_args": parameters(attn.Context.causal_conv),
    "attn_recur_args": parameters(attn.Context.recur),
    "attn_recur_config": parameters(attn.recur_query),
}


@pytest.mark.parametrize("struct", re.findall(r"struct (attn_\w+) \{", DECLARATIONS))
def test_every_field_is_bound(struct):
    fields = {name for name, _ in ffi.typeof(struct).fields if not name.startswith("reserved")}
    assert fields - {"struct_size", "flags"} <= set(NAMES_BY_STRUCT[struct])


def test_imports_no_array_library():
    done = python("-c", "import attn, sys; assert not {'torch', 'numpy', 'jax'} & set(sys.modules)")
    assert done.returncode == 0, done.stderr


def test_missing_library():
    assert (
        "cannot load /no/libattn.so"
        in python("-c", "import attn", ATTN_LIBRARY="/no/libattn.so").stderr
    )


def build_stand_in(library, version):
    source = library.with_name("other.c")
    source.write_text(f"unsigned attn_version(void) {{ return {version}; }}")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)


@pytest.mark.parametrize("platlib", ["lib", "lib64"])
def test_finds_the_wheel_s_library(tmp_path, platlib):
    """The stand-in has a wrong version, so the error tells which library was loaded."""
    purelib = tmp_path / "lib/python3.9/site-packages"
    library = tmp_path / platlib / "python3.9/site-packages/.libattn.mesonpy.libs/libattn.so.1"
    shutil.copytree(BINDING / "attn", purelib / "attn")
    library.parent.mkdir(parents=True)
    build_stand_in(library, 7)
    program = f"import sys; sys.path.insert(0, {str(purelib)!r}); import attn"
    assert f"{library} is libattn 0.0.7" in python("-c", program, ATTN_LIBRARY="").stderr


@pytest.mark.parametrize(("number", "name"), [(7, "0.0.7"), (990100, "99.1.0")])
def test_wrong_version(tmp_path, number, name):
    library = tmp_path / "other.so"
    build_stand_in(library, number)
    assert (
        f"is libattn {name}, but" in python("-c", "import attn", ATTN_LIBRARY=str(library)).stderr
    )


def test_a_later_library_s_values_are_reported():
    error = failure(ffi.new("attn_error *", {"status": 77, "fault": 99, "message": b"new"}))
    assert (type(error), error.status, error.fault, str(error)) == (attn.Error, 77, 99, "new")
    assert pickle.loads(pickle.dumps(error)).fault == 99


def test_names():
    assert attn.version()[:2] == (attn.constants.VERSION_MAJOR, attn.constants.VERSION_MINOR)
    assert attn.status_name(attn.Status.INVALID_ARGUMENT) == "invalid argument"
    assert (attn.dtype_name(attn.DType.BF16), attn.dtype_size(attn.DType.BF16)) == ("bf16", 2)


def test_collecting_handles_does_not_take_cffi_s_lock():
    """The collector may run while cffi parses a type, and that lock is not reentrant."""
    program = """
import faulthandler, attn, numpy
faulthandler.dump_traceback_later(20, exit=True)
handles = [attn.Tensor(numpy.zeros(4, "float32")), attn.Context()]
with attn._library.ffi._lock:
    handles.clear()
"""
    done = python("-c", program)
    assert done.returncode == 0, done.stderr

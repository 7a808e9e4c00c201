"""attn.aliases, each time in a new process."""

import pytest

from libraries import python

pytest.importorskip("torch")


def test_imports_give_the_layers_even_beside_real_packages(tmp_path):
    for name in "flashinfer", "flash_attn":
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text("raise SystemExit('the real one')")
        (tmp_path / name / "ops.py").write_text("raise SystemExit('the real one')")
    program = """
import importlib.metadata, importlib.util, sys
sys.path.insert(0, sys.argv[1])
import attn.aliases
attn.aliases.install()
attn.aliases.install()
assert importlib.util.find_spec("flash_attn") and "torch" not in sys.modules

from flashinfer.decode import fast_decode_plan
from flash_attn_3.flash_attn_interface import flash_attn_combine
from flash_attn.bert_padding import pad_input
import flashinfer.utils, flash_attn, flash_attn_interface
import attn.flashinfer, attn.flash_attn
assert flashinfer is attn.flashinfer and flash_attn is attn.flash_attn
assert flashinfer.__spec__.name == "attn.flashinfer"
assert fast_decode_plan is attn.flashinfer.fast_decode_plan
assert pad_input is attn.flash_attn.bert_padding.pad_input
assert flash_attn_interface is attn.flash_attn.v3
assert flash_attn_combine is attn.flash_attn.v3.flash_attn_combine
assert importlib.metadata.version("flashinfer-python") == flashinfer.__version__
assert importlib.metadata.version("flash-attn") == flash_attn.__version__
attn.aliases.install()
for absent in "flashinfer.ops", "flash_attn.ops.triton", "flashinfer.decode.x":
    try:
        importlib.import_module(absent)
    except ModuleNotFoundError as error:
        print(error.name)
"""
    done = python("-c", program, tmp_path)
    assert done.stdout.split() == ["flashinfer.ops", "flash_attn.ops", "flashinfer.decode.x"], (
        done.stderr
    )


def test_one_name_alone_and_a_package_that_is_already_imported(tmp_path):
    (tmp_path / "flash_attn.py").write_text("real = True")
    program = """
import sys
sys.path.insert(0, sys.argv[1])
import attn.aliases
attn.aliases.install("flashinfer")
import flash_attn
assert flash_attn.real
for names in (), ("flash-attn",):
    try:
        attn.aliases.install(*names)
    except attn.InvalidArgumentError as error:
        print(error)
"""
    done = python("-c", program, tmp_path)
    assert done.stdout.splitlines() == [
        "flash_attn: it is imported already; call install() earlier",
        "'flash-attn' is neither 'flashinfer' nor 'flash_attn'",
    ], done.stderr

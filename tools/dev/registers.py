"""Prints docs/registers.md for a build folder. cuobjdump and nvdisasm are in $CUDA_TOOLS.

registers.py FOLDER
"""

from __future__ import annotations

import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HEADER = """\
# Registers of the tuned kernels

`./dev registers` generates this page with the pinned nvcc, so that a diff shows the room that a
change takes. A thread has 255 registers at most, and a tuned kernel that spills fails the build.

- **Launch** is the registers that a thread is launched with, as ptxas reports them.
- **setmaxnreg** is what the warpgroups of a wgmma kernel then trade those for. The largest is the
  limit of its consumers.
- **Live** is the most registers that hold a value at one instruction, by `nvdisasm -lrm count`.
  ptxas needs a few more than that, and may spend spare ones on starting loads early.
- **Stack** is the stack frame and **Spills** the spill stores, in bytes.

| Kernel | Launch | setmaxnreg | Live | Stack | Spills |
|---|--:|--:|--:|--:|--:|"""

# One kernel, for one architecture, in the report that kernels/compile.py keeps.
USAGE = re.compile(
    r"entry function '(?P<kernel>\w+)' for 'sm_(?P<arch>\d+)\w?'"
    r".*?Function properties for (?P=kernel)\s+"
    r"(?P<stack>\d+) bytes stack frame, (?P<spills>\d+) bytes spill stores"
    r".*?Used (?P<launch>\d+) registers",
    re.DOTALL,
)

# A chain of wgmma instructions, from its first to the one that ends its group.
CHAIN = re.compile(r"GMMA.*?gsb0", re.DOTALL)


def fatbins_of(folder: Path, tier: str) -> list[Path]:
    targets = json.loads((folder / "meson-info/intro-targets.json").read_text())
    return sorted(
        Path(target["filename"][0])
        for target in targets
        for sources in target["target_sources"]
        if f"-DVARIANT_TIER=ATTN_TIER_{tier}" in sources.get("compiler", [])
    )


def disassemble(fatbin: Path, arch: str, *options: str) -> str:
    """The machine code, which must have no illegal instruction and no stall in a wgmma chain."""
    tools = Path(os.environ["CUDA_TOOLS"])
    with tempfile.TemporaryDirectory() as folder:
        subprocess.check_output([tools / "cuobjdump", "--extract-elf", "all", fatbin], cwd=folder)
        (cubin,) = Path(folder).glob(f"*.sm_{arch}*.cubin")
        code = subprocess.check_output([tools / "nvdisasm", "-c", *options, cubin], text=True)
    if re.search(r"desc\[UR\d*[13579]\]", code):  # a descriptor takes an aligned pair of registers
        sys.exit(f"dev: {fatbin.stem} has an illegal instruction: see copy_chunk in cp_async.cuh")
    # ptxas fetches a descriptor there if it cannot tell that a warp's lanes share it. A branch on
    # threadIdx far from the loop can cause that.
    if any("R2UR" in chain for chain in CHAIN.findall(code)):
        sys.exit(f"dev: {fatbin.stem} has an R2UR between two wgmmas: branch on warp_index()")
    return code


def row(fatbin: Path) -> str:
    usages = USAGE.finditer(fatbin.with_suffix(".ptxas").read_text())
    # An older kernel is also built for sm90, but only to be tested there.
    usage = min(usages, key=lambda usage: int(usage["arch"]))
    code = disassemble(fatbin, usage["arch"], "-lrm", "count")  # which counts live registers
    traded = sorted({int(count, 16) for count in re.findall(r"USETMAXREG.*?(0x\w+)", code)})
    live = max(map(int, re.findall(r"; *// \| *(\d+)", code)))
    cells = [f"`{usage['kernel']}`", usage["launch"], ", ".join(map(str, traded)), str(live)]
    return f"| {' | '.join([*cells, usage['stack'], usage['spills']])} |"


def main(folder: str) -> None:
    fatbins = fatbins_of(Path(folder), "TUNED")
    if not fatbins:
        sys.exit(f"dev: {folder} has no tuned kernels")
    with ThreadPoolExecutor(4) as pool:
        print(HEADER, *pool.map(row, fatbins), sep="\n")
        general = fatbins_of(Path(folder), "GENERAL")
        list(pool.map(lambda fatbin: disassemble(fatbin, "90"), general))


if __name__ == "__main__":
    main(*sys.argv[1:])

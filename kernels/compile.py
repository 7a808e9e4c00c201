#!/usr/bin/env python3
"""Runs nvcc, through ccache if that is installed, and warns where ptxas has made a kernel slow.

    compile.py NVCC ARGUMENT...

ptxas reports serialised wgmma and an ignored setmaxnreg as information (C75xx), which --warning-as-
error lets through. Spills count in tuned kernels alone, on their own GPUs. Like nvcc's own
warnings, these fail the build under -Werror=all-warnings. ccache replays ptxas's report, so a
cached kernel is checked too. The report is kept beside the output, as NAME.ptxas.
"""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

CARRY_BYTES = 800  # the one thing that a tuned kernel keeps on its stack: see common/carry.cuh
KERNELS = Path(__file__).absolute().parent
# The report on an older GPU's kernel, assembled for sm90 only so that a cap can run it there.
CAPPED = re.compile(r"Compiling entry function '\w+' for 'sm_90'.*?Used \d+", re.DOTALL)
# nvcc takes flags from these variables, which ccache does not hash.
FLAG_VARIABLES = re.compile(r"NVCC_(\w+_FLAGS|CCBIN)|(CUDAFE|PTXAS)_FLAGS")


def run_nvcc(command: list[str]) -> subprocess.CompletedProcess[str]:
    environment = dict(os.environ)
    if shutil.which("ccache") and not any(map(FLAG_VARIABLES.fullmatch, environment)):
        # ccache takes a command without -c for a link. Beside -fatbin or -cubin, nvcc ignores it.
        command = ["ccache", *command, "-c"]
        environment.update(
            CCACHE_BASEDIR=str(KERNELS.parent),  # so that clones share kernels
            CCACHE_NOHASHDIR="1",  # it takes -gencode for -g, under which it hashes the folder
            CCACHE_COMPILERCHECK="content",  # each clone may have its own copy of nvcc
            CCACHE_PREFIX_CPP="preprocess.py",  # by name, since ccache splits a path at spaces
            CCACHE_SLOPPINESS="locale",  # and none that the user allows for C
            PATH=f"{KERNELS}{os.pathsep}{environment['PATH']}",
        )
    return subprocess.run(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def main(command: list[str]) -> int:
    result = run_nvcc([*command, "-Xptxas=-v"])
    slow = r"\(C75\d\d\)"
    if "-DVARIANT_TIER=ATTN_TIER_TUNED" in command:
        slow += rf"|\b[1-9]\d* bytes spill|\b(?!(?:0|{CARRY_BYTES}) )\d+ bytes stack frame"
    findings = re.findall(rf"^.*(?:{slow}).*$", CAPPED.sub("", result.stdout), re.MULTILINE)
    if result.returncode != 0 or (findings and "-Werror=all-warnings" in command):
        print(result.stdout, file=sys.stderr)
        return 1
    if "warning" in result.stdout:
        print(result.stdout, file=sys.stderr)
    output = command[command.index("-o") + 1]
    Path(output).with_suffix(".ptxas").write_text(result.stdout)
    for finding in findings:
        print(f"warning: this nvcc makes {output} slower: {finding.strip()}", file=sys.stderr)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

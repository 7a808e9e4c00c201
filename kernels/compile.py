#!/usr/bin/env python3
"""Runs nvcc, and fails where ptxas has quietly made a kernel slow.

    compile.py NVCC ARGUMENT...

ptxas reports serialised wgmma and an ignored setmaxnreg as information (C75xx), which
--warning-as-error lets through. Spills are an error in tuned kernels alone.
"""

from __future__ import annotations

import re
import subprocess
import sys


def main(command: list[str]) -> int:
    result = subprocess.run(
        [*command, "-Xptxas=-v"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    slow = r"\(C75\d\d\)"
    if "-DVARIANT_TIER=ATTN_TIER_TUNED" in command:
        slow += r"|\b[1-9]\d* bytes (spill|stack frame)"
    if result.returncode == 0 and not re.search(slow, result.stdout):
        return 0
    print(result.stdout, file=sys.stderr)
    return 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

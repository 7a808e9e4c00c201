"""The examples, each of which checks its own results."""

from pathlib import Path

from libraries import need_torch, python

EXAMPLES = Path(__file__).parents[3] / "examples"


def test_paged():
    done = python(EXAMPLES / "paged.py")
    assert "agrees with NumPy" in done.stdout, done.stderr


def test_distributed(device):
    ranks = min(2, need_torch(device).cuda.device_count()) if device == "cuda" else 2
    done = python(
        *("-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"),
        *(f"--nproc-per-node={ranks}", EXAMPLES / "distributed.py"),
        **({} if device == "cuda" else {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}),
    )
    assert done.returncode == 0, done.stderr
    backend = "nccl" if device == "cuda" else "gloo"
    assert done.stdout.count(f"({ranks} x {device}, {backend}) matches") == 2

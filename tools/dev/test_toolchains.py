"""Where ./dev gets Rust and Go, on a machine whose installers are stand-ins."""

import shutil
import subprocess

import pytest

from record import ROOT

SYSTEM_PROGRAMS = "bash cat chmod cp env find grep ln mkdir mktemp mv rm sed sh sort tail"
STAND_INS = {
    "sudo": 'exec "$@"',
    "apt-cache": 'echo "  Candidate: $OFFERED"',
    "apt-get": 'case "$*" in *rustc-web*) make-rust "$root/bin" 1.999.0 ;; esac',
    "make-rust": """mkdir -p "$1" && cd "$1"
        printf '#!/bin/sh\\necho rustc %s' "$2" >rustc && chmod +x rustc && cp rustc cargo""",
    "curl": """echo 'while [ "$1" != --default-toolchain ]; do shift; done
        make-rust "$RUSTUP_HOME/toolchains/$2-host/bin" "$2.0"'""",
}
UBUNTU = "echo rustc-%s; echo rustc-1.74; echo rustc-dbg"
GO = """case $1 in
    version) echo go version go%s linux/amd64 ;;
    env) echo amd64 ;;
    mod) mkdir -p "$GOMODCACHE/$4/bin" "$GOMODCACHE/$4/pkg/tool/host" && cd "$GOMODCACHE/$4"
        printf '#!/bin/sh\\necho go version go1.999.0' >bin/go && : >pkg/tool/host/link ;;
    esac"""


@pytest.fixture
def find(tmp_path):
    """Runs a step of ./dev with more stand-ins, and gives the folder that then has a program."""
    (tmp_path / "bin").mkdir()
    for name in SYSTEM_PROGRAMS.split():
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))
    for name in ("bindings/go/go.mod", "examples/llama/Cargo.toml"):
        (tmp_path / name).parent.mkdir(parents=True)
        shutil.copy(ROOT / name, tmp_path / name)

    def find(step, program, offered="(none)", **stand_ins):
        for name, script in {**STAND_INS, **stand_ins}.items():
            (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
            (tmp_path / "bin" / name).chmod(0o755)
        script = f"""set -euo pipefail
            die() {{ echo "$*" >&2; exit 1; }}
            for part in setup go rust; do source "$0/tools/dev/$part.sh"; done
            {step}; command -v {program}"""
        variables = {"PATH": str(tmp_path / "bin"), "root": str(tmp_path), "OFFERED": offered}
        done = subprocess.run(
            ["bash", "-c", script, ROOT], env=variables, capture_output=True, text=True
        )
        return done.stderr + done.stdout.removeprefix(f"{tmp_path}/").removesuffix(f"/{program}\n")

    return find


def test_a_recent_rust_is_used(find):
    stand_ins = {"rustc": "echo rustc 1.200.0", "cargo": "", "apt-get": "echo called"}
    assert find("need_cargo", "cargo", **stand_ins) == "bin"


def test_a_recent_rust_of_debians_is_installed(find):
    assert find("need_cargo", "cargo", offered="1.999.0+dfsg1") == "bin"


def test_the_newest_rust_of_ubuntus_is_installed(find, tmp_path):
    stand_ins = {"apt-cache": UBUNTU % "1.100", "apt-get": 'echo "$*" >&2', "curl": "exit 6"}
    assert "install rustc-1.100 cargo-1.100" in find("need_cargo", "sh", **stand_ins)
    assert str((tmp_path / ".cache/rustup/programs").readlink()) == "/usr/lib/rust-1.100/bin"


@pytest.mark.parametrize(
    "machine",
    [
        {},
        {"offered": "1.85.0+dfsg1"},
        {"offered": "1.999.0", "rustc": "echo rustc 1.9.0"},
        {"apt-cache": UBUNTU % "1.85"},
    ],
)
def test_otherwise_rust_is_downloaded_once(find, machine):
    assert find("need_cargo", "cargo", **machine) == ".cache/rustup/programs"
    assert find("need_cargo", "cargo", curl="exit 6") == ".cache/rustup/programs"


def test_a_failed_download_of_rust_is_named(find):
    assert "could not download Rust" in find("need_cargo", "cargo", curl="exit 6")


@pytest.mark.parametrize(("release", "folder"), [("1.100.1", "bin"), ("1.19.8", ".cache/go/bin")])
def test_an_old_go_downloads_a_new_one(find, release, folder):
    assert find("need_go", "go", go=GO % release) == folder

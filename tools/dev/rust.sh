# The part of ./dev that tests the Rust crates, and runs examples/llama. Cargo always gets the whole
# workspace, because a part of it would resolve other features and build the dependencies again.

cargo_programs=$root/.cache/cargo/debug
own_rust=$root/.cache/rustup

# The example needs the newest Rust of the workspace's crates.
rust_release() {
    sed -n 's/^rust-version = "\([0-9.]*\)".*/\1/p' "$root/examples/llama/Cargo.toml"
}

has_rust() {
    is_at_least "$(rust_release)" "$(rustc --version 2>/dev/null)" && hash cargo 2>/dev/null
}

# Prints the Rust that apt has, if one is new enough. Debian keeps one for its browsers, "web", and
# Ubuntu keeps several releases side by side.
rust_of_apt() {
    local release
    # apt's would replace an older rustc of apt's, and stay behind any other in PATH.
    ! hash rustc 2>/dev/null && hash apt-get 2>/dev/null && apt_get update >&2 || return
    if is_at_least "$(rust_release)" "$(LC_ALL=C apt-cache policy rustc-web | grep Candidate)"; then
        echo web
        return
    fi
    release=$(apt-cache pkgnames rustc- | sed -n 's/^rustc-\([0-9.]*\)$/\1/p' | sort -V | tail -n1)
    is_at_least "$(rust_release)" "$release" && echo "$release"
}

# With Rust's own installer, which leaves the user's rustup and shell profile as they are.
download_rust() {
    need_packages hash curl -- curl ca-certificates
    curl --proto '=https' --fail --silent --show-error https://sh.rustup.rs |
        RUSTUP_HOME=$own_rust CARGO_HOME=$own_rust RUSTUP_INIT_SKIP_PATH_CHECK=yes sh -s -- -y \
            --quiet --no-modify-path --default-toolchain "$(rust_release)" \
            --profile minimal --component clippy,rustfmt >/dev/null ||
        die "could not download Rust; install $(rust_release) or later"
    ln -sfn "$own_rust/toolchains/$(rust_release)"-*/bin "$own_rust/programs"
}

need_cargo() {
    local release
    has_rust && return
    PATH=$own_rust/programs:$PATH
    has_rust && return
    if release=$(rust_of_apt); then
        apt_get install {rustc,cargo,rustfmt}-"$release" "rust-$release-clippy" ca-certificates
        if [[ $release != web ]]; then # Ubuntu's programs are not in PATH
            mkdir -p "$own_rust"
            ln -sfn "/usr/lib/rust-$release/bin" "$own_rust/programs"
        fi
    else
        download_rust
    fi
    hash -r
}

# Takes the folder that holds the libattn.so to link and to load.
need_rust() {
    need_cargo
    export CARGO_TARGET_DIR=${cargo_programs%/*} ATTN_LIBRARY=$1/libattn.so
    export LD_LIBRARY_PATH=$1${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
}

test_rust() (
    local status=0 ignored=()
    need_wheels test
    need_rust "$root/build/runtime"
    cargo build --locked --quiet || exit
    if [[ $(architecture_of_gpu) && ${ATTN_TEST_TARGET-} != cpu ]]; then
        ignored=(--include-ignored)
    fi
    cargo test --locked --quiet --no-fail-fast -- "${ignored[@]}" || status=1
    LLAMA=$cargo_programs/llama pytest examples/llama/tests || status=1
    exit $status
)

lint_rust() (
    local status=0
    need_rust "$root/build/runtime"
    cargo fmt --check || status=1
    # What `cargo clippy` does, but on the dependencies that are already built.
    RUSTC_WORKSPACE_WRAPPER=clippy-driver CLIPPY_ARGS=-Dwarnings \
        cargo build --locked --quiet --all-targets || status=1
    RUSTDOCFLAGS=-Dwarnings cargo doc --locked --quiet --no-deps --lib || status=1
    exit $status
)

rust_example_result='[1.00, 1.50, 2.00, 10.00, 15.00]'

# Runs the crate's example as the program in the current folder, and checks its result.
run_rust_example() {
    cargo run --quiet | grep -F "$rust_example_result"
}

# The same as on a machine that has no nvcc, and whose Meson is too old. Cargo gets a terminal,
# which is where the build must say that it has no CUDA.
run_rust_example_without_tools() {
    mkdir old
    printf '#!/bin/sh\necho 0.61.2\n' >old/meson
    chmod +x old/meson
    need_packages hash script -- bsdutils
    PATH=$PWD/old:$PATH ATTN_MESON_OPTIONS=-Dnvcc=$PWD/old/nvcc SHELL=/bin/sh \
        script --quiet --return --command 'cargo run --quiet' terminal </dev/null || return
    grep -qF "$rust_example_result" terminal || die "the crate does not work without Meson"
    grep -qF 'built without CUDA' terminal || die "the crate left out CUDA in silence"
}

# Takes a crate and its folder in the checkout, and adds it from git to the program in the current
# folder. Debian 12's cargo-web loads a libgit2 that is too old for it, and so gets a clone's path.
add_crate_from_git() {
    if [[ $(cargo -vV) == *"libgit2: 1.5."*" system)"* ]]; then
        echo "dev: skipped cargo add --git, which this cargo cannot do; using a clone instead"
        git clone --quiet "$root" clone && cargo add --quiet --path "clone/$2"
    else
        cargo add --quiet "$1" --git "file://$root" --rev "$(git -C "$root" rev-parse HEAD)"
    fi
}

# A git dependency finds the library each way in turn. Its own build leaves out CUDA, whose kernels
# take minutes and are already built in build/.
install_rust() (
    local folder message library=$root/build/runtime
    need_build_tools
    need_cargo
    folder=$(mktemp -d) && cd "$folder" || exit
    trap 'rm -rf "$folder"' EXIT
    unset ATTN_LIBRARY CARGO_TARGET_DIR LD_LIBRARY_PATH PKG_CONFIG_PATH

    cargo init --quiet --name engine --vcs none &&
        add_crate_from_git attn bindings/rust/attn &&
        cp "$root/bindings/rust/attn/examples/paged.rs" src/main.rs &&
        run_rust_example_without_tools &&
        ATTN_LIBRARY=$library/libattn.a run_rust_example || exit

    PKG_CONFIG_PATH=$root/build/meson-uninstalled LD_LIBRARY_PATH=$library run_rust_example || exit

    # The library is now a shared one, so another version can stand in for it.
    cc -shared -o future.so -x c - <<<'unsigned attn_version(void) { return 990000; }' || exit
    message=$(LD_LIBRARY_PATH=$library LD_PRELOAD=$PWD/future.so target/debug/engine 2>&1 || true)
    [[ $message == *"is version 99.0.0"* ]] || die "the crate took a library of another version"
)

# Builds the packaged crates outside the checkout. First they make a workspace like this one, which
# reuses its built dependencies. Then a program depends on them, and builds the library from the
# sources in attn-sys.
test_crates() (
    local folder crate
    need_build_tools
    need_rust "$root/build-dist/runtime"
    folder=$(mktemp -d)
    trap 'rm -rf "$folder"' EXIT
    cargo package --quiet --locked --workspace --no-verify --allow-dirty --target-dir "$folder"
    cd "$folder" || exit
    mkdir crates
    for crate in package/*.crate; do
        tar -xzf "$crate" -C crates --touch --transform 's|-[0-9][^/]*/|/|'
    done

    # Cargo reads this in the folders below too.
    mkdir .cargo
    cat >.cargo/config.toml <<'EOF'
[patch.crates-io]
attn.path = "crates/attn"
attn-sys.path = "crates/attn-sys"
EOF
    cp "$root/Cargo.lock" crates
    cat >crates/Cargo.toml <<EOF
[workspace]
members = ["attn", "attn-sys", "llama"]
resolver = "3"
$(sed -n '/^\[profile/,$p' "$root/Cargo.toml")
EOF
    (cd crates && cargo build --quiet)

    unset ATTN_LIBRARY CARGO_TARGET_DIR LD_LIBRARY_PATH
    cargo new --quiet --vcs none engine
    cd engine || exit
    cargo add --quiet --path ../crates/attn
    cp ../crates/attn/examples/paged.rs src/main.rs
    ATTN_NO_PKG_CONFIG=1 ATTN_MESON_OPTIONS=-Dcuda=disabled run_rust_example
)

command_llama() {
    local architecture cublas
    architecture=$(architecture_of_gpu)
    {
        need_build_tools
        need_rust "$root/build-llama/runtime"
        if [[ $architecture ]]; then
            configure_cuda build-llama -Dtests=disabled -Darchitectures="$architecture" \
                -Dhead_dims=64,128,256
            if [[ $(/sbin/ldconfig -p) != *libcublas.so.1[23]* ]]; then
                need_wheels cublas
                cublas=("$venv"/lib/python3*/site-packages/nvidia/cu13/lib)
                LD_LIBRARY_PATH+=:${cublas[0]}
            fi
        else
            echo "building for the CPU alone, because nvidia-smi gives no compute capability" \
                "of 7.5 or more: $(ask_nvidia_smi compute_cap 2>&1)"
            configure build-llama -Dtests=disabled -Dcuda=disabled
        fi
        meson compile -C build-llama attn:shared_library
        cargo build --locked --bin llama
    } >&2
    run_for_caller "$cargo_programs/llama" "$@"
}

# The part of ./dev that tests integrations/candle on the CPU. Its feature `cuda` is left out,
# because with it candle compiles its own kernels and links the CUDA driver.

candle_crate=${root:?}/integrations/candle
minilm=sentence-transformers/all-MiniLM-L6-v2
minilm_revision=1110a243fdf4706b3f48f1d95db1a4f5529b4d41

# Builds a libattn without CUDA, and points Cargo and the loader at it.
need_candle() {
    need_build_tools
    configure build-candle -Dcuda=disabled -Dtests=disabled
    meson compile -C build-candle attn:shared_library
    need_rust "$root/build-candle/runtime"
}

# The similarities are those that transformers gives.
embed_with_candle() {
    local folder=$root/.cache/minilm output
    [[ -f $folder/$minilm_revision ]] || {
        "${venv:?}/bin/hf" download --quiet $minilm tokenizer.json model.safetensors \
            --revision $minilm_revision --local-dir "$folder" && touch "$folder/$minilm_revision"
    } || return
    output=$(cargo run --locked --quiet --example embed -- "$folder" \
        "A cat sleeps on the sofa." "The kitten is napping." "Interest rates rose.") || return
    echo "$output"
    [[ $output == *"0.656  The kitten is napping."*"0.000  Interest rates rose."* ]]
}

# Runs the program of docs/candle.md as that page says, outside the checkout. With the crate's lock
# file and profile, it finds candle already built.
install_candle() (
    local folder page=$root/docs/candle.md
    folder=$(mktemp -d) && cd "$folder" || exit
    trap 'rm -rf "$folder"' EXIT
    cargo init --quiet --name engine --vcs none &&
        sed -n '/^\[profile/,$p' "$candle_crate/Cargo.toml" >>Cargo.toml &&
        cp "$candle_crate/Cargo.lock" . &&
        cargo add --quiet candle-core@0.11 &&
        add_crate_from_git candle-attn integrations/candle || exit
    fenced_block rust "$page" >src/main.rs &&
        cargo run --quiet | diff - <(fenced_block text "$page")
)

# Builds the packaged crate outside the checkout. It names `attn` by version, which Cargo cannot
# look up, so the package gets no lock file.
package_candle() (
    local folder
    folder=$(mktemp -d)
    trap 'rm -rf "$folder"' EXIT
    cargo package --quiet --no-verify --exclude-lockfile --allow-dirty --target-dir "$folder" &&
        tar -xzf "$folder"/package/*.crate -C "$folder" --strip-components=1 --touch &&
        cp Cargo.lock "$folder" && cd "$folder" &&
        cargo build --quiet --all-targets \
            --config "patch.crates-io.attn.path='$root/bindings/rust/attn'"
)

# Takes a language and a Markdown file that has one block of it.
fenced_block() {
    sed -n "/^\`\`\`$1\$/,/^\`\`\`\$/p" "$2" | sed '1d;$d'
}

test_candle() (
    need_wheels test
    need_git
    need_candle
    cd "$candle_crate" || exit
    cargo test --locked --quiet --no-fail-fast && embed_with_candle &&
        cargo run --locked --quiet --example speed -- 2 24 && install_candle && package_candle
)

lint_candle() (
    local status=0
    need_candle
    cd "$candle_crate" || exit
    cargo fmt --check || status=1
    # What `cargo clippy` does, but on the dependencies that are already built.
    RUSTC_WORKSPACE_WRAPPER=clippy-driver CLIPPY_ARGS=-Dwarnings \
        cargo build --locked --quiet --all-targets || status=1
    exit $status
)

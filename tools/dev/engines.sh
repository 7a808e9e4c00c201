# The part of ./dev that tests the back ends for vLLM and SGLang inside those engines, on the CPU.

engines=${root:?}/.cache/engines

# Takes a name, and pip's arguments. Installs into a folder of that name, which lies over the venv,
# so that the engines use its torch instead of the later ones that they ask for.
install_layer() {
    rm -rf "${engines:?}/$1"
    "${venv:?}/bin/pip" install --quiet --disable-pip-version-check --no-deps --no-compile \
        --target "$engines/$1" "${@:2}"
}

# Installs tools/dev/requirements/NAME.txt as a layer, unless it is there.
need_layer() {
    local pins=tools/dev/requirements/$1.txt
    cmp -s "$pins" "$engines/$1/pins" && return
    install_layer "$1" --requirement "$pins"
    # Most of an engine's size is compiled code that the tests never load.
    [[ $1 == engines ]] || find "$engines/$1" \( -name '*.so' -o -name vllm-rs \) -delete
    cp "$pins" "$engines/$1/pins"
}

# The engine finds libattn as a user's would: by the entry points of its installed wheel.
test_engine() {
    need_build_tools
    need_wheels test
    is_at_least 3.11 "$("$venv/bin/python" --version)" || die "$1 needs Python 3.11 or later"
    need_layer engines
    need_layer "$1"
    install_layer libattn --config-settings=setup-args=-Dcuda=disabled \
        --config-settings=build-dir="$root/build-engines" "$root"
    env -u ATTN_LIBRARY OMP_NUM_THREADS=1 \
        PYTHONPATH="$engines/libattn:$engines/$1:$engines/engines:$root/integrations" \
        "$venv/bin/pytest" --override-ini=pythonpath= "integrations/$1"
}

test_vllm() {
    test_engine vllm
}

test_sglang() {
    test_engine sglang
}

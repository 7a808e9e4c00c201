# The part of ./dev that tests attn.jax, as installed from a wheel beside the pinned JAX.

jax_venv=$root/.cache/jax-venv

# The wheel is built in an environment that has no JAX, and leaves out CUDA, whose kernels take
# minutes. ./dev gpu runs the same tests on a GPU.
test_jax() (
    local folder python tests=$root/bindings/python/tests
    need_build_tools
    venv=$jax_venv need_wheels jax
    folder=$(mktemp -d) && cd "$folder" || exit
    trap 'rm -rf "$folder"' EXIT
    unset ATTN_LIBRARY ATTN_JAX_LIBRARY LD_LIBRARY_PATH
    "$jax_venv/bin/pip" install --quiet --disable-pip-version-check --no-deps --target site \
        --config-settings=setup-args=-Dcuda=disabled "$root"
    python=(env PYTHONPATH="$folder/site" "$jax_venv/bin/python")
    "${python[@]}" -m pytest --quiet -o pythonpath= "$tests"/test_jax_*.py
    # The other tests that take JAX's arrays, which test_python skips.
    "${python[@]}" -m pytest --quiet -o pythonpath= -k jax "$tests"/test_{arrays,attention}.py
    "${python[@]}" "$root/bench/jax_attention.py" decode
)

# lint_python and lint_c_sources cover these files too, but there mypy lacks JAX's types.
lint_jax() {
    need_wheels lint
    venv=$jax_venv need_wheels jax
    mypy --python-executable "$jax_venv/bin/python" --cache-dir .cache/jax-mypy \
        --follow-imports silent --untyped-calls-exclude jax \
        bindings/python/attn/jax bench/jax_attention.py
}

# The part of ./dev that tests the Python package, and ./dev itself.

test_python() {
    local headers
    need_wheels test
    # torch.compile builds its CPU code against Python.h.
    headers=$("${venv:?}/bin/python" -c 'import sysconfig; print(sysconfig.get_path("include"))')
    need_packages test -f "$headers/Python.h" -- python3-dev
    ATTN_LIBRARY=$root/build/libattn.so pytest
}

test_dev() {
    need_wheels test
    need_disassembler
    NVCC=$(installed_nvcc || pinned_nvcc) pytest tools/dev
}

lint_python() {
    local status=0
    need_wheels test # mypy reads their types
    need_wheels lint
    ruff format --check || status=1
    ruff check || status=1
    mypy || status=1
    return $status
}

# Takes a Python. Installs the wheel in the current folder into a new environment, which has no
# torch, and runs the example there.
run_installed_example() {
    "$1" -m venv --clear --without-pip environment &&
        "$venv/bin/pip" --python environment/bin/python install --quiet --no-compile \
            --disable-pip-version-check numpy libattn-*-py3-none-*.whl &&
        env -u ATTN_LIBRARY -u PYTHONPATH environment/bin/python "$root/examples/paged.py"
}

# The build leaves out CUDA, whose kernels take minutes and are already built in build/.
install_python() (
    local folder oldest=python3.8
    need_wheels build
    folder=$(mktemp -d) && cd "$folder" || exit
    trap 'rm -rf "$folder"' EXIT

    "$venv/bin/pip" wheel --quiet --disable-pip-version-check --no-deps \
        --config-settings=setup-args=-Dcuda=disabled "git+file://$root" || exit
    run_installed_example "$venv/bin/python" || exit
    export PYENV_VERSION=3.8
    if $oldest -c '' 2>/dev/null; then
        run_installed_example "$oldest"
    else
        echo "Skipped Python 3.8, which is not installed."
    fi
)

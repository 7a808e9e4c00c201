# The part of ./dev that tests the Python package.

test_python() {
    need_wheels test
    ATTN_LIBRARY=$root/build/libattn.so pytest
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

# Takes a Python and pip's arguments. Installs into a new environment in the current folder, which
# has no torch, and runs the example there.
run_installed_example() {
    "$1" -m venv --clear environment &&
        environment/bin/pip install --quiet --disable-pip-version-check numpy "${@:2}" &&
        env -u ATTN_LIBRARY -u PYTHONPATH environment/bin/python "$root/examples/paged.py"
}

# Both builds leave out CUDA, whose kernels take minutes and are already built in build/.
install_python() (
    local folder oldest=python3.8 cpu_only=--config-settings=setup-args=-Dcuda=disabled
    need_wheels build
    folder=$(mktemp -d) && cd "$folder" || exit
    trap 'rm -rf "$folder"' EXIT

    run_installed_example "$venv/bin/python" "$cpu_only" "git+file://$root" || exit
    environment/bin/pip wheel --quiet --disable-pip-version-check --no-deps "$cpu_only" "$root" ||
        exit
    export PYENV_VERSION=3.8
    if ! $oldest -c '' 2>/dev/null; then
        echo "Skipped Python 3.8, which is not installed."
        oldest=$venv/bin/python
    fi
    run_installed_example "$oldest" libattn-*-py3-none-*.whl
)

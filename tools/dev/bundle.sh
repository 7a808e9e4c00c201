# The part of ./dev that fills dist/gpu with what ./dev gpu and ./dev bench run. It has two parts,
# which may be built on different machines: the programs need Check and a network, and the library
# needs nvcc and many cores. The programs load whichever libattn.so.1 lies beside them.

bundle=dist/gpu
bundled_pythons=(3.10 3.11 3.12 3.13 3.14) # those that the pinned torch supports

# Takes `programs` or `library`.
is_current() {
    [[ -f $bundle/$1.digest && $(<"$bundle/$1.digest") == "$(record digest "$1")" ]]
}

version_of_nvcc() {
    "$1" --version | sed -n 's/.*, V\([0-9.]*\)$/\1/p'
}

bundle_programs() {
    local sources program python programs=(attn-tests replay serve attn-info)
    sources=$(record digest programs)
    need_build_tools
    need_check
    configure build-gpu-programs -Dcuda=disabled -Dtests=enabled \
        -Dc_link_args="-Wl,-rpath,\$ORIGIN"
    meson compile -C build-gpu-programs "${programs[@]}" attn_jax
    rm -rf $bundle/programs.digest $bundle/wheels
    mkdir -p $bundle
    for program in "${programs[@]}"; do
        cp "$(program_in build-gpu-programs "$program")" $bundle
    done
    cp --remove-destination build-gpu-programs/bindings/python/xla/libattn_jax.so $bundle
    # Older sanitizers report races that are not there, and hang on mbarriers.
    need_wheels sanitizer
    tar -czf $bundle/sanitizer.tar.gz --exclude=x86 --exclude=docs \
        -C "${venv:?}"/lib/python3*/site-packages/nvidia/cu13 compute-sanitizer
    for python in "${bundled_pythons[@]}"; do
        "$venv/bin/pip" download --quiet --disable-pip-version-check --only-binary :all: \
            --python-version "$python" --platform "manylinux2014_$(uname -m)" \
            --constraint tools/dev/requirements/test.txt --dest $bundle/wheels cffi
    done
    echo "$sources" >$bundle/programs.digest
}

# Takes the nvcc to build with.
bundle_library() {
    local sources
    sources=$(record digest library)
    need_build_tools
    unset NVCC_PREPEND_FLAGS NVCC_APPEND_FLAGS # the record could not vouch for them
    # Ninja does not notice a new compiler at an old path.
    [[ $(cat build-gpu/nvcc.version 2>/dev/null) == "$(version_of_nvcc "$1")" ]] || rm -rf build-gpu
    configure build-gpu -Dcuda=enabled -Dnvcc="$1" -Dtests=disabled -Dolder_on_sm90=true
    version_of_nvcc "$1" >build-gpu/nvcc.version
    meson compile -C build-gpu attn:shared_library
    mkdir -p $bundle
    cp --remove-destination build-gpu/runtime/libattn.so.1 build-gpu/nvcc.version $bundle
    echo "$sources" >$bundle/library.digest
}

# Builds the library with this machine's nvcc unless the bundle has a current one, and points
# programs and the Python package at it.
use_bundled_library() {
    local nvcc
    if ! is_current library; then
        echo "dev: $bundle has no library of these sources, so this builds one" >&2
        nvcc=$(installed_nvcc || pinned_nvcc)
        bundle_library "$nvcc" >&2
    fi
    export ATTN_LIBRARY=$root/$bundle/libattn.so.1
    export ATTN_JAX_LIBRARY=$root/$bundle/libattn_jax.so # one of the programs
    export LD_LIBRARY_PATH=$root/$bundle${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
}

# Takes a Python, and lends it the bundle's cffi if it has none.
use_bundled_cffi() {
    local site=$root/.cache/gpu-site
    has_modules "$1" cffi && return
    rm -rf "$site"
    "$1" -m pip install --quiet --disable-pip-version-check --no-index \
        --find-links $bundle/wheels --target "$site" cffi >&2 ||
        die "$1 has no cffi, and could not install it from $bundle/wheels"
    export PYTHONPATH=$site${PYTHONPATH:+:$PYTHONPATH}
}

command_gpu_build() {
    local nvcc part=${1:-both}
    [[ $# -le 1 && $part =~ ^(programs|library|both)$ ]] ||
        die "gpu-build takes 'programs', 'library' or nothing"
    [[ $part == library ]] || bundle_programs
    if [[ $part != programs ]]; then
        # The record holds only for the pinned release.
        if ! nvcc=$(installed_nvcc) || [[ $(version_of_nvcc "$nvcc") != "$(record nvcc)" ]]; then
            nvcc=$(pinned_nvcc)
        fi
        bundle_library "$nvcc"
    fi
    du -sh $bundle
}

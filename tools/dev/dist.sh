# The part of ./dev that builds a release's tarball and wheel, and uses them outside the checkout.

release_folder=$root/dist/release
release_venv=$root/.cache/dist-venv
wheel_platform=manylinux_2_28_x86_64
sysroot_packages=(sysroot_linux-64=2.28=h4ee821c_9 kernel-headers_linux-64=4.18.0=he073ed8_9)
sysroot=$root/.cache/glibc/x86_64-conda-linux-gnu/sysroot
# With -B, the sysroot's libc and start files come before those beside the compiler.
sysroot_flags=("--sysroot=$sysroot" "-B$sysroot/usr/lib64")

# Installs the headers and libraries of glibc 2.28.
need_sysroot() {
    local folder=$root/.cache/glibc
    [[ -f $folder/pins && $(<"$folder/pins") == "${sysroot_packages[*]}" ]] && return
    rm -rf "$folder"
    install_from_conda_forge "$folder" "${sysroot_packages[@]}" --no-deps
    echo "${sysroot_packages[*]}" >"$folder/pins"
}

# Takes a folder for the wheel, and leaves its build in build-dist. The kernels have the options of
# ./dev gpu-build, so they are the ones that ./dev gpu tests, and ccache has them after ./dev build.
build_wheel() {
    local nvcc options
    nvcc=$(installed_nvcc || pinned_nvcc)
    options=(-Dnvcc="$nvcc" -Dolder_on_sm90=true -Dlibdir=lib -Dpkgconfig.relocatable=true)
    rm -rf build-dist
    CC="cc ${sysroot_flags[*]@Q}" pyproject-build --wheel --no-isolation --outdir "$1" \
        -Cbuild-dir=build-dist "${options[@]/#/-Csetup-args=}"
}

# Takes a folder to work in, and packs the libraries of build-dist.
build_tarball() {
    local name
    name=libattn-$(sed -n 's/^Version: //p' build-dist/meson-private/attn.pc)-linux-x86_64
    meson install -C build-dist --no-rebuild --quiet --tags runtime,devel,bin --destdir "$1/staged"
    mv "$1/staged/usr/local" "$1/$name"
    cp LICENSE "$1/$name"
    tar -czf "$release_folder/$name.tar.gz" -C "$1" --owner=0 --group=0 "$name"
}

command_dist() (
    local folder
    [[ $(uname -m) == x86_64 ]] || die "dist needs an x86-64 machine"
    need_build_tools
    need_ccache
    need_sysroot
    venv=$release_venv need_wheels dist
    PATH=$release_venv/bin:$PATH
    folder=$(mktemp -d)
    trap 'rm -rf "$folder"' EXIT
    rm -rf "$release_folder"

    build_wheel "$folder"
    # This refuses a library that needs a later glibc, and so vouches for the tarball's too.
    auditwheel repair --plat $wheel_platform --only-plat --wheel-dir "$release_folder" \
        "$folder"/*.whl
    build_tarball "$folder"
    du -h "$release_folder"/*
)

# Takes a program and its arguments, and runs it on glibc 2.28.
on_old_glibc() {
    "$sysroot/lib64/ld-linux-x86-64.so.2" --inhibit-cache --library-path "$sysroot/lib64" "$@"
}

# Links the example, which checks its own results, with each library: on glibc 2.28 through CMake,
# and on this machine's glibc through pkg-config.
test_tarball() (
    local linkage
    need_packages hash cmake make pkg-config -- cmake make pkg-config
    stage=$(mktemp -d) && cd "$stage" || exit
    trap 'rm -rf "$stage"' EXIT
    mkdir libattn
    tar -xzf "$release_folder"/libattn-*.tar.gz -C libattn --strip-components=1
    cmp libattn/LICENSE "$root/LICENSE"
    [[ $(on_old_glibc libattn/bin/attn-info --no-devices --target sm90) == *attn_sm90_* ]] ||
        die "the tarball's attn-info lists no sm90 kernel"

    cp "$root/tests/cmake/CMakeLists.txt" "$root/examples/serve.c" .
    CFLAGS="-O2 ${sysroot_flags[*]@Q}" cmake -B build -DCMAKE_PREFIX_PATH="$stage/libattn"
    cmake --build build

    libraries=$stage/libattn/lib
    PKG_CONFIG_PATH=$libraries/pkgconfig link_both_ways -O2 serve.c -lm
    for linkage in shared static; do
        on_old_glibc build/$linkage --cpu
        ./$linkage --cpu
    done
)

# Runs a part of the Python tests on the wheel, in a new environment that has NumPy and no torch.
test_wheel() (
    local folder
    folder=$(mktemp -d) && cd "$folder" || exit
    trap 'rm -rf "$folder"' EXIT
    unset ATTN_LIBRARY LD_LIBRARY_PATH PYTHONPATH
    "$release_venv/bin/python" -m venv --without-pip environment
    "$release_venv/bin/pip" --python environment/bin/python install --quiet --no-compile \
        --disable-pip-version-check --constraint "$root/tools/dev/requirements/test.txt" \
        numpy pytest "$release_folder"/libattn-*-py3-none-$wheel_platform.whl
    compgen -G 'environment/lib*/python3*/site-packages/.libattn.mesonpy.libs/libattn_jax.so' ||
        die "the wheel has no handler for JAX"
    cp -r "$root/bindings/python/tests" .
    environment/bin/pytest --quiet tests/test_{attention,features,operators,plan}.py
)

# The part of ./dev that cross-builds for aarch64, and runs a part of the tests under qemu.

arm64_packages=$root/.cache/arm64

# Unpacks Check for arm64 in .cache. apt gets lists of its own, so dpkg gains no architecture.
need_arm64_check() (
    [[ ! -d $arm64_packages/usr ]] || return 0
    rm -rf "$arm64_packages"
    mkdir -p "$arm64_packages/apt/partial"
    cd "$arm64_packages/apt" || exit
    local package apt=(
        apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64
        -o Dir::State::Lists="$PWD" -o Dir::State::status=/dev/null -o Dir::Cache="$PWD"
    )
    "${apt[@]}" update
    "${apt[@]}" download check libsubunit-dev
    for package in *.deb; do
        dpkg-deb --extract "$package" unpacked
    done
    mv unpacked/usr ..
    rm -rf "$arm64_packages/apt"
)

can_cross_build() {
    [[ $(uname -m) == x86_64 ]] && grep -qsx ID=debian /etc/os-release
}

need_cross_tools() {
    need_packages aarch64-linux-gnu-gcc -E -include stdio.h -x c /dev/null -- \
        gcc-aarch64-linux-gnu libc6-dev-arm64-cross
    need_packages hash qemu-aarch64 -- qemu-user
}

# Its kernels are those of build/, so ccache already has them.
build_aarch64() {
    need_check # here, before pkg-config is pointed at the arm64 packages
    need_cross_tools
    need_arm64_check
    PKG_CONFIG=pkg-config PKG_CONFIG_PATH='' PKG_CONFIG_SYSROOT_DIR=$arm64_packages \
        PKG_CONFIG_LIBDIR=$arm64_packages/usr/lib/aarch64-linux-gnu/pkgconfig \
        configure_everything build-aarch64 --cross-file tools/cross/aarch64.ini >/dev/null
    meson compile -C build-aarch64
}

# Compiles each line of abi/layout.txt as a static assertion.
check_aarch64_layout() {
    awk 'function holds(claim) { printf "_Static_assert(%s, \"%s\");\n", claim, $0 }
        /^ATTN_/ { holds("(long long)" $1 " == " $2) }
        /^attn_/ && NF == 2 { holds("sizeof(" $1 ") == " $2) }
        /^attn_/ && NF > 2 {
            split($1, name, ".")
            holds("offsetof(" name[1] ", " name[2] ") == " $2)
            holds("sizeof(((" name[1] " *)0)->" name[2] ") == " $3)
        }' abi/layout.txt |
        aarch64-linux-gnu-gcc -fsyntax-only -include stddef.h -include abi/attn.h -x c -
}

# Takes the names of Meson's tests. Their time limits, and Check's, are meant for real processors.
emulate() {
    CK_TIMEOUT_MULTIPLIER=100 meson test -C build-aarch64 --no-rebuild --print-errorlogs \
        --timeout-multiplier 10 "$@"
}

test_aarch64() {
    if ! can_cross_build; then
        echo "Skipped the aarch64 cross-build, which needs Debian on x86-64."
        return
    fi
    build_aarch64
    check_aarch64_layout
    emulate api client-1.0 cpu-vectors-portable cpu-vectors-neon driver-operators absent-driver
    CK_RUN_CASE=contexts emulate cpu-threads
    local suite
    for suite in formats variants write; do
        CK_RUN_SUITE=$suite emulate cpu-neon
    done
}

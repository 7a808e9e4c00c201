# The part of ./dev that runs the CPU back end under sanitizers and the fuzzer.

need_clang() {
    # Where clang's own package brings the sanitizers' run times, the second may not exist.
    local probe=(clang "-fsanitize=address,fuzzer" -x c /dev/null -shared -o /dev/null)
    need_packages "${probe[@]}" -- clang llvm
    need_packages "${probe[@]}" -- libclang-rt-dev
}

# Takes a folder, the sanitizers, the compiler's flags and the programs to build.
build_sanitized() {
    need_build_tools
    need_check
    need_clang
    CC=clang configure "$1" -Dcuda=disabled -Dtests=enabled -Doptimization=1 -Db_lundef=false \
        -Db_sanitize="$2" -Dc_args="-gline-tables-only -fno-sanitize-recover=all $3" >/dev/null
    meson compile -C "$1" "${@:4}"
}

# An input is a list of choices, so tracing comparisons would only slow the kernels down.
build_fuzzer() {
    # As without ASan, an allocation that is too large fails, and the library says so.
    export ASAN_OPTIONS=allocator_may_return_null=1${ASAN_OPTIONS:+:$ASAN_OPTIONS}
    build_sanitized build-fuzz address,undefined \
        "-fsanitize=fuzzer-no-link -fno-sanitize-coverage=trace-cmp,stack-depth,indirect-calls" \
        attn-fuzz "$@"
}

# Takes libFuzzer's arguments. An input that fails is left in build-fuzz.
run_fuzzer() {
    build-fuzz/tests/fuzz/attn-fuzz -max_len=512 -len_control=0 -timeout=60 \
        -artifact_prefix=build-fuzz/ -print_final_stats=1 "$@"
}

command_fuzz() {
    local seconds=${1:-1800}
    [[ $# -le 1 && $seconds =~ ^[1-9][0-9]*$ ]] || die "fuzz takes a number of seconds"
    build_fuzzer
    mkdir -p .cache/corpus
    run_fuzzer -max_total_time="$seconds" -entropic_scale_per_exec_time=1 .cache/corpus
}

test_sanitizers() {
    build_fuzzer api-tests
    build-fuzz/tests/api/api-tests
    run_fuzzer -seed=1 -runs=20000 -verbosity=0
    build_sanitized build-threads thread "" cpu-thread-tests
    build-threads/tests/cpu/cpu-thread-tests
}

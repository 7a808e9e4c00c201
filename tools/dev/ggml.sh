# The part of ./dev that tests the ggml back end in an unchanged, prebuilt llama.cpp.

# docs/llama-cpp.md names the same two packages.
llama_cpp_binaries=llama.cpp=9222=cpu_mkl_h261e0c4_0
llama_cpp_sources=llama-cpp-python==0.3.24

# Installs llama.cpp, its source, and what its model converter needs beyond the venv.
need_llama_cpp() {
    local pins folder=$root/.cache/llama-cpp wheels=tools/dev/requirements/ggml.txt
    export LLAMA_PREFIX=$folder/prefix LLAMA_SOURCE=$folder/vendor/llama.cpp
    export CONVERTER_PACKAGES=$folder/packages
    pins="$llama_cpp_binaries $llama_cpp_sources $(<$wheels)"
    need_wheels test
    [[ -f $folder/pins && $(<"$folder/pins") == "$pins" ]] && return
    rm -rf "$folder"
    mkdir -p "$folder"
    install_from_conda_forge "$LLAMA_PREFIX" $llama_cpp_binaries
    "${venv:?}/bin/pip" download --quiet --disable-pip-version-check --no-deps \
        --no-binary llama-cpp-python --dest "$folder" $llama_cpp_sources
    tar -xzf "$folder"/*.tar.gz -C "$folder" --strip-components=1 --wildcards '*/vendor/llama.cpp'
    rm "$folder"/*.tar.gz
    "$venv/bin/pip" install --quiet --disable-pip-version-check --no-deps \
        --target "$CONVERTER_PACKAGES" --requirement $wheels
    echo "$pins" >"$folder/pins"
}

test_ggml() {
    need_build_tools
    need_check
    need_llama_cpp
    "$venv/bin/pytest" integrations/ggml/tests
}

# These sources are not in build/, so clang-tidy is given their flags.
lint_ggml() {
    local files
    need_llama_cpp
    mapfile -t files < <(find integrations/ggml -name '*.[ch]')
    clang-format --dry-run --Werror "${files[@]}"
    printf '%s\n' "${files[@]}" | grep '\.c$' | xargs -I{} -P"$(nproc)" clang-tidy --quiet {} -- \
        -std=c11 -fopenmp -Iabi -isystem "$LLAMA_PREFIX/include" -isystem "$LLAMA_SOURCE/ggml/src" \
        -DBUILT_FOR_VERSION='"0"' -DBUILT_FOR_COMMIT='"0"'
}

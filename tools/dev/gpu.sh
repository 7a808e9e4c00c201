# The part of ./dev that tests on a GPU and keeps the record of it.

bundle=dist/gpu
record=tests/gpu-record.json
logs=.cache/gpu-logs

# One hash of the names and contents of files, less those that no build reads.
hash_files() {
    find "$@" -type f ! -path '*/__pycache__/*' ! -path 'tests/*.py' ! -path $record -print0 |
        LC_ALL=C sort -z | xargs -0 sha256sum | sha256sum | cut -d' ' -f1
}

hash_gpu_sources() {
    hash_files kernels runtime/cuda runtime/core/choice.c runtime/core/shape.c
}

hash_bundle_sources() {
    hash_files abi examples kernels runtime tests tools/attn-info meson.build meson_options.txt
}

bundle_is_current() {
    [[ -f $bundle/sources.sha256 && $(<$bundle/sources.sha256) == "$(hash_bundle_sources)" ]]
}

# The string that a key has in the lines of JSON on standard input.
json_string() {
    sed -n "s/.*\"$1\": \"\([^\"]*\)\".*/\1/p"
}

ask_nvidia_smi() {
    nvidia-smi --id=0 --query-gpu="$1" --format=csv,noheader
}

# The value of -Darchitectures for the first GPU, or nothing if there is none that has kernels.
architecture_of_gpu() {
    case $(ask_nvidia_smi compute_cap 2>/dev/null) in
    7.5) echo sm75 ;;
    9.0) echo sm90 ;;
    8.? | [1-9]?.?) echo sm80 ;;
    esac
}

command_gpu_build() {
    local sources program programs=(attn-tests replay serve attn-info)
    sources=$(hash_bundle_sources)
    need_build_tools
    need_check
    configure_cuda build-gpu -Dtests=enabled -Dolder_on_sm90=true \
        -Dc_link_args="-Wl,-rpath,\$ORIGIN"
    meson compile -C build-gpu "${programs[@]}"
    rm -rf $bundle
    mkdir -p $bundle
    cp build-gpu/runtime/libattn.so.1 $bundle
    for program in "${programs[@]}"; do
        cp "$(program_in build-gpu "$program")" $bundle
    done
    echo "$sources" >$bundle/sources.sha256
    du -sh $bundle
}

# Takes a title, a time limit in seconds, a list of targets, and a command. Runs the command for all
# the targets at once.
run_on_targets() {
    local title=$1 limit=$2 target log verdict status=0
    local -A pids
    for target in $3; do
        ATTN_TEST_TARGET=$target timeout --kill-after=5 "$limit" "${@:4}" \
            &>"$logs/$title-$target.log" &
        pids[$target]=$!
    done
    for target in $3; do
        log=$logs/$title-$target.log verdict=passed
        wait "${pids[$target]}" || verdict="FAILED with status $? (124 is over $limit s)"
        echo "== $title, $target: $verdict, at $SECONDS s; $log ends:"
        tail -n 20 "$log"
        [[ $verdict == passed ]] || status=1
    done
    return $status
}

# Takes the GPU's line of attn-info's JSON, and the targets tested.
write_record() {
    local driver
    driver=$(ask_nvidia_smi driver_version)
    tee $record <<EOF
{
  "gpu": "$(json_string name <<<"$1")",
  "driver": "$driver",
  "date": "$(date -u +%F)",
  "targets": "$2",
  "sources": "$(hash_gpu_sources)"
}
EOF
}

command_gpu() {
    local info gpu sanitizer targets=cuda sanitized=cuda
    [[ -d $bundle ]] || command_gpu_build
    bundle_is_current || die "$bundle was built from other sources; run ./dev gpu-build"
    info=$($bundle/attn-info --json)
    gpu=$(grep '"cuda:0"' <<<"$info") || die "no GPU: $(json_string no_gpu_reason <<<"$info")"
    sanitizer=$(PATH=$PATH:/usr/local/cuda/bin command -v compute-sanitizer) ||
        die "compute-sanitizer, from the CUDA toolkit, is not installed"

    # The older GPUs whose kernels this one can run.
    case $(json_string target <<<"$gpu") in
    sm90) targets+=" sm89 sm86 sm80 sm75" sanitized+=" sm80 sm75" ;;
    sm89) targets+=" sm86" ;;
    sm1??) targets+=" sm89 sm86" ;;
    esac
    mkdir -p $logs
    unset "${!CK_@}" # a filter left in the environment would make a part count as the whole
    run_on_targets tests 240 "$targets" $bundle/attn-tests
    run_on_targets memcheck 240 "$sanitized" env CK_INCLUDE_TAGS=sanitize CK_FORK=no \
        "$sanitizer" --tool memcheck --error-exitcode 1 --report-api-errors no $bundle/attn-tests
    write_record "$gpu" "$targets"
}

command_gpu_status() {
    [[ -f $record ]] || die "there is no $record; run ./dev gpu"
    [[ $(json_string sources <$record) == "$(hash_gpu_sources)" ]] ||
        die "the GPU sources have changed since $record was written; run ./dev gpu"
    echo "The GPU sources passed on $(json_string gpu <$record) on $(json_string date <$record)."
}

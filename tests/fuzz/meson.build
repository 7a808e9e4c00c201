# ./dev fuzz compiles the library with this flag. The programs themselves need no coverage.
for_libfuzzer = '-fsanitize=fuzzer-no-link' in get_option('c_args')

fuzz_library = static_library(
    'fuzz_programs',
    files('attention.c', 'caches.c', 'config.c', 'groups.c', 'input.c', 'memory.c'),
    files('operators.c', 'programs.c', 'recurrent.c', 'sparse.c', 'target.c', 'verdict.c'),
    c_args: for_libfuzzer ? ['-fno-sanitize=fuzzer-no-link', '-Wno-unused-command-line-argument'] : [],
    include_directories: abi_include,
)
fuzz_programs = declare_dependency(include_directories: '.', link_with: fuzz_library)

if for_libfuzzer
    executable(
        'attn-fuzz',
        link_whole: fuzz_library,
        link_args: '-fsanitize=fuzzer',
        dependencies: attn_static_dep,
    )
endif

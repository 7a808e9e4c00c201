thread_tests = executable(
    'cpu-thread-tests',
    'threads.c',
    dependencies: [attn_dep, check, libm, threads],
)
test('cpu-threads', thread_tests, suite: 'cpu', timeout: 120)

schedule_tests = executable(
    'cpu-schedule-tests',
    'schedule.c',
    include_directories: internal_include,
    dependencies: [attn_dep, check, libm],
)
test('cpu-schedule', schedule_tests, suite: 'cpu')

foreach isa, args : isa_args
    vector_checks = static_library(
        'vector_checks_' + isa,
        'vector_checks.c',
        c_args: args,
        include_directories: internal_include,
        dependencies: check,
    )
    vector_tests = executable(
        'cpu-vector-tests-' + isa,
        'vectors.c',
        link_with: vector_checks,
        dependencies: [attn_dep, check, libm],
    )
    test('cpu-vectors-' + isa, vector_tests, suite: 'cpu')
endforeach

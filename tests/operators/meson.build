# Each is NAME.c, which defines NAME_suite.
foreach name : [
    'causal_conv',
    'compress',
    'copy',
    'gate',
    'gather',
    'index',
    'merge',
    'norm',
    'pack',
    'recur',
    'rope',
    'sample',
    'segment_matmul',
    'select',
    'slots',
    'step',
    'store',
    'top_k',
    'chain_verify',
    'write',
]
    suites += name
    suite_sources += files(name + '.c')
endforeach

suite_sources += files('caches.c', 'call.c', 'ranking.c', 'recurrence.c', 'state_steps.c', 'turning.c')
suite_sources += files('compression.c', 'index_problem.c', 'index_reference.c')

# Each is NAME.c, which defines NAME_suite.
foreach name : [
    'causal_conv',
    'copy',
    'gate',
    'gather',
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
    'chain_verify',
    'write',
]
    suites += name
    suite_sources += files(name + '.c')
endforeach

suite_sources += files('caches.c', 'call.c', 'ranking.c', 'recurrence.c', 'state_steps.c', 'turning.c')

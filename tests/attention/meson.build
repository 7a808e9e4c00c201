# Each is NAME.c, which defines NAME_suite. They run in this order, the plainest first.
foreach name : [
    'variants',
    'shapes',
    'brief',
    'few_tokens',
    'memory',
    'mla',
    'fallback',
    'features',
    'formats',
    'groups',
    'layouts',
    'rotation',
    'expansion',
    'masks',
    'prefixes',
    'selection',
    'invariance',
    'new_keys',
    'engines',
    'pitfalls',
    'extremes',
    'repeats',
    'graphs',
    'streams',
    'random',
    'faults',
    'scale',
    'endurance',
]
    suites += name
    suite_sources += files(name + '.c')
endforeach

attention_suites = files(
    'faults.c',
    'features.c',
    'formats.c',
    'graphs.c',
    'memory.c',
    'pitfalls.c',
    'random.c',
    'repeats.c',
    'rotation.c',
    'shapes.c',
    'variants.c',
    'wide.c',
)

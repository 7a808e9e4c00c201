attention_suites = files(
    'faults.c',
    'features.c',
    'graphs.c',
    'memory.c',
    'pitfalls.c',
    'random.c',
    'repeats.c',
    'shapes.c',
    'variants.c',
)

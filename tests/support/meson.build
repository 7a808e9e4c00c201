support_sources = files(
    'arrays.c',
    'harness.c',
    'load.c',
    'main.c',
    'pool.c',
    'problem.c',
    'random.c',
    'routes.c',
    'trial.c',
    'verify.c',
)

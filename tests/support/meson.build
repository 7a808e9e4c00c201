support_sources = files(
    'arrays.c',
    'harness.c',
    'load.c',
    'main.c',
    'places.c',
    'pool.c',
    'problem.c',
    'random.c',
    'routes.c',
    'sight.c',
    'trial.c',
    'verify.c',
)

runtime_sources += files(
    'context.c',
    'kv.c',
    'merge.c',
    'names.c',
    'plan.c',
    'query.c',
    'run.c',
    'schedule.c',
    'step.c',
    'stream.c',
    'tensor.c',
)

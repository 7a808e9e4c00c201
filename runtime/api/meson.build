runtime_sources += files(
    'context.c',
    'names.c',
    'new_keys.c',
    'plan.c',
    'query.c',
    'run.c',
    'schedule.c',
    'stream.c',
    'tensor.c',
)

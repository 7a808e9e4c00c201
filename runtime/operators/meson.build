runtime_sources += files('chunks.c', 'draws.c', 'pools.c', 'rotation.c', 'rotation_args.c')
runtime_sources += files('recur_args.c', 'recur_cpu.c', 'state_batch.c')
runtime_sources += files('index_args.c', 'index_cpu.c')
applied = []
foreach name : operators
    runtime_sources += files(name + '.c')
    applied += 'apply(@0@)'.format(name)
endforeach

configure_file(
    output: 'list.h',
    configuration: {'EACH_OPERATOR(apply)': ' '.join(applied), 'OPERATOR_COUNT': operators.length()},
)

reference_include = include_directories('..')
reference_dep = declare_dependency(
    include_directories: reference_include,
    link_with: static_library(
        'reference',
        ['attention.c', 'numbers.c', 'recurrent.c'],
        c_args: '-fopenmp-simd',
        include_directories: [reference_include, abi_include],
    ),
    dependencies: libm,
)

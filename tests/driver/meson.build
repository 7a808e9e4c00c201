fake_driver = shared_library(
    'cuda',
    files('fake/devices.c', 'fake/driver.c', 'fake/kernels.c', 'fake/memory.c', 'fake/streams.c'),
    c_args: '-Wno-unused-parameter', # it has the driver's signatures
    include_directories: internal_include,
    dependencies: cuda_include,
    soversion: '1',
)

driver_tests = executable(
    'driver-tests',
    'app.c',
    'calls.c',
    'devices.c',
    'failures.c',
    'forks.c',
    'launches.c',
    'lifetimes.c',
    'main.c',
    'random.c',
    include_directories: internal_include,
    link_with: fake_driver,
    dependencies: [counted_heap, fuzz_programs, cuda_include, check, threads],
)
test('driver', driver_tests, suite: 'driver', timeout: 240)

operator_tests = executable(
    'driver-operator-tests',
    'app.c',
    'operators.c',
    link_with: fake_driver,
    dependencies: [attn_internal_dep, check],
)
test('driver-operators', operator_tests, suite: 'driver')

custom_target(
    input: 'sm90_operator.cu',
    output: 'sm90_operator.fatbin',
    depfile: 'sm90_operator.d',
    command: [
        compile_script,
        nvcc,
        ['-fatbin', '-std=c++17', warnings, everywhere],
        ['-I', meson.project_source_root() / 'abi', '-I', meson.project_source_root() / 'kernels'],
        ['-MD', '-MF', '@DEPFILE@', '-o', '@OUTPUT@', '@INPUT@'],
    ],
    build_by_default: true,
)

subdir('absent')

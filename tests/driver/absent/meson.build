configure_file(output: 'libcuda.so.1', configuration: {}, output_format: 'c')
library_path = environment()
library_path.prepend('LD_LIBRARY_PATH', meson.current_build_dir())

absent_tests = executable('absent-driver-tests', 'absent.c', dependencies: [attn_dep, check])
test('absent-driver', absent_tests, env: library_path, suite: 'driver')

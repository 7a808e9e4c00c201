# A project of its own, built against an installed libattn and an installed ggml.
project(
    'ggml-attn',
    'c',
    license: 'Apache-2.0',
    meson_version: '>= 1.0',
    default_options: ['buildtype=release', 'c_std=c11', 'warning_level=3', 'libdir=lib'],
)

fs = import('fs')
cc = meson.get_compiler('c')
add_project_arguments('-Wshadow', '-Wmissing-prototypes', '-Wvla', language: 'c')
attn = dependency('attn', version: '>= 1.1')

prefix = get_option('ggml_prefix')
source = get_option('ggml_source')
if not fs.is_absolute(prefix) or not fs.is_file(prefix / 'include/ggml.h')
    error('-Dggml_prefix must be the absolute path of a folder that has include/ggml.h')
endif
if not fs.is_absolute(source) or not fs.is_file(source / 'src/ggml-backend-impl.h')
    error('-Dggml_source must be the absolute path of a folder that has src/ggml-backend-impl.h')
endif
ggml_libraries = [prefix / 'lib', prefix / 'lib64']
# ggml does not install the header that back ends need, so that one comes from its source.
ggml = declare_dependency(
    compile_args: ['-isystem' + prefix / 'include', '-isystem' + source / 'src'],
    dependencies: cc.find_library('ggml-base', dirs: ggml_libraries),
)

# Another ggml's source may lay out the private structs differently, which nothing could detect at
# run time. The public half of the same interface is the evidence at hand.
if fs.read(prefix / 'include/ggml-backend.h') != fs.read(source / 'include/ggml-backend.h')
    error('-Dggml_source does not match the ggml in -Dggml_prefix: ggml-backend.h differs')
endif

built_for = cc.run(
    '''#include <ggml.h>
    #include <stdio.h>
    int main(void) { return printf("%s %s", ggml_version(), ggml_commit()) < 0; }''',
    dependencies: ggml,
    args: ['-Wl,-rpath,' + ':'.join(ggml_libraries)],
    name: 'the version of ggml',
)
if not built_for.compiled() or built_for.returncode() != 0
    error('cannot run a program with the libggml-base of', prefix, '; see meson-log.txt')
endif
version = built_for.stdout().split()

# The program has loaded its ggml by then, so only libattn needs a search path.
backend = shared_library(
    'ggml-attn',
    files('backend.c', 'mask.c', 'op.c', 'runner.c', 'split.c', 'worker.c'),
    c_args: [
        '-DBUILT_FOR_VERSION="@0@"'.format(version[0]),
        '-DBUILT_FOR_COMMIT="@0@"'.format(version[1]),
    ],
    dependencies: [attn, ggml, dependency('openmp'), cc.find_library('m')],
    gnu_symbol_visibility: 'hidden',
    install: true,
    install_rpath: attn.get_variable('libdir'),
)

if get_option('tests')
    whole_ggml = [ggml, cc.find_library('ggml', dirs: ggml_libraries), cc.find_library('m')]
    check = dependency('check')
    test_op = executable('test-op', 'tests/test_op.c', dependencies: [whole_ggml, check])
    test('op', test_op, args: backend, timeout: 600)
    test_blocks = executable(
        'test-blocks',
        'tests/test_blocks.c',
        dependencies: [whole_ggml, attn, check],
    )
    test('blocks', test_blocks, timeout: 300)
    executable('op-time', 'bench/op_time.c', dependencies: whole_ggml)
endif

summary('ggml', built_for.stdout())

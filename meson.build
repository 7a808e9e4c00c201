project(
    'libattn',
    'c',
    version: '1.2.0',
    license: 'Apache-2.0',
    meson_version: '>= 1.0',
    default_options: ['buildtype=release', 'c_std=c11', 'warning_level=3'],
)

cc = meson.get_compiler('c')
add_project_arguments(
    '-D_GNU_SOURCE',
    '-Wshadow',
    '-Wstrict-prototypes',
    '-Wmissing-prototypes',
    '-Wvla',
    language: 'c',
)
# GCC 13.3 takes the wrong branch after it unswitches a loop that tests one value both against a set
# and for equality, as row_encode tests a dtype. No later GCC has been shown to be right.
if cc.get_id() == 'gcc' and cc.version().version_compare('>=13')
    add_project_arguments('-fno-unswitch-loops', language: 'c')
endif
libm = cc.find_library('m')
threads = dependency('threads')

nvcc_places = get_option('nvcc') != '' ? get_option('nvcc') : ['nvcc', '/usr/local/cuda/bin/nvcc']
nvcc = find_program(nvcc_places, required: get_option('cuda'))
with_cuda = nvcc.found()

abi_include = include_directories('abi')
internal_include = include_directories('abi', 'kernels', 'runtime')
public_header = files('abi/attn.h')
version_script = files('abi/attn.map')

subdir('kernels')
subdir('runtime')
summary('CUDA', with_cuda, bool_yn: true)

# The crate attn-sys carries only the folders above.
if not import('fs').is_dir('tools')
    subdir_done()
endif

if get_option('python')
    subdir('bindings/python')
endif
subdir('bindings/python/xla')
subdir('tools/attn-info')
subdir('examples')
if get_option('tests').allowed()
    subdir('bench')
    subdir('tests')
endif

install_headers(public_header)
import('pkgconfig').generate(
    libattn_shared,
    name: 'attn',
    description: 'Attention for LLM serving',
    libraries_private: runtime_dependencies,
)
subdir('tools/cmake')

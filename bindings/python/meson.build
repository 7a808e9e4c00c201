# Nothing is compiled against Python, so one wheel serves every version of it. meson-python puts the
# shared libraries in a folder beside the package.
install_subdir(
    'attn',
    install_dir: import('python').find_installation().get_install_dir(),
    exclude_directories: [
        '__pycache__',
        '_operators/__pycache__',
        'flash_attn/__pycache__',
        'flashinfer/__pycache__',
        'jax/__pycache__',
        'sglang/__pycache__',
        'vllm/__pycache__',
    ],
    install_tag: 'python-runtime',
)

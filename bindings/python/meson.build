# The package with the library inside. Nothing is compiled against Python, so one wheel serves all.
package_parent = import('python').find_installation(pure: false).get_install_dir()

install_subdir(
    'attn',
    install_dir: package_parent,
    exclude_directories: ['__pycache__', 'flashinfer/__pycache__'],
    install_tag: 'python-runtime',
)
custom_target(
    input: libattn_shared,
    output: 'libattn.so',
    command: ['cp', '@INPUT@', '@OUTPUT@'],
    install: true,
    install_dir: package_parent / 'attn',
    install_tag: 'python-runtime',
)

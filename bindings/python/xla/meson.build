# It shares the libattn.so.1 that the Python package has loaded before it. The tag keeps it out of
# the tarball. Every build has the target, so that clang-tidy finds its flags.
shared_library(
    'attn_jax',
    ['call.c', 'handler.c', 'plans.c', 'step.c'],
    dependencies: [attn_shared_dep, threads],
    gnu_symbol_visibility: 'hidden',
    build_by_default: get_option('python'),
    install: get_option('python'),
    install_rpath: '$ORIGIN',
    install_tag: 'python-runtime',
)

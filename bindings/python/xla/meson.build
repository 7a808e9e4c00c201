# It shares the libattn.so.1 that the Python package has loaded before it. The tag keeps it out of
# the tarball.
shared_library(
    'attn_jax',
    ['call.c', 'handler.c', 'plans.c', 'step.c'],
    dependencies: [attn_shared_dep, threads],
    gnu_symbol_visibility: 'hidden',
    install: true,
    install_rpath: '$ORIGIN',
    install_tag: 'python-runtime',
)

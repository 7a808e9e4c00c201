serve = executable('serve', 'serve.c', dependencies: [attn_dep, libm])
test('serve', serve, args: '--cpu', suite: 'examples', timeout: 120)

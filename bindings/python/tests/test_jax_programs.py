"""Whole programs: the one in docs/jax.md, and those that need a JAX with several devices."""

import re
from pathlib import Path

from jax_support import on_each_device, place
from libraries import python

GUIDE = Path(__file__).parents[3] / "docs/jax.md"
TWO_CPUS = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
PRELUDE = """
import functools, attn.jax, jax, numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
q, k, v = np.random.default_rng(0).standard_normal((3, 2, 9, 4, 16), np.float32)
want = jax.nn.dot_product_attention(q, k, v)
mesh = Mesh(jax.devices(), ["x"])
close = functools.partial(np.testing.assert_allclose, atol=1e-5, rtol=0)
"""


def on_two_devices(program):
    done = python("-c", PRELUDE + program, **TWO_CPUS)
    assert done.returncode == 0, done.stderr


@on_each_device
def test_the_guide_s_program(platform):
    place(platform, ())
    (program,) = re.findall(r"A whole program.*?```python\n(.*?)```", GUIDE.read_text(), re.DOTALL)
    done = python("-c", program, JAX_PLATFORMS=platform)
    assert (done.returncode, done.stdout) == (0, "3 steps, 1 trace\n"), done.stderr


def test_arrays_on_different_devices():
    program = """
first, second = jax.devices()
attn.jax.dot_product_attention(jax.device_put(q, first), k, jax.device_put(v, second))
"""
    message = python("-c", PRELUDE + program, **TWO_CPUS).stderr
    assert re.search("ValueError: .*incompatible devices.* query .* value ", message), message


def test_sharding():
    on_two_devices("""
heads = P(None, None, "x")
by_head = jax.shard_map(attn.jax.dot_product_attention, mesh=mesh, in_specs=heads, out_specs=heads)
close(jax.jit(by_head)(q, k, v), want)

def summed(q):
    out = attn.jax.dot_product_attention(q, k[:1], v[:1])
    assert jax.typeof(out) == jax.typeof(q)
    return jax.lax.psum(out, "x")

total = jax.shard_map(summed, mesh=mesh, in_specs=P("x"), out_specs=P())(q)
close(total[0], jax.nn.dot_product_attention(q, k[[0, 0]], v[[0, 0]]).sum(0))

close(attn.jax.dot_product_attention(*jax.device_put((q, k, v), NamedSharding(mesh, heads))), want)
""")

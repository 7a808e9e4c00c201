"""libattn inside JAX's traced programs, on the CPU and CUDA. docs/jax.md is the guide."""

from ._dense import attention, dot_product_attention
from ._handler import check
from ._paged import paged_attention

__all__ = ["attention", "check", "dot_product_attention", "paged_attention"]

"""FlashAttention's inference calls on libattn: `import attn.flash_attn as flash_attn`.

The names here are those of flash-attn 2, and `v3` has those of FlashAttention-3. It needs torch.
"""

from . import bert_padding, flash_attn_interface, v3
from ._faults import check
from .flash_attn_interface import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)

__version__ = "2.8.3"  # of the interface, which callers compare against

__all__ = [
    "bert_padding",
    "check",
    "flash_attn_func",
    "flash_attn_interface",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "v3",
]

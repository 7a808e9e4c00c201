"""DeepSeek V3.2's indexer op: it stores the step's index keys, and selects each query's tokens."""

# torch infers a schema from the annotations here, so they cannot be postponed.
import dataclasses
import functools
import json
from typing import Any, Optional

import torch
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.models.deepseek_v2 import DeepseekV32IndexerCache, Indexer
from vllm.platforms import current_platform
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionMetadataBuilder,
    MultipleOf,
)

from .._cache import Cache
from .._engines import Watch
from .._support import Target, index_query
from .._tensor import Tensor
from ..errors import UnsupportedError
from . import NAME, logger
from ._formats import index_parts
from ._steps import note_requests, widest_replay

_OP = "libattn::vllm_index"
# On CUDA, vLLM's default classes for these models call DeepGEMM themselves, not through an op.
_FUSED_INDEXER = "vllm.models.deepseek_v32.attention", "DeepseekV32Indexer"
GENERIC_CLASSES = {
    "DeepseekV32ForCausalLM": "vllm.model_executor.models.deepseek_v2:DeepseekV3ForCausalLM",
    "GlmMoeDsaForCausalLM": "vllm.model_executor.models.deepseek_v2:GlmMoeDsaForCausalLM",
    "DeepseekV32MTPModel": "vllm.model_executor.models.deepseek_mtp:DeepSeekMTP",
}
_tell_once = functools.lru_cache(maxsize=None)(logger.info)


@dataclasses.dataclass
class Metadata:
    query_start_loc: torch.Tensor
    seq_lens: torch.Tensor
    block_table: torch.Tensor
    slot_mapping: torch.Tensor
    max_kv_len: int  # 0 is all that the table can list
    watch: Watch


class IndexBuilder(AttentionMetadataBuilder):
    """The kernels read the lengths themselves, so a step needs no preparation."""

    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(
        self, kv_cache_spec: Any, layer_names: "list[str]", vllm_config: Any, device: torch.device
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._watch = Watch(device, logger)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> Metadata:
        batch = common_attn_metadata
        note_requests(self._watch, batch)
        # A graph would freeze this step's bound, and a drafter's later steps would outgrow it.
        may_repeat = batch.max_query_len <= max(widest_replay(self.vllm_config), 1)
        return Metadata(
            query_start_loc=batch.query_start_loc[: batch.num_reqs + 1],
            seq_lens=batch.seq_lens[: batch.num_reqs],
            block_table=batch.block_table_tensor,
            slot_mapping=batch.slot_mapping,
            max_kv_len=0 if may_repeat else batch.max_seq_len,
            watch=self._watch,
        )

    def update_draft_decode_metadata(self, metadata: Metadata) -> None:
        pass


class IndexBackend(AttentionBackend):
    @staticmethod
    def get_name() -> str:
        return f"{NAME}_INDEXER"

    @staticmethod
    def get_builder_cls() -> "type[IndexBuilder]":
        return IndexBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> "list[Any]":
        return [MultipleOf(4)]  # so that every block starts on a 16-byte boundary


@functools.lru_cache(maxsize=1024)
def _scratch_bytes(shape: torch.Size, dtype: torch.dtype, max_kv_len: int) -> int:
    limits = {"max_tokens": shape[0], "max_kv_len": max_kv_len}
    return index_query(Target(), shape[1], shape[2], dtype, **limits).scratch_bytes


class IndexCache(DeepseekV32IndexerCache):
    """vLLM's layer for the index keys, with libattn's builder and kernels."""

    def __init__(self, theirs: Any, max_model_len: int) -> None:
        super().__init__(theirs.head_dim, theirs.dtype, theirs.prefix, theirs.cache_config)
        self._max_model_len = max_model_len
        self._table = Tensor(torch.zeros(1, 1, dtype=torch.int32, device="cpu"))
        self._identity: Any = None

    def get_attn_backend(self) -> "type[IndexBackend]":
        return IndexBackend

    def _describe(self) -> None:
        identity = self.kv_cache.data_ptr(), self.kv_cache.shape
        if identity != self._identity:
            fields, self._identity = index_parts(self.kv_cache), identity
            self._unpaged, self._paged = Cache(**fields), Cache(**fields, pages=self._table)

    def select(
        self,
        step: Optional[Metadata],
        q: torch.Tensor,
        k: torch.Tensor,
        weights: torch.Tensor,
        selected: torch.Tensor,
    ) -> None:
        longest = self._max_model_len
        if step is not None:
            longest = step.max_kv_len or step.block_table.shape[1] * self.kv_cache.shape[1]
        scratch = q.new_empty(_scratch_bytes(q.shape, q.dtype, longest), dtype=torch.uint8)
        if step is None:  # vLLM is measuring memory, which includes the scratch
            return
        self._describe()
        self._table.set(step.block_table)
        slots = step.slot_mapping[: len(k)]
        with step.watch:
            step.watch.context.kv_write(self._unpaged, k[: len(slots), None], None, slots)
            step.watch.context.index(
                self._paged,
                q,
                selected[: len(q), None],
                weights=weights,
                q_offsets=step.query_start_loc,
                kv_lens=step.seq_lens,
                max_kv_len=step.max_kv_len,
                scratch=scratch,
            )


@torch.library.custom_op(_OP, mutates_args=("selected",))
@eager_break_during_capture  # type: ignore[untyped-decorator]
def _index(
    q: torch.Tensor, k: torch.Tensor, weights: torch.Tensor, selected: torch.Tensor, name: str
) -> None:
    step, layer, *_ = get_attention_context(name)
    layer.select(step, q, k, weights, selected)


class IndexOp(torch.nn.Module):
    """In place of vLLM's SparseAttnIndexer. The scales of `q_quant` are in the weights."""

    def __init__(self, name: str, topk_indices_buffer: torch.Tensor) -> None:
        super().__init__()
        self._name, self.topk_indices_buffer = name, topk_indices_buffer

    def forward(
        self,
        hidden_states: torch.Tensor,
        q_quant: torch.Tensor,
        k: torch.Tensor,
        weights: torch.Tensor,
    ) -> torch.Tensor:
        _index(q_quant, k, weights, self.topk_indices_buffer, self._name)
        return self.topk_indices_buffer


def take_over(indexer: Any) -> None:
    """Give one layer's indexer libattn's op and cache layer. vLLM's classes stay as they are."""
    config, kind = get_current_vllm_config(), type(indexer)
    if (kind.__module__, kind.__name__) == _FUSED_INDEXER:
        advice = f"pass --model-class-overrides '{json.dumps(GENERIC_CLASSES)}'"
        if not current_platform.has_device_capability(90):
            raise UnsupportedError(f"vLLM's own indexer needs sm90; for libattn's, {advice}")
        _tell_once(f"The indexer is vLLM's own. For libattn's, {advice}")
        return
    if kind is not Indexer:
        raise UnsupportedError(f"libattn's back end does not serve models with a {kind.__name__}")
    if config.attention_config.indexer_kv_dtype not in ("auto", "fp8"):
        raise UnsupportedError("libattn's back end keeps the indexer's keys in fp8 alone")

    compilation, name = config.compilation_config, indexer.k_cache.prefix
    del compilation.static_forward_context[name]
    indexer.k_cache = IndexCache(indexer.k_cache, indexer.max_model_len)
    indexer.indexer_op = IndexOp(name, indexer.topk_indices_buffer)
    # That kernel is Triton's, which has no e4m3 before sm89.
    indexer.use_fused_indexer_q &= current_platform.has_device_capability(89)
    splitting = compilation.splitting_ops or []
    if "vllm::sparse_attn_indexer" in splitting and _OP not in splitting:
        splitting.append(_OP)  # so it stays out of piecewise graphs, as attention does

"""What the back end tells vLLM that it can do. vLLM refuses everything else at start-up."""

from __future__ import annotations

import dataclasses
from typing import Any, ClassVar

import torch
from vllm.model_executor.layers.attention.mla_attention import MLACommonBackend
from vllm.v1.attention.backend import AttentionBackend, AttentionType

from ..constants import MAX_HEAD_DIM
from . import NAME
from ._builder import Builder
from ._formats import BY_TOKEN, DS_MLA, FP8, SCALE_BYTES
from ._layer import Impl
from ._mla import MLABuilder, MLAImpl
from ._sparse import SparseBuilder, SparseImpl

_DTYPES = [torch.float16, torch.bfloat16, torch.float32]
_PLAIN_CACHES = ["auto", "float16", "bfloat16"]


class Backend(AttentionBackend):
    """Every layer but those of latent attention."""

    supported_dtypes: ClassVar = _DTYPES
    supported_kv_cache_dtypes: ClassVar = [*_PLAIN_CACHES, *FP8, *BY_TOKEN]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_impl_cls() -> type[Impl]:
        return Impl

    @staticmethod
    def get_builder_cls() -> type[Builder]:
        return Builder

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        if spec.state_content_bytes is not None or not spec.kv_quant_mode.is_per_token_head:
            return spec
        row_bytes = spec.head_size + spec.head_size_v + 2 * SCALE_BYTES
        return dataclasses.replace(spec, state_content_bytes=row_bytes)

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= MAX_HEAD_DIM

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return head_size_v <= MAX_HEAD_DIM

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in tuple(AttentionType)

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True


class MLABackend(MLACommonBackend):
    """Dense latent attention. vLLM reads every fp8 latent cache as e4m3."""

    supported_dtypes: ClassVar = _DTYPES
    supported_kv_cache_dtypes: ClassVar = [*_PLAIN_CACHES, "fp8", "fp8_e4m3"]

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_impl_cls() -> type[MLAImpl]:
        return MLAImpl

    @staticmethod
    def get_builder_cls() -> type[MLABuilder]:
        return MLABuilder


class SparseBackend(AttentionBackend):
    """Latent attention over the tokens that an indexer selects."""

    supported_dtypes: ClassVar = _DTYPES
    supported_kv_cache_dtypes: ClassVar = [*MLABackend.supported_kv_cache_dtypes, DS_MLA]

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_impl_cls() -> type[SparseImpl]:
        return SparseImpl

    @staticmethod
    def get_builder_cls() -> type[SparseBuilder]:
        return SparseBuilder

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= MAX_HEAD_DIM

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def is_sparse(cls) -> bool:
        return True


class Selector(Backend):
    """Lets one name serve every kind of layer, though vLLM wants a class for each.

    For each kind, vLLM validates the selected class and then asks it for the name of the class to
    load. The answer is the one that was just validated.
    """

    _validated: ClassVar[type[AttentionBackend]] = Backend

    @classmethod
    def validate_configuration(cls, *, use_mla: bool, **layer: Any) -> list[str]:
        latent = SparseBackend if layer.get("use_sparse") else MLABackend
        cls._validated = latent if use_mla else Backend
        reasons: list[str] = cls._validated.validate_configuration(use_mla=use_mla, **layer)
        return reasons

    @classmethod
    def full_cls_name(cls) -> tuple[str, str]:
        return cls._validated.__module__, cls._validated.__qualname__

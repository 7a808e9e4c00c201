"""The scales of q, k and v, which FlashInfer takes as numbers or as tensors."""

from __future__ import annotations

from typing import Any, Optional, Sequence, Tuple, Union

import torch

from ..errors import InvalidArgumentError, UnsupportedError

Scale = Union[float, torch.Tensor, None]
# Those of q, k and v that stay tensors: as the run's q_scales, and the cache's k_ and v_scales.
ScaleTensors = Tuple[Optional[torch.Tensor], Optional[torch.Tensor], Optional[torch.Tensor]]

NO_TENSORS: ScaleTensors = (None, None, None)


def run_scales(
    by_position: Sequence[Any], q_scale: Scale, k_scale: Scale, v_scale: Scale
) -> Sequence[Scale]:
    """The scales of q, k and v, which `run` takes by name, and for fp8 queries by position too."""
    if not by_position:
        unscaled = q_scale is None and k_scale is None and v_scale is None
        return () if unscaled else (q_scale, k_scale, v_scale)
    if len(by_position) != 3:
        raise InvalidArgumentError("args: only the scales of q, k and v may follow the cache")
    pairs = zip(by_position, (q_scale, k_scale, v_scale))
    return [b if a is None else a if b is None else a * b for a, b in pairs]


def with_token_scales(tensors: ScaleTensors, by_token: Sequence[torch.Tensor]) -> ScaleTensors:
    """Put in the scales of k and v by token, which take the place of any by head."""
    if tensors[1] is not None or tensors[2] is not None:
        raise UnsupportedError("kv_cache_sf: beside it, the scales of q, k and v must be numbers")
    return tensors[0], by_token[0], by_token[1]


def _split(scale: Scale, device: torch.device) -> tuple[float, torch.Tensor | None]:
    """A number and a tensor whose product is the scale. One on the GPU stays there."""
    if scale is None:
        return 1.0, None
    if type(scale) is float:
        return scale, None
    if isinstance(scale, torch.Tensor) and (scale.device == device or scale.numel() != 1):
        return 1.0, scale.reshape(-1).float()
    return float(scale), None


def split_scales(
    kv_heads: int, device: torch.device, q_scale: Scale, k_scale: Scale, v_scale: Scale
) -> tuple[float, float, ScaleTensors]:
    """A factor of the scores, a factor of the output, and the tensors, or NO_TENSORS itself.

    Numbers go into the run's own factors, since those can be 0 and a cache's cannot. A tensor for
    the queries joins that of the keys unless it differs within a group, as more kernels take that.
    """
    q, by_query = _split(q_scale, device)
    k, by_key = _split(k_scale, device)
    v, by_value = _split(v_scale, device)
    if by_query is None and by_key is None and by_value is None:
        return q * k, v, NO_TENSORS
    if by_query is not None and len(by_query) in (1, kv_heads):
        return q * k, v, (None, by_query if by_key is None else by_query * by_key, by_value)
    return q * k, v, (by_query, by_key, by_value)

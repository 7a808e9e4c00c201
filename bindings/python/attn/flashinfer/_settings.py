"""FlashInfer's options in libattn's terms."""

from __future__ import annotations

import math
from typing import Any, Mapping, NamedTuple, Union

import torch

from .._attention import most_tokens
from .._plan import RunOptions
from .._support import Config
from ..constants import MAX_KV_LEN, Input
from ..errors import InvalidArgumentError, UnsupportedError

DTypeLike = Union[str, torch.dtype]

_MODES = {"NONE": 0, "ALIBI": Input.ALIBI, "ROPE_LLAMA": Input.ROPE}

# Arguments that would change the results in ways that the library does not offer.
_REFUSED = (
    "max_item_len_ptr",
    "o_indptr",
    "prefix_len_ptr",
    "token_pos_in_items_ptr",
    "use_profiler",
    "v_indptr",
    "v_sf_swizzled",
)


def refuse(**options: Any) -> None:
    """Raise if any of these options is in use."""
    for name, value in options.items():
        if value is not None and value is not False:
            raise UnsupportedError(f"{name}: libattn does not support this option")


def positive(name: str, value: float) -> float:
    """The value of an argument that has no use for 0."""
    if not value > 0:
        raise InvalidArgumentError(f"{name}: {value} is not above 0")
    return value


def torch_dtype(dtype: DTypeLike) -> Any:
    return getattr(torch, dtype) if isinstance(dtype, str) else dtype


def _window(side: int) -> int:
    """FlashInfer's windows do not count the query itself, and -1 is no limit."""
    return side + 1 if 0 <= side < MAX_KV_LEN else 0


def alibi_slopes(heads: int, device: torch.device) -> torch.Tensor:
    """2^(-8 i / n) for a power of two of heads, then values between those."""
    whole = 1 << (heads.bit_length() - 1)
    steps = torch.arange(1, heads + 1, dtype=torch.float32, device=device)
    return torch.exp2(torch.where(steps <= whole, steps, steps - whole - 0.5) * (-8 / whole))


class Settings(NamedTuple):
    """All of a `plan` call that a captured run freezes.

    The fields have the names of FlashInfer's arguments. Entry points hand over all that they were
    given, so none can forget an option.
    """

    num_qo_heads: int = 0
    num_kv_heads: int = 0
    head_dim_qk: int = 0
    head_dim_vo: int | None = None
    head_dim_kpe: int = 0  # the part of head_dim_qk that lies in tensors of its own
    page_size: int = 0
    q_data_type: Any = None
    kv_data_type: Any = None
    o_data_type: Any = None
    causal: bool = False
    pos_encoding_mode: str = "NONE"
    window_left: int = -1
    window_right: int = -1
    logits_soft_cap: float | None = None
    sm_scale: float | None = None
    rope_scale: float | None = None
    rope_theta: float | None = None
    fixed_split_size: int | None = None
    disable_split_kv: bool = False
    use_token_head_sf: bool = False
    q_len_per_req: int = 0  # 0 if offsets give the lengths
    masked: bool = False
    tabled: bool = False  # whether block_tables gives the pages
    positioned: bool = False  # whether each query brings its position
    ranged: bool = False  # whether each run brings a range of keys for each query
    biased: bool = False  # whether each run brings a bias, which includes any mask
    q_scaled: bool = False  # whether each run brings a scale for each query head

    def updated(self, arguments: Mapping[str, Any], **changes: Any) -> Settings:
        """These settings, with those among a call's arguments, and then `changes`."""
        refuse(**{name: arguments[name] for name in _REFUSED if name in arguments})
        named = {name: arguments[name] for name in self._fields if name in arguments}
        return self._replace(**{**named, **changes})

    def spelled_out(self) -> Settings:
        """With each default and type in one form, so that settings that mean the same are equal."""
        return self._replace(
            q_data_type=torch_dtype(self.q_data_type),
            kv_data_type=torch_dtype(self.kv_data_type or self.q_data_type),
            o_data_type=self.out_dtype,
            logits_soft_cap=self.soft_cap,
        )

    def check(self) -> None:
        if self.pos_encoding_mode not in _MODES:
            raise InvalidArgumentError(f"pos_encoding_mode: {self.pos_encoding_mode!r} is unknown")
        if self.pos_encoding_mode == "ALIBI" and self.soft_cap:
            raise UnsupportedError("logits_soft_cap: FlashInfer would cap the ALiBi term too")

    def config(self, max_requests: int, max_positions: int) -> Config:
        """A plan keeps a record of each query only if it is `positioned` or `ranged`."""
        self.check()
        max_tokens = max_requests * self.q_len_per_req or most_tokens(self.num_qo_heads)
        if self.positioned or self.ranged:
            max_tokens = min(max_tokens, max_positions)
        return Config(
            q_heads=self.num_qo_heads,
            kv_heads=self.num_kv_heads,
            qk_dim=self.head_dim_qk,
            v_dim=self.head_dim_vo or 0,
            q_dtype=self.q_data_type,
            k_dtype=self.kv_data_type or self.q_data_type,
            out_dtype=self.o_data_type or self.q_data_type,
            page_size=self.page_size,
            max_requests=max_requests,
            max_tokens=max_tokens,
            max_q_len=self.q_len_per_req,
            window=_window(self.window_left),
            window_right=_window(self.window_right),
            causal=self.causal and not self.masked,  # a mask replaces causality
            inputs=Input.SINKS  # they come only with each run
            | _MODES[self.pos_encoding_mode]
            | (Input.SOFT_CAP if self.soft_cap else 0)
            | (Input.BIAS if self.biased else Input.MASK if self.masked else 0)
            | (Input.POSITIONS if self.positioned else 0)
            | (Input.KEY_RANGES if self.ranged else 0)
            | (Input.TOKEN_SCALES if self.use_token_head_sf else 0)
            | (Input.Q_SCALES if self.q_scaled else 0)
            | (Input.SPLIT_QK if self.head_dim_kpe else 0),
            # Callers fix or forbid splits so that a request's bits do not depend on its batch.
            batch_invariant=self.disable_split_kv or (self.fixed_split_size or 0) > 0,
        )

    def run_options(self, device: torch.device) -> RunOptions:
        options = RunOptions(soft_cap=self.soft_cap)
        if self.pos_encoding_mode == "ALIBI":
            options["alibi_slopes"] = alibi_slopes(self.num_qo_heads, device)
        if self.pos_encoding_mode == "ROPE_LLAMA":
            theta, scale = self.rope
            channels = torch.arange(0, self.head_dim_qk, 2, dtype=torch.float64, device=device)
            options["rope_frequencies"] = (theta ** (channels / -self.head_dim_qk) / scale).float()
        return options

    @property
    def rope(self) -> tuple[float, float]:
        """RoPE's theta, and the factor that divides its frequencies."""
        theta = 1e4 if self.rope_theta is None else positive("rope_theta", self.rope_theta)
        return theta, 1.0 if self.rope_scale is None else positive("rope_scale", self.rope_scale)

    @property
    def scale(self) -> float:
        return 1 / math.sqrt(self.head_dim_qk) if self.sm_scale is None else float(self.sm_scale)

    @property
    def soft_cap(self) -> float:
        return max(self.logits_soft_cap or 0.0, 0.0)

    @property
    def out_dtype(self) -> Any:
        return torch_dtype(self.o_data_type or self.q_data_type)

"""What the batch wrappers share.

Each `plan` call copies its index tensors into buffers and schedules on the device. A captured run
therefore sees later batches as long as the buffers and settings stay, and `plan` raises otherwise.
"""

from __future__ import annotations

from typing import Any, Callable, NamedTuple, Tuple, Union

import torch

from .._cache import Cache
from .._context import shared_context
from .._plan import Plan
from .._support import Config
from .._tensor import Tensor
from ..constants import Device, Layout
from ..errors import InvalidArgumentError
from ._batch import Batch, IndexBuffers, Indices
from ._layouts import arrangements
from ._masks import alibi_slopes
from ._settings import Settings

PagedCache = Union[torch.Tensor, Tuple[torch.Tensor, torch.Tensor]]
Scale = Union[float, torch.Tensor, None]
DTypeLike = Union[str, torch.dtype]


class _Layer(NamedTuple):
    """What one choice of settings runs with."""

    settings: Settings
    plan: Plan
    runs: dict[tuple[bool, bool, bool], Callable[[], None]]  # by the arguments of `_prepare`


def _factor(name: str, scale: Scale) -> float | torch.Tensor:
    if scale is None:
        return 1.0
    if type(scale) is not float:
        if isinstance(scale, torch.Tensor) and (scale.is_cuda or scale.numel() != 1):
            return scale.reshape(-1).float()
        scale = float(scale)
    if scale == 0:
        raise InvalidArgumentError(f"{name}: it must not be 0")
    return scale


class Wrapper:
    """The base of the batch wrappers."""

    def __init__(
        self,
        workspace: torch.Tensor,
        kv_layout: str,
        buffers: IndexBuffers,
        mask_buffer: torch.Tensor | None = None,
        *,
        use_cuda_graph: bool,
    ) -> None:
        for name, buffer in buffers.items():
            if use_cuda_graph and buffer is None:
                raise InvalidArgumentError(f"{name}: CUDA-graph mode needs a buffer for it")
        self.device = workspace.device
        self.is_cuda_graph_enabled = use_cuda_graph
        self._on_cuda = workspace.is_cuda
        kind = Device.CUDA if self._on_cuda else Device.CPU
        self._context = shared_context(kind, self.device.index or 0)
        self._scratch = Tensor()
        self.reset_workspace_buffer(workspace)

        self._batch = Batch(
            self.device, buffers if use_cuda_graph else dict.fromkeys(buffers), mask_buffer
        )
        self._tokens: int | None = None  # in the batch, unless only the GPU knows

        # Each run points these at its own tensors.
        self._q, self._out, self._lse, self._sinks, self._k, self._v = (
            Tensor(torch.empty(0), name=name)
            for name in ("q", "out", "lse", "sinks", "the k cache", "the v cache")
        )
        pages = self._batch.buffers.get("indices")
        self._arrange = arrangements(kv_layout, paged=pages is not None)
        self._cache = Cache(
            self._k,
            self._v,
            layout=Layout.CSR if pages else Layout.RAGGED,
            pages=pages.tensor if pages else None,
            starts=self._batch.buffers["kv_indptr"].tensor,
        )
        self._scaled = False
        self._slopes: dict[int, torch.Tensor] = {}  # by the number of heads

        self._planned: Settings | None = None  # by the last `plan` call
        self._layer: _Layer | None = None  # for `run`; `forward` chooses its own
        self._layers: dict[Settings, _Layer] = {}
        self._plans: dict[Config, Plan] = {}
        self._capacity = 0  # of those plans
        self._scheduled: set[Plan] = set()
        self._captured: set[Plan] = set()

    def reset_workspace_buffer(
        self, float_workspace_buffer: torch.Tensor, int_workspace_buffer: torch.Tensor | None = None
    ) -> None:
        """Use another buffer as scratch. The integer one is not needed."""
        self._scratch.set(float_workspace_buffer.view(-1).view(torch.uint8))

    def end_forward(self) -> None:
        """Do nothing, since nothing needs ending."""

    def check(self) -> None:
        """Raise the first fault that the kernels have found so far. `plan` does this too."""
        for plan in self._plans.values():
            plan.check()

    def _plan(
        self,
        settings: Settings,
        indices: Indices,
        custom_mask: torch.Tensor | None = None,
        packed_custom_mask: torch.Tensor | None = None,
        *,
        non_blocking: bool,
    ) -> None:
        packed = packed_custom_mask is not None
        mask = packed_custom_mask if packed else custom_mask
        settings = settings._replace(masked=mask is not None)
        if self._captured and self._planned and settings != self._planned:
            changed = [n for n, a, b in zip(settings._fields, settings, self._planned) if a != b]
            raise InvalidArgumentError(
                f"{', '.join(changed)}: a captured run would not see this change; use a new wrapper"
            )
        self.check()

        self._layer = None
        self._batch.store(
            indices, mask, packed=packed, page_size=settings.page_size, non_blocking=non_blocking
        )
        if settings.q_len:
            self._tokens = settings.q_len * len(indices["last_page_len"])
        else:
            offsets = indices["qo_indptr"]
            self._tokens = None if offsets.is_cuda else int(offsets[-1])
        if self._capacity != self._batch.capacity:
            self._capacity, self._plans, self._layers = self._batch.capacity, {}, {}

        self._scheduled.clear()
        self._select(settings)
        self._planned = settings
        for plan in self._captured:
            self._schedule(plan)

    def _schedule(self, plan: Plan) -> None:
        if plan not in self._scheduled:
            plan.schedule(q_len=plan.config.max_q_len, **self._batch.schedule_arguments())
            if not self._on_cuda:
                plan.check()
            if not (self._on_cuda and torch.cuda.is_current_stream_capturing()):
                self._scheduled.add(plan)

    def _select(self, settings: Settings) -> None:
        if settings not in self._layers:
            config = settings.config(self._capacity)
            if config not in self._plans:
                self._plans[config] = Plan(self._context, config)
            if settings.alibi and settings.q_heads not in self._slopes:
                self._slopes[settings.q_heads] = alibi_slopes(settings.q_heads, self.device)
            self._layers[settings] = _Layer(settings, self._plans[config], {})
        self._schedule(self._layers[settings].plan)
        self._layer = self._layers[settings]

    def _override(self, **changes: Any) -> None:
        """The older `forward` calls bring settings that `begin_forward` did not have."""
        self._select(self._current_layer().settings._replace(**changes))

    def _current_layer(self) -> _Layer:
        if self._layer is None:
            raise InvalidArgumentError("plan: it must succeed before a run")
        return self._layer

    def _prepare(self, has_lse: bool, has_sinks: bool, zero_padding: bool) -> Callable[[], None]:
        settings, plan, runs = self._current_layer()
        batch, masked = self._batch, settings.masked
        runs[has_lse, has_sinks, zero_padding] = run = plan.prepare(
            self._cache,
            self._q,
            self._out,
            lse=self._lse if has_lse else None,
            lse_base2=True,
            zero_padding=zero_padding,
            scratch=self._scratch,
            scale=settings.sm_scale or 0.0,
            soft_cap=settings.soft_cap,
            sinks=self._sinks if has_sinks else None,
            alibi_slopes=self._slopes[settings.q_heads] if settings.alibi else None,
            mask=batch.mask.tensor if masked else None,
            mask_offsets=batch.mask_offsets.tensor if masked else None,
        )
        return run

    def _rescale(self, q_scale: Scale, k_scale: Scale, v_scale: Scale) -> None:
        keys = _factor("k_scale", k_scale)
        if q_scale is not None:
            keys = keys * _factor("q_scale", q_scale)
        self._cache.rescale(keys, _factor("v_scale", v_scale))

    def _run(
        self,
        q: torch.Tensor,
        kv: PagedCache,
        scales: tuple[Scale, Scale, Scale],
        out: torch.Tensor | None,
        lse: torch.Tensor | None,
        return_lse: bool,
        window_left: int | None = None,
        sinks: torch.Tensor | None = None,
    ) -> Any:
        settings, plan, runs = self._layer or self._current_layer()
        if window_left is not None and window_left != settings.window_left:
            raise InvalidArgumentError(f"window_left: it was planned as {settings.window_left}")
        tokens = q.shape[0]
        if self._tokens is not None and tokens != self._tokens:
            raise InvalidArgumentError(f"q: it has {tokens} rows, but the plan has {self._tokens}")

        scaled = not (scales[0] is None and scales[1] is None and scales[2] is None)
        if scaled or self._scaled:
            self._rescale(*scales)
            self._scaled = scaled

        alone, k_half, v_half = self._arrange
        if isinstance(kv, (tuple, list)):
            self._k.borrow(kv[0], alone)
            self._v.borrow(kv[1], alone)
        else:
            self._k.borrow(kv, k_half)
            self._v.borrow(kv, v_half)

        spare_rows = out is None and self._tokens is None
        if out is None:
            shape = (tokens, settings.q_heads, settings.v_dim)
            out = q.new_empty(shape, dtype=settings.torch_out_dtype)
        if return_lse and lse is None:
            lse = q.new_empty((tokens, settings.q_heads), dtype=torch.float32)
        self._q.borrow(q)
        self._out.borrow(out)
        if lse is not None:
            self._lse.borrow(lse)
        if sinks is not None:
            self._sinks.set(sinks.float())

        form = (lse is not None, sinks is not None, spare_rows)
        (runs.get(form) or self._prepare(*form))()
        if not self._on_cuda:
            plan.check()
        elif plan not in self._captured and torch.cuda.is_current_stream_capturing():
            self._captured.add(plan)
            self._batch.captured = True
        return (out, lse) if return_lse else out

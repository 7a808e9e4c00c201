"""What the batch wrappers share.

Each `plan` call copies its index tensors into buffers and schedules on the device. A captured run
therefore sees later batches as long as the buffers and settings stay, and `plan` raises otherwise.
"""

from __future__ import annotations

import dataclasses
from typing import Any, Callable, Mapping, NamedTuple, Sequence

import torch

from .._cache import Cache
from .._plan import Plan, RunOptions
from .._support import Config, query
from .._tensor import Tensor
from ..constants import Layout
from ..errors import InvalidArgumentError
from ._batch import Batch, IndexBuffers
from ._layouts import PagedCache, Pools, handle
from ._settings import Scale, Settings, scale_factors
from ._tensors import context_of

# The public function adds a Python call to every run.
_capturing = torch._C._cuda_isCurrentStreamCapturing


class _Layer(NamedTuple):
    """What one choice of settings runs with."""

    settings: Settings
    plan: Plan
    cache: Cache
    options: RunOptions
    out_like: torch.Tensor  # empty, with the output's type and device
    runs: dict[tuple[bool, ...], Callable[[], None]]  # by the arguments of `_prepare`


class Wrapper:
    """The base of the batch wrappers."""

    def __init__(
        self,
        workspace: torch.Tensor,
        kv_layout: str,
        buffers: IndexBuffers,
        mask_buffer: torch.Tensor | None = None,
        *,
        use_cuda_graph: bool = False,
        latent: bool = False,
    ) -> None:
        for name, buffer in buffers.items():
            if use_cuda_graph and buffer is None:
                raise InvalidArgumentError(f"{name}: CUDA-graph mode needs a buffer for it")
        self.device = workspace.device
        self.is_cuda_graph_enabled = use_cuda_graph
        self._on_cuda = workspace.is_cuda
        self._context = context_of(workspace)
        self._scratch = Tensor(name="float_workspace_buffer")
        self.reset_workspace_buffer(workspace)

        self._batch = Batch(
            self.device, buffers if use_cuda_graph else dict.fromkeys(buffers), mask_buffer
        )
        self._tokens: int | None = None  # in the batch, unless only the GPU knows

        # Each run points these at its own tensors.
        self._pools = Pools(kv_layout, paged="indices" in buffers, latent=latent)
        self._q, self._out, self._lse, self._sinks, self._q_tail, self._k_tail = map(
            handle, ("q", "out", "lse", "sinks", "q_pe", "kpe_cache")
        )
        self._scaled: set[Cache] = set()  # by their last run

        self._planned = Settings()  # by the last `plan` call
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
        self, arguments: Mapping[str, Any], batch: Sequence[torch.Tensor], **changes: Any
    ) -> None:
        """Plan with the arguments of a `plan` call, and `changes` to the settings among them.

        `batch` has the index tensors, in the order of the wrapper's buffers.
        """
        indices = dict(zip(self._batch.buffers, batch))
        packed = arguments.get("packed_custom_mask") is not None
        mask = arguments.get("packed_custom_mask" if packed else "custom_mask")
        settings = Settings().updated(arguments, masked=mask is not None, **changes)
        if self._captured and settings != self._planned:
            changed = [n for n, a, b in zip(settings._fields, settings, self._planned) if a != b]
            raise InvalidArgumentError(
                f"{', '.join(changed)}: a captured run would not see this change; use a new wrapper"
            )
        self.check()

        self._layer = None
        non_blocking = arguments.get("non_blocking", True)
        self._batch.store(
            indices, mask, packed=packed, page_size=settings.page_size, non_blocking=non_blocking
        )
        if settings.q_len_per_req:
            self._tokens = settings.q_len_per_req * len(indices["last_page_len"])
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
            if not (self._on_cuda and _capturing()):
                self._scheduled.add(plan)

    def _plan_for(self, config: Config) -> Plan:
        """Where the workspace is too small, the plan has scratch of its own."""
        if config not in self._plans:
            (room,) = self._scratch.describe().shape
            fits = query(self._context.target, config).scratch_bytes <= room
            self._plans[config] = Plan(
                self._context, dataclasses.replace(config, caller_scratch=fits)
            )
        return self._plans[config]

    def _new_layer(self, settings: Settings) -> _Layer:
        plan, batch = self._plan_for(settings.config(self._capacity)), self._batch
        pages = batch.buffers.get("indices")
        cache = Cache(
            self._pools.k,
            self._pools.v,
            layout=Layout.CSR if pages else Layout.RAGGED,
            pages=pages.tensor if pages else None,
            starts=batch.buffers["kv_indptr"].tensor,
            k_tail=self._k_tail if settings.head_dim_kpe else None,
        )
        options = settings.run_options(self.device)
        options["scratch"] = self._scratch if plan.config.caller_scratch else None
        options["q_tail"] = self._q_tail if settings.head_dim_kpe else None
        if settings.masked:
            options["mask"], options["mask_offsets"] = batch.mask.tensor, batch.mask_offsets.tensor
        out_like = torch.empty(0, dtype=settings.out_dtype, device=self.device)
        return _Layer(settings, plan, cache, options, out_like, {})

    def _select(self, settings: Settings) -> None:
        if settings not in self._layers:
            self._layers[settings] = self._new_layer(settings)
        self._schedule(self._layers[settings].plan)
        self._layer = self._layers[settings]

    def _override(self, arguments: Mapping[str, Any]) -> None:
        """The older `forward` calls bring settings that `begin_forward` did not have."""
        self._select(self._current_layer().settings.updated(arguments))

    def _current_layer(self) -> _Layer:
        if self._layer is None:
            raise InvalidArgumentError("plan: it must succeed before a run")
        return self._layer

    def _prepare(self, *form: bool) -> Callable[[], None]:
        layer = self._current_layer()
        options = layer.options.copy()
        has_lse, has_sinks, options["zero_padding"], options["lse_base2"] = form
        options["lse"] = self._lse if has_lse else None
        options["sinks"] = self._sinks if has_sinks else None
        layer.runs[form] = layer.plan.prepare(layer.cache, self._q, self._out, **options)
        return layer.runs[form]

    def _check_rows(self, rows: int) -> None:
        """Graphs have q of one size, so in their mode it may have rows to spare."""
        if self._tokens is not None and (rows < self._tokens or not self.is_cuda_graph_enabled):
            raise InvalidArgumentError(f"q: it has {rows} rows, but the plan has {self._tokens}")

    def _run(
        self,
        q: torch.Tensor,
        kv: PagedCache,
        scales: Sequence[Scale] = (),
        out: torch.Tensor | None = None,
        lse: torch.Tensor | None = None,
        return_lse: bool = False,
        window_left: int | None = None,
        sinks: torch.Tensor | None = None,
        lse_base2: bool = True,
    ) -> Any:
        """`scales` is empty, or has those of q, k and v."""
        settings, plan, cache, _, out_like, runs = self._layer or self._current_layer()
        if window_left is not None and window_left != settings.window_left:
            raise InvalidArgumentError(f"window_left: it was planned as {settings.window_left}")
        rows = q.shape[0]
        if rows != self._tokens:
            self._check_rows(rows)

        if scales:
            cache.rescale(*scale_factors(settings.num_kv_heads, *scales))
            self._scaled.add(cache)
        elif cache in self._scaled:
            cache.rescale(1.0, 1.0)
            self._scaled.remove(cache)

        zero_padding = out is None
        if out is None:
            dim = settings.head_dim_vo or settings.head_dim_qk
            out = out_like.new_empty(rows, settings.num_qo_heads, dim)
        if return_lse and lse is None:
            lse = out_like.new_empty(rows, settings.num_qo_heads, dtype=torch.float32)
        self._pools.borrow(kv)
        self._q.borrow(q)
        self._out.borrow(out)
        if lse is not None:
            self._lse.borrow(lse)
        if sinks is not None:
            self._sinks.set(sinks.float())

        form = (lse is not None, sinks is not None, zero_padding, lse_base2)
        (runs.get(form) or self._prepare(*form))()
        if not self._on_cuda:
            plan.check()
        elif plan not in self._captured and _capturing():
            self._captured.add(plan)
            self._batch.captured = True
        return (out, lse) if return_lse else out

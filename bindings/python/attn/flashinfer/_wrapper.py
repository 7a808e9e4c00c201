"""What the batch wrappers share.

Each `plan` call copies its lengths into buffers and schedules on the device. A captured run
therefore sees later batches as long as the buffers and settings stay, and `plan` raises otherwise.
"""

from __future__ import annotations

import threading
from typing import Any, Mapping, Sequence

import torch
from torch.autograd import forward_ad

from .._arrays import stream_source, view_of
from .._gradients import refuse_gradients
from .._library import failure, lib, new_error
from ..constants import RUN_LSE_BASE2, RUN_ZERO_PADDING
from ..errors import InvalidArgumentError, UnsupportedError
from ._batch import Batch, IndexBuffers, has_mask
from ._buffers import capturing
from ._layers import Layer, Layers
from ._layouts import PagedCache, heads_first, parts_of
from ._scales import NO_TENSORS, Scale, ScaleTensors, split_scales, with_token_scales
from ._settings import Settings

_plan_run, _plan_status = lib.attn_plan_run, lib.attn_plan_status

# The arguments whose presence is a setting.
_ARGUMENT_NAMES = {"masked": "custom_mask", "tabled": "block_tables"}


def lse_flags(lse_base: str, lse_layout: str) -> int:
    """The run's flags for an LSE of this form."""
    if lse_base not in ("log2", "ln"):
        raise InvalidArgumentError(f"lse_base: {lse_base!r} is neither 'log2' nor 'ln'")
    if lse_layout not in ("NH", "HN"):
        raise InvalidArgumentError(f"lse_layout: {lse_layout!r} is neither 'NH' nor 'HN'")
    return RUN_LSE_BASE2 if lse_base == "log2" else 0


class Wrapper:
    """The base of the batch wrappers. Calls from several threads or streams take turns."""

    def __init__(
        self,
        workspace: torch.Tensor,
        kv_layout: str,
        buffers: IndexBuffers,
        mask_buffer: torch.Tensor | None = None,
        *,
        use_cuda_graph: bool = False,
        latent: bool = False,
        batch_invariant: bool = False,
    ) -> None:
        for name, buffer in buffers.items():
            if use_cuda_graph and buffer is None:
                raise InvalidArgumentError(f"{name}: CUDA-graph mode needs a buffer for it")
        self._heads_first = heads_first(kv_layout)
        self._batch_invariant = batch_invariant
        self.device = workspace.device
        self.is_cuda_graph_enabled = use_cuda_graph

        self._batch = Batch(
            self.device, buffers if use_cuda_graph else dict.fromkeys(buffers), mask_buffer
        )
        self._layers = Layers(self._batch, workspace, kv_layout, latent)
        self._planned = Settings()  # by the last `plan` call
        self._has_sinks: bool | None = None  # if that call said whether runs bring sinks
        self._settings: Settings | None = None  # for `run`, if that call succeeded
        self._layer: Layer | None = None  # of those settings, if it is ready

        self._lock = threading.RLock()
        self._error = new_error()
        self._current_stream = stream_source(workspace, view_of(workspace))  # None on the CPU
        self._last_stream: Any = None  # torch's object for the stream of the last call
        self._last_stream_number = -1

    def reset_workspace_buffer(
        self, float_workspace_buffer: torch.Tensor, int_workspace_buffer: torch.Tensor | None = None
    ) -> None:
        """Use another buffer as scratch. The integer one is not needed."""
        with self._lock:
            self._layers.use_workspace(float_workspace_buffer)
            self._layer = None

    def end_forward(self) -> None:
        """Do nothing, since nothing needs ending."""

    def check(self) -> None:
        """Raise the first fault that the kernels have found so far, as `plan` and `run` do."""
        with self._lock:
            self._layers.check()

    def _plan(
        self, arguments: Mapping[str, Any], batch: Sequence[torch.Tensor], **changes: Any
    ) -> None:
        """Plan with the arguments of a `plan` call, and `changes` to the settings among them.

        `batch` has the index tensors, in the order of the wrapper's buffers.
        """
        with self._lock:
            self._store(arguments, batch, **changes)
            self._schedule()

    def _store(
        self,
        arguments: Mapping[str, Any],
        batch: Sequence[torch.Tensor],
        *,
        borrow: bool = True,
        **changes: Any,
    ) -> None:
        """The first half of `_plan`. With `borrow`, runs read the caller's own page ids."""
        self._settings = self._layer = None  # so that no run takes the last batch for this one
        settings = Settings().updated(
            arguments,
            masked=has_mask(arguments),
            tabled=arguments.get("block_tables") is not None,
            **changes,
        )
        if self._batch_invariant:
            settings = settings._replace(disable_split_kv=True)
        if self._batch.captured:
            self._refuse_changes(settings, arguments.get("seq_lens") is not None)
        self._layers.check()
        self._follow_last_stream()
        indices = dict(zip(self._batch.names, batch))
        self._batch.store(indices, arguments, page_size=settings.page_size, borrow=borrow)
        self._planned, self._has_sinks = settings, arguments.get("has_sinks")

    def _refuse_changes(self, settings: Settings, has_seq_lens: bool) -> None:
        pairs = zip(settings._fields, settings.spelled_out(), self._planned.spelled_out())
        changed = [_ARGUMENT_NAMES.get(name, name) for name, new, old in pairs if new != old]
        if self._layers.has_captured_schedule and has_seq_lens != self._batch.has_seq_lens:
            changed.append("seq_lens")
        if changed:
            raise InvalidArgumentError(
                f"{', '.join(changed)}: a captured run would not see this change; use a new wrapper"
            )

    def _schedule(self, positions: torch.Tensor | None = None) -> None:
        """The second half of `_plan`. Settings that are `positioned` need the positions."""
        if positions is not None:
            self._batch.store_positions(positions)
        self._layers.reschedule()
        self._layer = self._layers.get(self._planned)
        self._settings = self._planned

    def _follow_last_stream(self) -> None:
        """Calls share the schedule and the scratch, so one on another stream must wait its turn."""
        if self._current_stream is None or self._current_stream() == self._last_stream_number:
            return
        if not capturing():
            stream = torch.cuda.current_stream(self.device)
            if self._last_stream is not None:
                stream.wait_stream(self._last_stream)
            self._last_stream, self._last_stream_number = stream, stream.cuda_stream

    def _current_settings(self) -> Settings:
        with self._lock:
            if self._settings is None:
                raise InvalidArgumentError("plan: it must succeed before a run")
            return self._settings

    def _layer_for(self, settings: Settings) -> Layer:
        self._follow_last_stream()
        return self._layers.get(settings)

    def _select(self, changes: Mapping[str, Any] | None) -> Layer:
        """The older `forward` calls bring settings, which later runs keep until the next plan."""
        settings = self._current_settings().updated(changes or {})
        if self._layer is None or settings != self._settings:
            self._layers.check()
            layer = self._layer_for(settings)
            # What a capture schedules has not happened, as far as later calls can tell.
            self._settings, self._layer = settings, None if self._layers.capturing() else layer
            return layer
        return self._layer

    def _check_rows(self, rows: int) -> None:
        """Graphs have q of one size, so in their mode it may have rows to spare."""
        tokens = self._batch.tokens
        if tokens is not None and (rows < tokens or not self.is_cuda_graph_enabled):
            raise InvalidArgumentError(f"q: it has {rows} rows, but the plan has {tokens}")

    def _token_scales(self, settings: Settings, given: PagedCache | None) -> Sequence[torch.Tensor]:
        """`kv_cache_sf` as the cache's scales by token, where it or the plan asks for them."""
        if not settings.use_token_head_sf:
            raise UnsupportedError("kv_cache_sf: libattn takes it only with use_token_head_sf")
        pair = () if given is None else parts_of(given)
        if len(pair) != 2 or any(x.dim() < 2 for x in pair):
            raise InvalidArgumentError(
                "kv_cache_sf: use_token_head_sf needs a pair, shaped as k and v less their dim"
            )
        return [x.transpose(-1, -2) for x in pair] if self._heads_first else pair

    def _scaled(
        self, layer: Layer, scales: Sequence[Scale], by_token: Sequence[torch.Tensor]
    ) -> tuple[Layer, ScaleTensors]:
        """The layer with these scales set, or its twin that takes one for each query head."""
        scores, out, tensors = 1.0, 1.0, NO_TENSORS
        if scales:
            scores, out, tensors = split_scales(layer.settings.num_kv_heads, self.device, *scales)
        if by_token:
            tensors = with_token_scales(tensors, by_token)
        if tensors[0] is not None:
            self._layers.check()
            layer = self._layer_for(layer.settings._replace(q_scaled=True))
        layer.scaled = bool(scales or by_token)
        layer.rescale(scores, out, tensors)
        return layer, tensors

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
        changes: Mapping[str, Any] | None = None,
        tails: Sequence[torch.Tensor] = (),
        bias: Sequence[torch.Tensor] = (),
        flags: int = RUN_LSE_BASE2,
        lse_layout: str = "NH",
        kv_cache_sf: PagedCache | None = None,
        key_ranges: torch.Tensor | None = None,
    ) -> Any:
        """`scales` has those of q, k and v; `tails` the last channels of q and k; and `bias` the
        run's mask and mask_offsets. Each may be empty. `changes` has settings among its entries.
        """
        lock = self._lock
        lock.acquire()  # `with` takes twice as long
        try:
            layer = self._layer
            if changes or layer is None:
                layer = self._select(changes)
            tracked = False  # by autograd
            by_token: Sequence[torch.Tensor] = ()
            if kv_cache_sf is not None or layer.settings.use_token_head_sf:
                by_token = self._token_scales(layer.settings, kv_cache_sf)
            if scales or by_token or layer.scaled:
                layer, kept = self._scaled(layer, scales, by_token)  # alive until the launch
                tracked = kept is not NO_TENSORS
            if self._has_sinks is not None and self._has_sinks != (sinks is not None):
                raise InvalidArgumentError(f"sinks: the plan has has_sinks={self._has_sinks}")
            settings, args = layer.settings, layer.args
            if window_left is not None and window_left != settings.window_left:
                raise InvalidArgumentError(f"window_left: it was planned as {settings.window_left}")

            args.q.bind(q)
            rows = args.q.shape[0]
            if rows != self._batch.tokens:
                self._check_rows(rows)
            tracked = layer.pools.bind(kv) or tracked or q.requires_grad
            if tails:
                args.by_name["q_tail"].bind(tails[0])
                layer.pools.k_tail.bind(tails[1])
                tracked = tracked or tails[0].requires_grad or tails[1].requires_grad
            if bias:
                args.by_name["mask"].bind(bias[0])
                args.by_name["mask_offsets"].bind(bias[1])

            if out is None:
                flags |= RUN_ZERO_PADDING
                dim = settings.head_dim_vo or settings.head_dim_qk
                out = layer.out_like.new_empty(rows, settings.num_qo_heads, dim)
            if flags != layer.run_flags:
                layer.run_flags, args.struct.flags = flags, flags | layer.flags
            args.out.bind(out, True)

            if return_lse and lse is None:
                heads = settings.num_qo_heads
                shape = (rows, heads) if lse_layout == "NH" else (heads, rows)
                lse = layer.out_like.new_empty(shape, dtype=torch.float32)
            has_extras = lse is not None or sinks is not None
            if has_extras or layer.has_extras:
                layer.has_extras = has_extras
                if sinks is not None:
                    sinks = sinks.float()
                    tracked = tracked or sinks.requires_grad
                tracked = tracked or (lse is not None and lse.requires_grad)
                args.by_name["lse"].bind(lse if lse is None or lse_layout == "NH" else lse.T, True)
                args.by_name["sinks"].bind(sinks)
            if tracked or out.requires_grad or forward_ad._current_level >= 0:
                refuse_gradients((out, lse), (q, *parts_of(kv), *tails, *scales, *by_token, sinks))
            if key_ranges is not None:
                layer.plan.schedule(key_ranges=key_ranges, **self._batch.schedule_arguments())

            # The CPU raises this run's fault, and a GPU one that earlier work has found.
            plan, cache, error = layer.plan._handle, layer.pools.struct, self._error
            current_stream = self._current_stream
            if current_stream is None:
                failed = _plan_run(plan, cache, args.struct, 0, error) or _plan_status(plan, error)
            elif _plan_status(plan, error):
                failed = True
            elif (stream := current_stream()) and capturing():  # 0 cannot be captured
                failed = self._capture(layer, stream)
            else:
                if stream != self._last_stream_number:
                    self._follow_last_stream()
                failed = _plan_run(plan, cache, args.struct, stream, error)
            if failed:
                raise failure(error)
        finally:
            lock.release()
        return (out, lse) if return_lse else out

    def _capture(self, layer: Layer, stream: int) -> bool:
        """Launch into a graph. Returns whether that failed."""
        with self._batch.pages.in_graph():
            structs = layer.pools.struct, layer.args.struct
            if _plan_run(layer.plan._handle, *structs, stream, self._error):
                return True
        self._layers.keep_for_graph(layer)
        return False

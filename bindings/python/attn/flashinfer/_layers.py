"""The plans and structs that a wrapper runs with, of which it keeps a bounded number."""

from __future__ import annotations

import collections
import dataclasses

import torch

from .._plan import Args, Plan, RunOptions
from .._support import Config, query
from .._tensor import Tensor
from ..constants import RUN_LITERAL_OUT_SCALE, RUN_LITERAL_SCALE
from ._batch import Batch
from ._buffers import capturing
from ._layouts import Pools
from ._scales import NO_TENSORS, ScaleTensors
from ._settings import Settings
from ._tensors import context_of

_KEPT_LAYERS = 16


@dataclasses.dataclass(eq=False)
class Layer:
    """What one choice of settings runs with."""

    settings: Settings
    plan: Plan
    pools: Pools
    args: Args
    options: RunOptions  # keeps alive the arrays of `args`
    flags: int  # of attn_args, which every run sets
    scale: float  # of the scores, before any scales of q and k
    out_like: torch.Tensor  # empty, with the output's type and device
    # Of its last run.
    run_flags: int = -1
    scaled: bool = False
    has_scale_tensors: bool = False
    has_extras: bool = False  # an LSE or sinks

    def rescale(self, scores: float, out: float, tensors: ScaleTensors) -> None:
        """The caller keeps the tensors alive until the launch."""
        struct = self.args.struct
        struct.scale, struct.out_scale = self.scale * scores, out
        if tensors is not NO_TENSORS or self.has_scale_tensors:
            self.has_scale_tensors = tensors is not NO_TENSORS
            self.args.by_name["q_scales"].bind(tensors[0])
            self.pools.k_scales.bind(tensors[1])
            self.pools.v_scales.bind(tensors[2])


class Layers:
    """The layers that a wrapper used last, and those that graphs have captured.

    Layers of one config share a plan, and all plans share the workspace as scratch.
    """

    def __init__(self, batch: Batch, workspace: torch.Tensor, kv_layout: str, latent: bool) -> None:
        self._batch, self._kv_layout, self._latent = batch, kv_layout, latent
        self._context, self._device = context_of(workspace), workspace.device
        self._recent: collections.OrderedDict[tuple[Settings, int, int], Layer]
        self._recent = collections.OrderedDict()
        self._plans: dict[Config, Plan] = {}
        self._scheduled: set[Plan] = set()  # for the batch
        self._captured: set[Layer] = set()
        self.has_captured_schedule = False
        self.use_workspace(workspace)

    def use_workspace(self, workspace: torch.Tensor) -> None:
        self._scratch = Tensor(workspace.view(-1).view(torch.uint8))
        self._recent.clear()

    def check(self) -> None:
        for plan in self._plans.values():
            plan.check()

    def keep_for_graph(self, layer: Layer) -> None:
        self._captured.add(layer)
        self._batch.captured = True

    def reschedule(self) -> None:
        """Follow a new batch: at once for graphs, and for other layers when they are next used."""
        self._scheduled.clear()
        for layer in self._captured:
            self._schedule(layer)

    def get(self, settings: Settings) -> Layer:
        """A layer whose plan has the batch scheduled."""
        key = settings, self._batch.capacity, self._batch.positions.room
        layer = self._recent.get(key)
        if layer is not None:
            self._recent.move_to_end(key)
        else:
            layer = self._new_layer(settings, settings.config(*key[1:]))
            if not self.capturing():  # or its slopes and frequencies are computed by replays alone
                self._recent[key] = layer
                self._drop_oldest()
        self._schedule(layer)
        return layer

    def capturing(self) -> bool:
        return self._device.type == "cuda" and capturing()

    def _schedule(self, layer: Layer) -> None:
        plan, batch = layer.plan, self._batch
        if plan in self._scheduled or layer.settings.ranged:  # ranges come only with each run
            return
        positions = batch.positions.tensor if layer.settings.positioned else None
        plan.schedule(
            q_len=plan.config.max_q_len, positions=positions, **batch.schedule_arguments()
        )
        if self._device.type == "cpu":
            plan.check()
        if self.capturing():
            self.has_captured_schedule = True
        else:
            self._scheduled.add(plan)

    def _new_layer(self, settings: Settings, config: Config) -> Layer:
        batch, config = self._batch, dataclasses.replace(config, caller_scratch=True)
        options = settings.run_options(self._device)
        options.update({"scale": settings.scale, "out_scale": 1.0})
        options["scratch"] = self._scratch_of(query(self._context.target, config).scratch_bytes)
        if settings.biased:
            options["mask_one_row"] = not settings.masked
        elif settings.masked:
            options["mask"], options["mask_offsets"] = batch.mask.tensor, batch.mask_offsets.tensor
        args = Args()
        args.fill(options)
        pools = Pools(self._kv_layout, paged=batch.paged, latent=self._latent)
        pools.fill(**batch.cache_fields())
        out_like = torch.empty(0, dtype=settings.out_dtype, device=self._device)
        if config not in self._plans:
            self._plans[config] = Plan(self._context, config)
        plan = self._plans[config]
        flags = args.struct.flags | RUN_LITERAL_SCALE | RUN_LITERAL_OUT_SCALE
        return Layer(settings, plan, pools, args, options, flags, settings.scale, out_like)

    def _scratch_of(self, size: int) -> Tensor:
        """The workspace, or where that is too small, memory that takes its place from now on."""
        if size > self._scratch.describe().shape[0]:
            self._scratch = Tensor(torch.empty(size, dtype=torch.uint8, device=self._device))
        return self._scratch

    def _drop_oldest(self) -> None:
        if len(self._recent) > _KEPT_LAYERS:
            self._recent.popitem(last=False)
        used = {layer.plan for layer in (*self._recent.values(), *self._captured)}
        for config, plan in list(self._plans.items()):
            if plan not in used:
                del self._plans[config]
                self._scheduled.discard(plan)
                # Freeing waits for queued work in any case, and that work may yet find a fault.
                self._context.synchronize()
                plan.check()

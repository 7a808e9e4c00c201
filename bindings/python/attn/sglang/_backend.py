"""SGLang's attention back end: schedules once a step, and writes and runs once a layer."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from typing import Any, NamedTuple

import torch
from sglang.srt.layers.attention.base_attn_backend import AttentionBackend, SharedReadEnds
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from sglang.srt.model_executor.forward_mode import ForwardMode
from sglang.srt.runtime_context import get_schedule

from .._cache import BorrowedCache, Cache
from .._engines import Watch, callers_variables
from .._plan import Plan
from .._support import Config
from .._torch_tensors import offsets_of
from ..constants import Input, Layout
from ..errors import UnsupportedError
from . import logger
from ._refusals import FP8, layers_with_sinks, require_support
from ._tables import FullTable, WindowTable


class Kind(NamedTuple):
    """Layers of one kind share their plans."""

    config: Config
    table: FullTable | WindowTable | None  # None: a layer that brings all its keys, in MLA prefill


def _max_tokens(runner: Any) -> int:
    """Without chunked prefill, one prompt may exceed the scheduler's budget."""
    schedule = get_schedule()
    chunk = schedule.chunked_prefill_size or 0
    longest = 2 * chunk if chunk > 0 else runner.model_config.context_len
    return int(max(schedule.max_prefill_tokens or 0, longest))


class Backend(AttentionBackend):
    needs_cpu_seq_lens = False
    requires_eager_metadata = True  # each replay reports the faults of those before it
    extend_dummy_seqs_capped_by_req_pool = True

    def __init__(self, runner: Any) -> None:
        super().__init__()
        layers = [x for x in runner.model.modules() if isinstance(x, RadixAttention)]
        require_support(runner, layers)
        self.req_to_token_pool = runner.req_to_token_pool
        self.token_to_kv_pool = runner.token_to_kv_pool
        self._is_latent = runner.use_mla_backend
        self._watch = Watch(self.req_to_token_pool.req_to_token.device, logger)
        self._tables: dict[int, FullTable | WindowTable] = {0: FullTable(self.req_to_token_pool)}
        with_sinks = {x for module in runner.model.modules() for x in layers_with_sinks(module)}
        self._kinds = {layer: self._kind(runner, layer, layer in with_sinks) for layer in layers}
        self._caches: dict[Any, tuple[int, Cache]] = {}
        self._new_tokens = BorrowedCache(Layout.RAGGED)
        self._max_tokens = _max_tokens(runner)
        self._make_plans(len(self.req_to_token_pool.req_to_token))

    def _kind(self, runner: Any, layer: Any, has_sinks: bool) -> Kind:
        # SGLang's window does not count the query.
        window = layer.sliding_window_size + 1 if layer.sliding_window_size > 0 else 0
        width = self.kv_layers.layer(layer.layer_id).key().shape[2]
        is_expanded = self._is_latent and layer.qk_head_dim != width
        config = Config(
            q_heads=layer.tp_q_head_num,
            kv_heads=layer.tp_k_head_num,
            qk_dim=layer.qk_head_dim,
            v_dim=layer.v_head_dim,
            q_dtype=runner.dtype,
            k_dtype=runner.dtype if is_expanded else runner.kv_cache_dtype,
            page_size=0 if is_expanded else 1,
            causal=True,
            window=window,
            inputs=(Input.SOFT_CAP if layer.logit_cap else 0) | (Input.SINKS if has_sinks else 0),
            max_requests=0,
            max_tokens=0,
        )
        if is_expanded:
            return Kind(config, None)
        if not self.kv_layers.plays(layer.layer_id, IdSpaceKind.SLIDING_WINDOW):
            return Kind(config, self._tables[0])
        if not window:
            raise UnsupportedError(
                "libattn's back end needs the window of a layer in a window pool"
            )
        if window not in self._tables:
            translate = functools.partial(runner.runner_ids.ids_in, IdSpaceKind.SLIDING_WINDOW)
            self._tables[window] = WindowTable(self.req_to_token_pool, window, translate)
        return Kind(config, self._tables[window])

    def _make_plans(self, requests: int) -> None:
        self._max_requests = requests
        self._extend: dict[Kind, Plan] = {}
        self._decode: dict[Kind, Plan] = {}
        for kind in dict.fromkeys(self._kinds.values()):
            sized = functools.partial(dataclasses.replace, kind.config, max_requests=requests)
            self._extend[kind] = self._watch.plan(sized(max_tokens=self._max_tokens + requests))
            if kind.table:
                self._decode[kind] = self._watch.plan(sized(max_tokens=requests, max_q_len=1))

    def init_cuda_graph_state(self, max_bs: int, max_num_tokens: int) -> None:
        if max_bs > self._max_requests:
            self._make_plans(max_bs)

    def get_cuda_graph_seq_len_fill_value(self) -> int:
        return 1

    def shared_read_ends(self, fm: Any) -> Any:
        """Every layer reads SGLang's table itself, so the scheduler must wait for the last."""
        return SharedReadEnds.UNKNOWN

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        """Note the step's requests. The batch of a replay has no ids, but its runner's does."""
        batches = itertools.chain([forward_batch], callers_variables("forward_batch"))
        batch = next((x for x in batches if getattr(x, "rids", None)), None)
        if batch is None:
            self._watch.begin_step((), ())
            return
        q_lens = batch.extend_seq_lens_cpu or [1] * len(batch.rids)
        self._watch.begin_step(batch.rids, [0, *itertools.accumulate(q_lens)])

    def init_forward_metadata_in_graph(self, forward_batch: Any) -> None:
        """Schedule. It only launches, so a graph holds it and reads each replay's lengths."""
        mode = forward_batch.forward_mode
        if mode.is_idle():
            return
        queries: dict[str, Any]
        if mode.is_decode():
            plans, q_lens, queries = self._decode, 1, {"q_len": 1}
        elif mode in (ForwardMode.EXTEND, ForwardMode.MIXED):
            plans, q_lens = self._extend, forward_batch.extend_seq_lens
            queries = {"q_offsets": offsets_of(q_lens)}
        else:
            raise UnsupportedError(f"libattn's back end does not run batches of mode {mode.name}")
        kv_lens = {table: table.update(forward_batch, q_lens) for table in self._tables.values()}
        with self._watch:
            for (_, table), plan in plans.items():
                plan.schedule(kv_lens=kv_lens[table] if table else q_lens, **queries)

    def _cache(self, layer: Any, table: FullTable | WindowTable) -> Cache:
        stored = self.kv_layers.read(layer.layer_id)  # waits if the layer is still being loaded
        k = stored.key()
        address, cache = self._caches.get(layer, (0, None))
        if cache is None or address != k.data_ptr():
            v = k[..., : layer.v_head_dim] if self._is_latent else stored.value()
            fields: dict[str, Any] = dict(table.fields)
            if k.dtype in FP8 and not self._is_latent:
                fields.update(k_scale=layer.k_scale_float or 1, v_scale=layer.v_scale_float or 1)
            cache = Cache(k.unsqueeze(1), v.unsqueeze(1), **fields)
            self._caches[layer] = k.data_ptr(), cache
        return cache

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def forward_extend(
        self,
        q: torch.Tensor,
        k: torch.Tensor | None,
        v: torch.Tensor | None,
        layer: Any,
        forward_batch: Any,
        save_kv_cache: bool = True,
        sinks: torch.Tensor | None = None,
        **others: Any,
    ) -> torch.Tensor:
        unknown = [name for name, value in others.items() if value is not None]
        if unknown:
            raise UnsupportedError(f"libattn's back end does not take {', '.join(unknown)}")
        kind = self._kinds[layer]
        plans = self._decode if forward_batch.forward_mode.is_decode() else self._extend
        q = q.reshape(-1, layer.tp_q_head_num, layer.qk_head_dim)
        out = q.new_empty((*q.shape[:2], layer.v_head_dim))
        with self._watch:
            if kind.table is None:
                cache: Cache = self._new_tokens.fill(k=k, v=v)
            else:
                cache = self._cache(layer, kind.table)
                if save_kv_cache and k is not None:
                    slots = kind.table.slots(forward_batch)[: len(k)]
                    self._watch.context.kv_write(cache, k, None if self._is_latent else v, slots)
            plans[kind].run(
                cache,
                q,
                out,
                scale=layer.scaling,
                soft_cap=layer.logit_cap or 0,
                sinks=sinks,
                zero_padding=True,
            )
        return out.flatten(1)

    forward_decode = forward_extend

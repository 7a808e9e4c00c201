"""Plans: schedule once a step, run once a layer."""

from __future__ import annotations

import threading
from threading import get_ident
from typing import TYPE_CHECKING, Any, Callable, Sequence, TypedDict

from ._arrays import Array, held
from ._cache import Cache
from ._context import Context
from ._faults import FaultHolder
from ._gradients import may_be_tracked, refuse_gradients
from ._guards import Guard, guard_like, no_guard
from ._library import NULL, call_for, failure, lib, new_error
from ._operands import Operands
from ._streams import StreamLike, record, recording, stream_number
from ._support import Config, Support, support_from
from ._tensor import Tensor, call_using
from ._turns import Turns

if TYPE_CHECKING:
    from typing_extensions import Unpack


_plan_run = lib.attn_plan_run


class RunOptions(TypedDict, total=False):
    """The optional fields and flags of attn_args. One that is None has its default.

    An input is refused unless `Config.inputs` announces it. `mask` is Input.MASK as bits, which
    `Context.mask_pack` makes, and Input.BIAS as floats. `selected_pages` needs
    `Config.page_budget`. `new_k` and `new_v` are Input.NEW_KV: the run first stores them in the
    cache, as `Plan.slots` and `Context.kv_write` would.
    """

    lse: Array | None
    scratch: Array | None
    scale: float | None
    out_scale: float | None
    soft_cap: float
    lse_base2: bool
    zero_padding: bool
    sinks: Array | None
    alibi_slopes: Array | None
    mask: Array | None
    mask_offsets: Array | None
    mask_one_row: bool
    mask_one_column: bool
    q_tail: Array | None
    rope_frequencies: Array | None
    selected_pages: Array | None
    q_scales: Array | None
    new_k: Array | None
    new_v: Array | None


def _written(cache: Cache, options: RunOptions) -> Sequence[Array]:
    """The cache's arrays that a run writes to. It refuses any that is read-only."""
    if options.get("new_k") is None:
        return ()
    cache._require_writable("cache")
    return cache._outputs


class Args(Operands):
    """An attn_args. `q` and `out` are bound apart from the options, which most runs lack."""

    def __init__(self) -> None:
        super().__init__("attn_args")
        self.q, self.out = self.by_name["q"], self.by_name["out"]
        self._has_options = False
        self._guard: Guard = no_guard  # of the last `q` and `out`
        self.kept: list[object] = []  # by a prepared run

    def set(self, q: Array, out: Array, options: Any) -> bool:
        """Returns whether a guard has passed `q` and `out`, so that neither requires grad."""
        if options or self._has_options:
            self._has_options = bool(options)
            self.fill(options, ("lse", "scratch"))
        if self._guard(q, out):
            struct, q_at, out_at = self.struct, q.data_ptr(), out.data_ptr()
            struct.q = self.q.handles.get(q_at) or self.q.add_handle(q_at)
            struct.out = self.out.handles.get(out_at) or self.out.add_handle(out_at)
            return True
        self._guard = no_guard  # in case only one is bound
        self.q.bind(q)
        self.out.bind(out, True)
        self._guard = guard_like(q, out)
        return False


class Plan(FaultHolder):
    """One kind of layer and its current schedule.

    A fault is raised once: by `check`, or by the next call after the run that it spoils, which then
    does nothing. So a step's first run always gives its result, with NaN in any spoiled rows.

    Threads that share a plan take turns. One whose schedule another has replaced gets an error.
    """

    def __init__(self, context: Context, config: Config) -> None:
        handle = call_for("attn_plan *", lib.attn_plan_create, context._handle, config._struct())
        self._watch(handle, lib.attn_plan_status, lib.attn_plan_destroy)
        self.context = context
        self.config = config
        self._lock = threading.Lock()  # of all that follows, and of the library's plan
        self._turns = Turns()
        self._error = new_error()
        self._batch = Operands("attn_batch")
        self._args = Args()
        self._slots = Operands("attn_plan_slots_args")

    def schedule(
        self,
        *,
        requests: int | None = None,
        q_len: int = 0,
        kv_len: int = 0,
        q_offsets: Array | None = None,
        kv_lens: Array | None = None,
        kv_offsets: Array | None = None,
        last_page_len: Array | None = None,
        live_requests: Array | None = None,
        positions: Array | None = None,
        key_ranges: Array | None = None,
        prefixes: Array | None = None,
        stream: StreamLike | None = None,
    ) -> None:
        """Divide a step's work, on the device. The arguments are the fields of attn_batch.

        Give the queries by `q_offsets` [n + 1] or `q_len`, and the keys, new ones included, by
        `kv_lens` [n], `kv_offsets` [n + 1] or `kv_len`. `requests` is n: by default as many as the
        arrays describe, and 0 is an empty batch.
        """
        fields = {
            "requests": requests,
            "q_len": q_len,
            "kv_len": kv_len,
            "q_offsets": q_offsets,
            "kv_lens": kv_lens,
            "kv_offsets": kv_offsets,
            "last_page_len": last_page_len,
            "live_requests": live_requests,
            "positions": positions,
            "key_ranges": key_ranges,
            "prefixes": prefixes,
        }
        with self._lock:
            if self._status(self._handle, self._error):
                raise failure(self._error)
            batch = self._batch.fill(fields)
            number = self.context._stream(stream, batch.current_stream)
            self._queue(lib.attn_plan_schedule, number, batch)
            self._turns.scheduled()

    def run(
        self,
        cache: Cache,
        q: Array,
        out: Array,
        *,
        stream: StreamLike | None = None,
        **options: Unpack[RunOptions],
    ) -> None:
        """Compute one layer's attention for the scheduled batch.

        `q` and `out` are [tokens, heads, dim]. RunOptions lists the other keywords.
        """
        args = self._args
        written = _written(cache, options) if options else ()
        self._lock.acquire()  # `with` takes twice as long
        try:
            struct = cache._guarded_struct()
            if args.set(q, out, options) and struct:
                arguments = cache._unguarded_inputs
            else:
                arguments = q, out, *cache._inputs
            if options:
                arguments += tuple(options.values())
            if may_be_tracked(arguments):
                inputs = q, out, *cache._inputs, *options.values()
                refuse_gradients((out, options.get("lse"), *written), inputs)
            self._run(struct or cache._renew_guard(), cache._tensors, args, stream)
        finally:
            args.held.clear()
            self._lock.release()

    def prepare(
        self, cache: Cache, q: Array, out: Array, **options: Unpack[RunOptions]
    ) -> Callable[..., object]:
        """A function of an optional stream that repeats this run at the least cost to the host.

        It keeps the arrays alive, and reads their contents anew. They must not be resized.
        """
        self._raise_earlier_fault()
        args, struct, written = Args(), cache._struct(), _written(cache, options)
        args.set(q, out, options)
        args.kept = [*map(held, (q, out, *options.values(), *cache._arrays.values()))]
        arguments = q, out, *options.values(), *cache._inputs

        def run(stream: StreamLike | None = None) -> None:
            if may_be_tracked(arguments):
                refuse_gradients((out, options.get("lse"), *written), arguments)
            self._lock.acquire()
            try:
                self._run(struct, cache._tensors, args, stream)
            finally:
                self._lock.release()

        return run

    def _run(
        self, cache: Any, tensors: list[Tensor], args: Args, stream: StreamLike | None
    ) -> None:
        """A run with the lock held. `tensors` are the cache's."""
        current = args.q.current_stream or args.out.current_stream or self.context._ambient_stream
        number = current() if stream is None else stream_number(stream)
        handle, turns, error = self._handle, self._turns, self._error
        if not turns.awaits_run and self._status(handle, error):
            raise failure(error)
        if turns.runner != get_ident():
            turns.run()
        if recording:
            record(number, self)
        if args.held:
            tensors = tensors + args.tensors()
        if tensors:
            if call_using(tensors, _plan_run, handle, cache, args.struct, number, error):
                raise failure(error)
        elif _plan_run(handle, cache, args.struct, number, error):
            raise failure(error)

    def inspect(self, cache: Cache, q: Array, out: Array, **options: Unpack[RunOptions]) -> Support:
        """Check arguments as `run` does, and tell which kernel they would get."""
        self._raise_earlier_fault()
        _written(cache, options)
        args = Args()
        args.set(q, out, options)
        arguments = lib.attn_plan_inspect, self._handle, cache._struct(), args.struct
        with self._lock:
            support: Support = call_using(cache._tensors + args.tensors(), support_from, *arguments)
        return support

    def slots(
        self,
        cache: Cache | None = None,
        *,
        slots: Array | None = None,
        positions: Array | None = None,
        requests: Array | None = None,
        stream: StreamLike | None = None,
    ) -> None:
        """Write each scheduled token's cache slot, position or request into the arrays given."""
        arrays = {"slots": slots, "positions": positions, "requests": requests}
        with self._lock:
            self._raise_earlier_fault()
            outputs = self._slots.fill(arrays, outputs=arrays)
            number = self.context._stream(stream, outputs.current_stream)
            self._turns.read()
            struct, tensors = (NULL, []) if cache is None else (cache._struct(), cache._tensors)
            self._queue(lib.attn_plan_slots, number, outputs, (struct,), tensors)

    def _queue(
        self,
        function: Any,
        stream: int,
        operands: Operands,
        caches: Sequence[Any] = (),
        tensors: Sequence[Tensor] = (),
    ) -> None:
        if recording:
            record(stream, self)
        args = self._handle, *caches, operands.struct, stream, self._error
        if tensors or operands.held:
            failed = call_using([*tensors, *operands.tensors()], function, *args)
            operands.held.clear()
        else:
            failed = function(*args)
        if failed:
            raise failure(self._error)

    def _raise_earlier_fault(self) -> None:
        if not self._turns.awaits_run:
            self.check()

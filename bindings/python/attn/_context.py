"""A device, and the operators that need no plan."""

from __future__ import annotations

import contextlib
import functools
import threading
from typing import Any, Iterable, Iterator, Sequence

from ._arrays import Array, ambient_stream
from ._cache import Cache
from ._library import Handle, assign, call, call_for, lib, new_struct
from ._streams import Graph, Stream, StreamLike, stream_number
from ._support import Target
from ._tensor import Operands, Tensor, as_tensor, new_desc
from ._view import View
from .constants import COPY_PAGES, CTX_NO_DEPENDENT_LAUNCH, LSE_BASE2, Device
from .errors import Error


class _OperatorOperands(threading.local):
    """Threads may share a context, so each has its own structs."""

    def __init__(self) -> None:
        self.write = Operands("attn_write")
        self.copy = Operands("attn_copy")
        self.states = Operands("attn_states", outputs=("out", "lse"))
        self.advance = Operands("attn_advance", outputs=("kv_lens", "q_offsets"))


class Context(Handle):
    """One device and the kernels loaded on it. Any number of threads may share one.

    A call without a `stream` uses the current one of its arrays' library, torch or CuPy. Failing
    that it uses the current one of whichever is in use, and otherwise CUDA's default stream.
    """

    def __init__(
        self,
        device: Device = Device.CPU,
        device_index: int = 0,
        *,
        workers: int = 0,
        arch_cap: int = 0,
        dependent_launch: bool = True,
    ) -> None:
        options = new_struct(
            "attn_ctx_options",
            flags=0 if dependent_launch else CTX_NO_DEPENDENT_LAUNCH,
            device=device,
            device_index=device_index,
            workers=workers,
            arch_cap=arch_cap,
        )
        self._own(call_for("attn_ctx *", lib.attn_ctx_create, options), lib.attn_ctx_destroy)
        self.device = Device(device)
        self.device_index = device_index
        self._operands = _OperatorOperands()

    @property
    def target(self) -> Target:
        """The target that this context's plans are made for."""
        target = new_struct("attn_target")
        call(lib.attn_ctx_target, self._handle, target)
        return Target(target.arch, target.workers)

    def check(self) -> None:
        """Raise and clear the first fault that the operators have found so far. It never blocks."""
        call(lib.attn_ctx_status, self._handle)

    def _stream(self, stream: StreamLike | None, tensors: Iterable[Tensor] = ()) -> int:
        if stream is not None:
            return stream_number(stream)
        for tensor in tensors:
            if tensor.current_stream:
                return tensor.current_stream()
        return ambient_stream(self.device, self.device_index)

    def _operate(
        self, function: Any, caches: Sequence[Cache], operands: Operands, stream: StreamLike | None
    ) -> None:
        number = self._stream(stream, operands.tensors.values())
        call(function, self._handle, *[c._struct for c in caches], operands.struct, number)

    def kv_write(
        self,
        cache: Cache,
        k: Array,
        v: Array | None,
        slots: Array,
        *,
        k_tail: Array | None = None,
        stream: StreamLike | None = None,
    ) -> None:
        """Store new keys and values in their slots. Slot -1 skips a token."""
        cache._require_writable("cache")
        write = self._operands.write
        write.bind({"k": k, "v": v, "slots": slots, "k_tail": k_tail})
        self._operate(lib.attn_kv_write, [cache], write, stream)

    def kv_copy(
        self,
        source: Cache,
        target: Cache,
        sources: Array,
        targets: Array,
        *,
        pages: bool = False,
        stream: StreamLike | None = None,
    ) -> None:
        """Copy slots, or whole pages, within a cache or between two of the same types."""
        target._require_writable("target")
        copy = self._operands.copy
        copy.bind({"sources": sources, "targets": targets})
        copy.struct.flags = COPY_PAGES if pages else 0
        self._operate(lib.attn_kv_copy, [source, target], copy, stream)

    def merge(
        self,
        a: Array,
        a_lse: Array,
        b: Array | None = None,
        b_lse: Array | None = None,
        *,
        out: Array,
        lse: Array | None = None,
        lse_base2: bool = False,
        stream: StreamLike | None = None,
    ) -> None:
        """Merge the outputs and LSEs of disjoint sets of keys into those of their union."""
        states = self._operands.states
        states.bind({"a": a, "a_lse": a_lse, "b": b, "b_lse": b_lse, "out": out, "lse": lse})
        states.struct.flags = LSE_BASE2 if lse_base2 else 0
        self._operate(lib.attn_merge, [], states, stream)

    def advance(
        self,
        kv_lens: Array,
        *,
        q_len: int = 1,
        q_offsets: Array | None = None,
        kv_limits: Array | None = None,
        rejected: Array | None = None,
        stream: StreamLike | None = None,
    ) -> None:
        """Turn a batch into its next decode step, in place."""
        advance = self._operands.advance
        advance.bind(
            {
                "kv_lens": kv_lens,
                "q_offsets": q_offsets,
                "kv_limits": kv_limits,
                "rejected": rejected,
            }
        )
        assign(advance.struct, q_len=q_len)
        self._operate(lib.attn_batch_advance, [], advance, stream)

    def empty(self, shape: Sequence[int], dtype: Any) -> Tensor:
        """Allocate a packed, uninitialised tensor on this device."""
        desc = new_desc(View(0, dtype, tuple(shape), None, self.device, self.device_index))
        handle = call_for("attn_tensor *", lib.attn_tensor_alloc, self._handle, desc)
        tensor = Tensor()
        tensor._own(handle, lib.attn_tensor_destroy)
        return tensor

    def copy(self, source: Array, target: Array, *, stream: StreamLike | None = None) -> None:
        """Copy between packed arrays, each on the CPU or on this device."""
        a = as_tensor(source, Tensor(name="source"))
        b = as_tensor(target, Tensor(name="target"), written=True)
        call(lib.attn_tensor_copy, self._handle, a._handle, b._handle, self._stream(stream, (a, b)))

    def stream(self) -> Stream:
        """Create a stream."""
        return Stream(self._handle)

    def synchronize(self, stream: StreamLike | None = None) -> None:
        """Wait until all work queued on a stream is done."""
        call(lib.attn_stream_sync, self._handle, self._stream(stream))

    @contextlib.contextmanager
    def capture(self, stream: StreamLike) -> Iterator[Graph]:
        """Record the work that a `with` block queues on a stream, instead of running it."""
        graph, args = Graph(stream), (self._handle, stream_number(stream))

        def end() -> None:
            graph._own(call_for("attn_graph *", lib.attn_graph_end, *args), lib.attn_graph_destroy)

        call(lib.attn_graph_begin, *args)
        try:
            yield graph
        except BaseException:
            with contextlib.suppress(Error):  # the block's own exception says more
                end()
            graph.close()
            raise
        end()


@functools.lru_cache(maxsize=None)
def shared_context(device: Device, device_index: int) -> Context:
    """The context for callers that only have arrays."""
    return Context(device, device_index)

"""A device: its operators, memory, streams and graphs."""

from __future__ import annotations

import contextlib
import types
from typing import Any, Iterator, Sequence

from ._arrays import Array
from ._gradients import may_be_tracked, refuse_gradients
from ._library import call, call_for, lib, new_struct
from ._operands import Operand
from ._operators import (
    CacheOperators,
    ModelOperators,
    RecurrentOperators,
    SamplingOperators,
    SparseOperators,
)
from ._streams import Graph, Stream, StreamLike, recording, stream_number
from ._support import Target
from ._tensor import Tensor, call_using, new_desc
from ._view import View
from .constants import CTX_NO_DEPENDENT_LAUNCH, Arch, Device
from .errors import Error


class Context(
    CacheOperators, ModelOperators, RecurrentOperators, SamplingOperators, SparseOperators
):
    """One device and the kernels loaded on it. Any number of threads may share one.

    A call without a `stream` uses the current one of its arrays' library, torch or CuPy. Failing
    that it uses the current one of whichever is in use, and otherwise CUDA's default stream.

    A fault that an operator finds is raised once: by `check`, or by the next operator, which then
    does nothing.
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
        handle = call_for("attn_ctx *", lib.attn_ctx_create, options)
        self._watch(handle, lib.attn_ctx_status, lib.attn_ctx_destroy)
        super().__init__(Device(device), device_index)

    @property
    def target(self) -> Target:
        """The target that this context's plans are made for."""
        target = new_struct("attn_target")
        call(lib.attn_ctx_target, self._handle, target)
        return Target(Arch(target.arch), target.workers)

    def empty(self, shape: Sequence[int], dtype: Any) -> Tensor:
        """Allocate a packed, uninitialised tensor on this device."""
        tensor = Tensor()
        tensor._shape = tuple(shape)
        desc = new_desc(View(0, dtype, tensor._shape, None, self.device, self.device_index))
        handle = call_for("attn_tensor *", lib.attn_tensor_alloc, self._handle, desc)
        tensor._own(handle, lib.attn_tensor_destroy)
        return tensor

    def copy(self, source: Array, target: Array, *, stream: StreamLike | None = None) -> None:
        """Copy between packed arrays, each on the CPU or on this device."""
        handles = types.SimpleNamespace()
        a, b = Operand(handles, "source"), Operand(handles, "target")
        a.bind(source)
        b.bind(target, written=True)
        number = self._stream(stream, a.current_stream or b.current_stream)
        if may_be_tracked((source, target)):
            refuse_gradients([target], [source])
        tensors = [x for x in (source, target) if type(x) is Tensor]
        args = self._handle, handles.source, handles.target, number
        call_using(tensors, call, lib.attn_tensor_copy, *args)

    def stream(self) -> Stream:
        """Create a stream."""
        return Stream(self._handle)

    def synchronize(self, stream: StreamLike | None = None) -> None:
        """Wait until all work queued on a stream is done."""
        call(lib.attn_stream_sync, self._handle, self._stream(stream))

    @contextlib.contextmanager
    def capture(self, stream: StreamLike) -> Iterator[Graph]:
        """Record the work that a `with` block queues on a stream, instead of running it."""
        graph, number = Graph(stream), stream_number(stream)
        args = self._handle, number

        def end() -> None:
            del recording[number]
            graph._own(call_for("attn_graph *", lib.attn_graph_end, *args), lib.attn_graph_destroy)

        call(lib.attn_graph_begin, *args)
        recording[number] = graph
        try:
            yield graph
        except BaseException:
            with contextlib.suppress(Error):  # the block's own exception says more
                end()
            graph.close()
            raise
        end()


_shared: dict[tuple[Device, int], Context] = {}


def shared_context(device: Device, device_index: int) -> Context:
    """The context for callers that only have arrays. All threads get the same one."""
    key = device, device_index
    return _shared.get(key) or _shared.setdefault(key, Context(*key))

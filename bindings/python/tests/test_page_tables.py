"""Pointing caches at a new page table, with `Tensor.set`."""

import gc
import weakref

import numpy as np
import pytest

import attn
from libraries import LIBRARIES, need_torch, numpy
from probe import VALUES, Probe

FIRST, SECOND = 2.5, 6.5  # the means of the two pages


class Tabled(Probe):
    """Its cache has a table, which is a Tensor."""

    def __init__(self, library):
        super().__init__(library)
        self.table = attn.Tensor(self.put(np.int32([[0], [1]])))
        self.cache = attn.Cache(self.k, self.v, pages=self.table)
        self.schedule(4, 4)


def test_every_layer_and_prepared_run_follows(mutable):
    probe = Tabled(mutable)
    doubled = attn.Cache(probe.k, probe.put(2 * VALUES), pages=probe.table)
    prepared = probe.plan.prepare(doubled, probe.q, probe.out)
    for rows, means, slots in [
        ([[1], [0]], [SECOND, FIRST], [7, 3]),
        ([[0, 1, 1], [0, 1, 1], [9, 9, 9]], [FIRST, FIRST], [3, 3]),
        ([[1, 0], [1, 0]], [SECOND, SECOND], [7, 7]),
    ]:
        probe.table.set(probe.put(np.int32(rows)))
        gc.collect()
        assert probe.run() == means
        assert probe.slots() == slots
        prepared()
        assert probe.means(probe.out) == [2 * mean for mean in means]


def test_a_smaller_table_bounds_the_requests(mutable):
    probe, wide = Tabled(mutable), mutable.put(np.int32([[0, 1], [1, 0]]))
    probe.table.set(wide)
    probe.schedule(8, 4)
    assert probe.run() == [4.5, SECOND]
    probe.table.set(wide[:, :1])
    assert np.isnan(probe.run()[0])
    with pytest.raises(attn.DeviceFaultError, match="pages"):
        probe.plan.check()


@pytest.mark.parametrize("name", ["torch-cpu", "torch-cuda"])
def test_a_cache_follows_a_table_that_is_transposed_in_place(name):
    probe = Probe(LIBRARIES[name]())
    table = probe.put(np.int32([[0, 1], [0, 1]]))
    probe.cache = attn.Cache(probe.k, probe.v, pages=table)
    probe.schedule(4, 4)
    for means in ([FIRST, FIRST], [FIRST, SECOND], [FIRST, FIRST]):
        assert probe.run() == means
        table.t_()  # its address and shape stay


FORMS = {
    "rows": lambda x: x[1:3],
    "columns": lambda x: x[:, 2:5],
    "every other": lambda x: x[::2, ::3],
    "transposed": lambda x: x.T,
    "empty": lambda x: x[:0],
    "another rank": lambda x: x.reshape(2, 3, 4),
    "a lower rank": lambda x: x[1],
}


@pytest.mark.parametrize("form", FORMS)
def test_set_describes_an_array_as_a_new_tensor_does(mutable, form):
    whole = mutable.put(np.zeros((4, 6), np.int32))
    tensor = attn.Tensor(mutable.put(np.zeros((5, 7), np.int32)))
    for array in (FORMS[form](whole), whole, FORMS[form](whole)):
        tensor.set(array)
        got, want = tensor.describe(), attn.Tensor(array).describe()
        assert got == want or (0 in want.shape and got.shape == want.shape)


@pytest.mark.parametrize("rank", range(attn.constants.MAX_RANK + 1))
def test_set_goes_between_packed_and_strided_tensors_of_any_rank(device, rank):
    torch = need_torch(device)
    packed = torch.zeros(tuple(range(2, rank + 2)), device=device)
    strided = torch.zeros((*packed.shape, 2), device=device)[..., 1]
    tensor = attn.Tensor(strided)
    for array in (packed, strided, packed):
        tensor.set(array)
        view = tensor.describe()
        assert view.address == array.data_ptr()
        assert (view.shape, view.strides) == (array.shape, array.stride())


@pytest.mark.parametrize("name", ["numpy", "torch-cpu", "torch-cuda"])
def test_arrays_that_are_alike_are_not_described_anew(monkeypatch, name):
    put = LIBRARIES[name]().put
    tensor = attn.Tensor(put(np.zeros((2, 3), np.int32)))
    monkeypatch.setattr("attn._tensor.view_of", None)
    tensor.set(put(np.zeros((5, 4), np.int32)))
    assert tensor.describe().shape == (5, 4)


@pytest.mark.parametrize(
    ("table", "reason"),
    [
        (np.int64([[1], [0]]), "pages: .*i32.*i64"),
        (np.float32([[1], [0]]), "pages: .*i32.*f32"),
        (np.int32([1, 0]), "pages: must have rank 2, not 1"),
    ],
    ids=["int64", "float32", "rank"],
)
def test_a_call_refuses_a_table_of_the_wrong_kind(mutable, table, reason):
    probe = Tabled(mutable)
    for _ in range(2):
        probe.table.set(probe.put(table))
        with pytest.raises(attn.InvalidArgumentError, match=reason):
            probe.run()
    probe.table.set(probe.put(np.int32([[1], [0]])))
    assert probe.run() == [SECOND, FIRST]


def test_a_call_refuses_a_table_on_another_device():
    probe = Tabled(numpy())
    probe.table.set(probe.table.describe()._replace(device=attn.Device.CUDA))
    with pytest.raises(attn.InvalidArgumentError, match="pages: is on device cuda:0"):
        probe.run()


def test_a_refused_array_leaves_the_last_table():
    torch = need_torch("cpu")
    probe, good = Tabled(numpy()), np.int32([[1], [0]])
    misaligned = np.zeros(9, np.uint8)[1:].view(np.int32).reshape(2, 1)
    for last, bad, reason in [
        (good, misaligned, "not aligned"),
        (good, good[::-1], "negative"),
        (torch.tensor(good), torch.tensor(good).to("meta"), "neither the CPU nor CUDA"),
        (torch.tensor(good), torch.tensor(good).to_sparse(), "has no strides"),
        (torch.tensor(good), torch.tensor(good)[0, 0].expand(2, 2), "broadcast on every axis"),
    ]:
        probe.table.set(last)
        with pytest.raises(attn.InvalidArgumentError, match=reason):
            probe.table.set(bad)
        assert probe.run() == [SECOND, FIRST]


def test_only_the_last_array_is_kept(mutable):
    arrays = [mutable.put(np.int32([[0], [1]])) for _ in range(3)]
    tensor, alive = attn.Tensor(), [weakref.ref(array) for array in arrays]
    while arrays:
        tensor.set(arrays.pop(0))
    assert [ref() is not None for ref in alive] == [False, False, True]
    tensor.close()
    assert alive[-1]() is None


class Absent:
    def __get__(self, *_):
        raise AttributeError


@pytest.mark.parametrize("before_torch_2", [False, True])
def test_a_torch_table_s_memory_is_kept_if_the_table_moves(monkeypatch, before_torch_2):
    torch = need_torch("cpu")
    if before_torch_2:
        monkeypatch.setattr(torch.Tensor, "untyped_storage", Absent())
    memory, tensor = np.int32([[1], [0]]), attn.Tensor(torch.zeros(2, 1, dtype=torch.int32))
    table, alive = torch.from_numpy(memory), weakref.ref(memory)
    tensor.set(table)
    table.set_()
    del memory
    assert alive() is not None
    tensor.close()
    assert alive() is None


def test_set_keeps_track_of_read_only_arrays_and_gradients():
    torch = need_torch("cpu")
    probe, frozen = Tabled(numpy()), np.zeros((2, 1, 64), np.float32)
    out, frozen.flags.writeable = attn.Tensor(probe.out), False
    out.set(frozen)
    with pytest.raises(attn.InvalidArgumentError, match="out: the array is read-only"):
        probe.plan.run(probe.cache, probe.q, out)

    q, result = attn.Tensor(torch.zeros(2, 1, 64)), torch.zeros(2, 1, 64)
    q.set(torch.zeros(2, 1, 64, requires_grad=True))
    probe.plan.run(probe.cache, q, result)
    with pytest.raises(attn.UnsupportedError, match="no gradients"):
        result.sum().backward()

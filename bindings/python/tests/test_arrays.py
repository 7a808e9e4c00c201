"""How arrays become tensors."""

import weakref

import numpy as np
import pytest

import attn
from attn._operands import Operands
from libraries import OnlyDLPack, need_torch
from reference import normal

TYPES = {
    "float32": attn.DType.F32,
    "float16": attn.DType.F16,
    "bfloat16": attn.DType.BF16,
    "float8_e4m3fn": attn.DType.E4M3,
    "float8_e5m2": attn.DType.E5M2,
    "int8": attn.DType.I8,
    "uint8": attn.DType.U8,
    "int32": attn.DType.I32,
    "int64": attn.DType.I64,
}


def describe(array):
    return attn.Tensor(array).describe()


def test_shape_type_and_device(library):
    view = describe(library.put(normal(0, 2, 3, 4)))
    assert view[1:5] == (attn.DType.F16, (2, 3, 4), (12, 4, 1), library.device)


@pytest.mark.parametrize("wrap", [lambda array: array, OnlyDLPack], ids=["direct", "dlpack"])
def test_strided_view(mutable, wrap):
    array = mutable.put(normal(0, 4, 6, 8))
    view = describe(wrap(array[1:, ::2, 2:6]))
    assert view.address == describe(array).address + 2 * (48 + 2)
    assert (view.shape, view.strides) == ((3, 3, 4), (48, 16, 1))


@pytest.mark.parametrize("name", TYPES)
def test_torch_types(device, name):
    torch = need_torch(device)
    tensor = torch.empty(2, 8, dtype=getattr(torch, name), device=device)
    assert describe(tensor).dtype == TYPES[name]
    try:
        tensor.__dlpack__()
    except (BufferError, RuntimeError) as error:
        pytest.skip(f"torch {torch.__version__} cannot export {name} through DLPack: {error}")
    assert describe(OnlyDLPack(tensor)) == describe(tensor)


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
@pytest.mark.parametrize("library", ["numpy", "jax-cpu", "jax-cuda"], indirect=True)
def test_narrow_types(library, name):
    dtype = getattr(pytest.importorskip("ml_dtypes"), name)
    assert describe(library.put(np.zeros(8, dtype))).dtype == TYPES[name]


@pytest.mark.parametrize("wrap", [lambda array: array, OnlyDLPack], ids=["direct", "dlpack"])
def test_types_that_a_library_lacks(mutable, wrap):
    array = wrap(mutable.put(np.zeros((2, 4), np.int16)))
    assert attn.Tensor(array, dtype="bf16").describe()[1:4] == (attn.DType.BF16, (2, 4), (4, 1))
    with pytest.raises(attn.InvalidArgumentError, match="2 bytes cannot be read as u4x2"):
        attn.Tensor(array, dtype="u4x2")


@pytest.mark.parametrize("dtype", list(attn.DType)[1:], ids=attn.dtype_name)
def test_every_type_can_be_given_by_the_library_s_name_for_it(dtype):
    array = np.zeros(4, f"u{attn.dtype_size(dtype)}")
    assert attn.Tensor(array, dtype=attn.dtype_name(dtype)).describe().dtype == dtype


def bound(operands, array):
    """What the library sees of an array that a call binds."""
    tensor = attn.Tensor()
    tensor._handle = operands.fill({"q": array}).struct.q
    return tensor.describe()


def test_a_call_follows_torch_tensors():
    torch = need_torch("cpu")
    base, operands = torch.zeros(600, 4), Operands("attn_args")
    # Each differs from the one before in one respect.
    views = [base[0], base[1], base[1, :2], base[1:3, 0], base[1:3, 0].view(torch.int32)]
    views += [base[:4], base[:4].T, base[:8:2], base[:4]]
    views += [np.zeros(3, np.int8), views[-1], attn.Tensor(base), views[-1]]
    views += [*base, *base[:300]]  # more addresses than it keeps handles for
    for view in views:
        want = view.describe() if isinstance(view, attn.Tensor) else describe(OnlyDLPack(view))
        assert bound(operands, view) == want

    x = torch.zeros(2, 2)
    for change in (x.t_, lambda: x.resize_(3), lambda: x.resize_(99, 2), lambda: x.set_(base)):
        bound(operands, x)
        change()
        assert bound(operands, x) == describe(OnlyDLPack(x))


def test_a_misaligned_array_is_refused_after_a_good_one():
    context, misaligned = attn.Context(), np.zeros(9, np.uint8)[1:].view(np.int32)
    context.batch_advance(np.ones(2, np.int32))
    with pytest.raises(attn.InvalidArgumentError, match=r"^kv_lens: .*not aligned"):
        context.batch_advance(misaligned)


def test_a_tensor_keeps_memory_that_torch_lets_go():
    torch = need_torch("cpu")
    array = np.arange(4, dtype=np.int32)
    alive, x = weakref.ref(array), torch.from_numpy(array)
    tensor = attn.Tensor(x)
    del array
    x.set_()
    assert tensor.describe().address == alive().ctypes.data


def test_a_sparse_tensor_is_refused():
    torch = need_torch("cpu")
    context, lengths = attn.Context(), torch.ones(2, dtype=torch.int32)
    with pytest.raises(attn.InvalidArgumentError, match=r"kv_lens: layout .* has no strides"):
        context.batch_advance(lengths.to_sparse())


def test_broadcast_is_not_taken_for_packed():
    one = np.zeros(1, np.int32)
    assert describe(np.broadcast_to(one, (5, 1))).strides[0] == 0
    assert describe(np.broadcast_to(np.zeros(3, np.int32), (5, 3))).strides == (0, 1)
    assert describe(np.broadcast_to(one, (1,))).shape == (1,)
    with pytest.raises(attn.InvalidArgumentError, match="broadcast on every axis"):
        describe(np.broadcast_to(one, (5, 3)))


@pytest.mark.parametrize(
    ("array", "reason"),
    [
        (np.zeros(4, np.int32)[::-1], "negative"),
        (OnlyDLPack(np.zeros(4, np.int32)[::-1]), "negative"),
        (np.zeros(4), "float64 is not"),
        (OnlyDLPack(np.zeros(4)), "64 bits is not"),
        (np.zeros(4, ">i4"), ">i4 is not"),
        (np.zeros(4, "i4,i1")["f0"], "not whole elements"),
        (np.zeros([1] * 7, np.int32), "rank 7"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_the_argument(array, reason):
    with pytest.raises(attn.InvalidArgumentError, match=f"^kv_lens: .*{reason}"):
        attn.Context().batch_advance(array)


def test_not_an_array():
    with pytest.raises(TypeError, match="kv_lens: expected an array, got list"):
        attn.Context().batch_advance([1, 2])


def test_read_only_arrays_are_only_inputs():
    context, fixed, free = attn.Context(), np.arange(4, dtype=np.int32), np.zeros(4, np.int32)
    fixed.flags.writeable = False
    context.copy(fixed, free)
    assert free.tolist() == [0, 1, 2, 3]
    with pytest.raises(attn.InvalidArgumentError, match=r"target: .*read-only"):
        context.copy(free, fixed)

    pool = np.zeros((4, 1, 8), np.float16)
    pool.flags.writeable = False
    with pytest.raises(attn.InvalidArgumentError, match=r"cache\.k: .*read-only"):
        context.kv_write(attn.Cache(pool, pool, layout=attn.Layout.RAGGED), pool, pool, free)


@pytest.mark.skipif(np.lib.NumpyVersion(np.__version__) < "2.1.0", reason="needs DLPack 1.0")
def test_read_only_through_dlpack():
    assert describe(OnlyDLPack(np.frombuffer(bytes(4), np.uint8))).read_only


@pytest.mark.parametrize("library", ["jax-cpu", "jax-cuda"], indirect=True)
def test_jax_arrays_are_read_only(library):
    assert describe(library.put(np.zeros(4, np.int32))).read_only


def test_a_tensor_keeps_its_array_and_a_call_does_not():
    array = np.ones(4, np.int32)
    alive, tensor, context = weakref.ref(array), attn.Tensor(array), attn.Context()
    context.batch_advance(OnlyDLPack(array))
    del array
    context.batch_advance(tensor)
    assert alive().tolist() == [3] * 4
    tensor.close()
    assert alive() is None
    with pytest.raises(attn.InvalidArgumentError, match="kv_lens: the tensor is closed"):
        context.batch_advance(tensor)


def test_a_mask_is_not_kept_after_packing():
    cells, context = np.ones(8, bool), attn.Context()
    alive = weakref.ref(cells)
    context.mask_pack(cells, np.empty(1, np.uint8))
    del cells
    assert alive() is None

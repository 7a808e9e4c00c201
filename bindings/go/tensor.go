package attn

// #include <attn.h>
import "C"

import (
	"reflect"
	"runtime"
	"runtime/cgo"
	"slices"
	"unsafe"
)

// Element is what a tensor's slice may hold. A uint8 or uint16 is the bits of any type of its
// size, such as [E4M3] or [BF16].
type Element interface {
	~float32 | ~int8 | ~int32 | ~int64 | ~uint8 | ~uint16
}

var dtypeOfKind = map[reflect.Kind]DType{
	reflect.Float32: F32,
	reflect.Int8:    I8,
	reflect.Int32:   I32,
	reflect.Int64:   I64,
}

// holds says whether a slice of an [Element] can be a tensor of this type.
func holds(element reflect.Type, dtype DType) bool {
	if own, isNumber := dtypeOfKind[element.Kind()]; isNumber {
		return dtype == own
	}
	return uintptr(dtype.Size()) == element.Size()
}

// FromSlice makes a packed CPU tensor of data, without copying it. The shape must have just the
// slice's elements, and is [len(data)] if left out. The slice stays pinned until the tensor and its
// views are closed.
func FromSlice[E Element](dtype DType, data []E, shape ...int) (*Tensor, error) {
	if element := reflect.TypeFor[E](); !holds(element, dtype) {
		return nil, invalid("data: a slice of %v cannot hold %v", element.Kind(), dtype)
	}
	if len(shape) == 0 {
		shape = []int{len(data)}
	}
	// cgo lets C keep an address in Go's memory only while that is pinned. The handle keeps the
	// pinner reachable, since collecting one that is in use would end the program.
	first, pinner := unsafe.SliceData(data), new(runtime.Pinner)
	pinner.Pin(first)
	handle := cgo.NewHandle(pinner)
	unpin := func() {
		pinner.Unpin()
		handle.Delete()
	}
	address := uint64(uintptr(unsafe.Pointer(first)))
	tensor, span, err := newSpanning(&TensorDesc{DType: dtype, Address: address, Shape: shape})
	if err != nil {
		unpin()
		return nil, err
	}
	tensor.life.cleanups = append(tensor.life.cleanups, unpin)
	if span != len(data) {
		tensor.Close()
		return nil, invalid("shape: %v has %d elements, and data has %d", shape, span, len(data))
	}
	return tensor, nil
}

// View makes another tensor within this one's memory, which it keeps alive. The offset and the
// strides count elements, and nil strides are packed. A stride of 0 repeats an element.
func (h *Tensor) View(offset int, shape, strides []int) (*Tensor, error) {
	desc, err := h.Describe()
	if err != nil {
		return nil, err
	}
	return h.ViewAs(desc.DType, offset, shape, strides)
}

// ViewAs is [Tensor.View] with another type, as for the scales within a row of codes. The offset
// counts this tensor's elements, and the shape and the strides count those of dtype.
func (h *Tensor) ViewAs(dtype DType, offset int, shape, strides []int) (*Tensor, error) {
	var c call
	defer c.release()
	h.toC(&c, shared, "tensor", "")
	desc, err := h.Describe()
	if err != nil {
		return nil, err
	}
	limit := desc.span()
	if offset < 0 || offset > limit {
		return nil, invalid("offset: must be from 0 to %d, not %d", limit, offset)
	}
	size := int(desc.DType.Size())
	desc.Address += uint64(offset * size)
	desc.DType, desc.Shape, desc.Strides = dtype, shape, strides
	view, span, err := newSpanning(&desc)
	if err != nil {
		return nil, err
	}
	if room := (limit - offset) * size / int(dtype.Size()); span > room {
		view.Close()
		return nil, invalid("shape: the view spans %d elements, and the tensor has %d after the offset",
			span, room)
	}
	view.life.keep(&h.life)
	return view, nil
}

// newSpanning makes a tensor and measures it. The library has by then spelled its strides out, and
// refused any that overflow.
func newSpanning(desc *TensorDesc) (*Tensor, int, error) {
	tensor, err := NewTensor(desc)
	if err != nil {
		return nil, 0, err
	}
	full, err := tensor.Describe()
	return tensor, full.span(), err
}

// span counts the elements of memory from a tensor's first to its last.
func (s *TensorDesc) span() int {
	if slices.Contains(s.Shape, 0) {
		return 0
	}
	span := 1
	for axis, extent := range s.Shape {
		span += (extent - 1) * s.Strides[axis]
	}
	return span
}

// Alloc is short for [Context.TensorAlloc].
func (ctx *Context) Alloc(dtype DType, shape ...int) (*Tensor, error) {
	return ctx.TensorAlloc(&TensorDesc{DType: dtype, Shape: shape})
}

// Upload copies data to a packed tensor of as many elements, and waits for the stream. To copy
// without waiting, or in a graph, use [FromSlice] and [Context.TensorCopy].
func Upload[E Element](ctx *Context, data []E, to *Tensor, stream *Stream) error {
	return transfer(ctx, data, to, stream, func(host *Tensor) error { return ctx.TensorCopy(host, to, stream) })
}

// Download is the reverse of [Upload].
func Download[E Element](ctx *Context, from *Tensor, data []E, stream *Stream) error {
	return transfer(ctx, data, from, stream, func(host *Tensor) error { return ctx.TensorCopy(from, host, stream) })
}

func transfer[E Element](ctx *Context, data []E, other *Tensor, stream *Stream, queue func(host *Tensor) error) error {
	// A Close after the copy is queued must not cancel the wait, or the slice would be unpinned early.
	var c call
	defer c.release()
	rawContext, rawStream := ctx.toC(&c, shared, "ctx", ""), stream.toC(&c, shared, "stream", "")
	other.toC(&c, shared, "tensor", "")
	if !c.ok() {
		return c.err()
	}
	desc, err := other.Describe()
	if err != nil {
		return err
	}
	host, err := FromSlice(desc.DType, data)
	if err != nil {
		return err
	}
	defer host.Close()
	if err := queue(host); err != nil {
		return err
	}
	c.status = C.attn_stream_sync(rawContext, rawStream, &c.failure)
	return c.err()
}

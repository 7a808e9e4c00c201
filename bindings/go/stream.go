package attn

// #include <attn.h>
import "C"

// BorrowStream wraps a CUstream or cudaStream_t from elsewhere, which Close does not destroy.
func BorrowStream(id uint64) *Stream {
	stream := &Stream{raw: C.attn_stream(id)}
	stream.life.open()
	return stream
}

// ID is the CUstream, for other CUDA packages. It is valid until Close.
func (h *Stream) ID() uint64 {
	if h == nil {
		return 0
	}
	return uint64(h.raw)
}

// Capture makes a graph of the work that record queues on the stream. The capture ends even if
// record fails or panics, and record's error is returned as it is. Keep the graph's tensors open
// for as long as it is launched.
func (ctx *Context) Capture(stream *Stream, record func() error) (graph *Graph, err error) {
	if err := ctx.GraphBegin(stream); err != nil {
		return nil, err
	}
	recorded := false
	defer func() {
		if recorded {
			graph, err = ctx.GraphEnd(stream)
		} else if partial, err := ctx.GraphEnd(stream); err == nil {
			partial.Close()
		}
	}()
	err = record()
	recorded = err == nil
	return nil, err
}

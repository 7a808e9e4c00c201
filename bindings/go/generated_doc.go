// Code generated from abi/attn.h by ./dev abi. DO NOT EDIT.

// # Overlap
//
// A tensor that a call writes shares no memory with the call's other tensors, unless its field
// says so, and a call in which it does is refused. Views that interleave share none. An
// operator also takes the very same view where each result replaces the input it is made from.
//
// # Streams
//
// On a CUDA context, a call that takes a stream queues work and returns; the memory that its
// tensors describe must stay valid until that work is done. On the CPU the stream is 0 and the
// work is done on return. Work runs in the device's primary context. If the thread has another
// context of that device current, stream 0 is that context's, and the work is ordered with it.
// A stream of a green context is used as it is; one of a context from cuCtxCreate is refused.
//
// # Graphs
//
// A call marked "Capturable" only launches kernels: it does not allocate, load code,
// synchronise or read device memory. A captured graph freezes addresses, shapes and by-value
// options, and reads the contents of tensors anew at each replay. It keeps the memory of its
// plans and contexts alive, so they may be destroyed first; the memory of tensors is the
// caller's to keep.
//
// # Faults
//
// The host cannot see lengths, tables and slots that live on the device, so kernels check them,
// and the CPU back end does likewise. A bad value is never followed. The first one is kept for
// [Plan.Check] or [Context.Check]. Bad query offsets void the batch; a bad length or page id
// spoils only its own request. A run gives NaN, in the output and the LSE, to every row of a
// void batch. A spoiled request's rows are NaN too, though one that does not depend on the bad
// value may be exact instead. The next good batch is exact.
//
// # What a plan computes
//
// Query i of a request is at position p = KVLen - QLen + i, unless the batch gives positions.
// It sees the keys j in [0, KVLen) that the config's geometry, or else its key range, allows,
// and that are then not hidden by Args.SelectedPages or Args.Mask, with
//
//	score = scale * q.k,  then cap * tanh(score / cap),  then + slope * (j - p),  then + bias.
//
// Sums are in fp32, and the same input gives the same bits on every run. A row that sees no key
// gets output 0 and LSE -inf, or its sink if it has one. Cache slots past a request's length,
// in pages that are not selected, or, kept keys apart, before the first key that any of its
// queries' geometry allows, may hold anything. The table entries of pages that hold only such
// slots are never followed.
//
// A build need not offer every combination of options: [Query] says which, and why not.
//
// # Batches, caches and arguments
//
// All tensors of a call are on its context's device. Unless a field says otherwise, a tensor of
// lengths, offsets, rows or slots is i32 or i64, with any strides; a tensor of channels has
// stride 1 on its last axis and any strides on the others. Tensor cores need the channels of
// each row to start on a 16-byte boundary: other views may get the plain tier. A row has fewer
// than 2^30 channels.
//
// # Stateless operators
//
// Each is thread-safe and capturable, and reports faults through [Context.Check].
//
// # Learned sparse attention
//
// Since 1.1. These stateless operators choose the keys of Args.SelectedPages, and make the
// entries of a compressed cache.
//
// # The operators around attention
//
// With a matrix product, these make a whole model. They too are stateless, thread-safe and
// capturable. Unless a field says otherwise, data is f32, f16 or bf16, one type in a call, and
// each result is computed in fp32 and rounded once.
//
// # Recurrent layers
//
// Since 1.1. These layers keep a state of fixed size for each request, in a slot of the
// caller's pool. The calls are operators like those above: thread-safe and capturable, with
// faults reported through [Context.Check].
//
// # For hosts with no CUDA binding
//
// Thin wrappers over the driver, none of which a program has to use. Each is thread-safe.
package attn

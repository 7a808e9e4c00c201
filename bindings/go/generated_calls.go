// Code generated from abi/attn.h by ./dev abi. DO NOT EDIT.

package attn

// #include <attn.h>
import "C"

// Stream (attn_stream): A CUstream or cudaStream_t. 0 is CUDA's legacy default stream.
type Stream struct {
	raw  C.attn_stream
	life lifetime
}

// Close (attn_stream_destroy) destroys a stream that [Context.NewStream] made.
func (h *Stream) Close() error {
	if h != nil {
		h.life.close()
	}
	return nil
}

func (h *Stream) toC(c *call, mode access, name, field string) (raw C.attn_stream) {
	if h != nil && c.hold(&h.life, mode, name, field) {
		raw = h.raw
	}
	return raw
}

// Context (attn_ctx): One device and the kernels loaded on it. Any number of threads may share
// one.
//
// In a forked child of a process that has used CUDA, every call on a CUDA handle gives
// [NoDevice], and the handles may still be destroyed. CPU handles go on working.
type Context struct {
	raw  *C.attn_ctx
	life lifetime
}

// Close (attn_ctx_destroy) gives up the caller's reference. Plans, graphs and allocated tensors
// keep their context alive, so handles may be destroyed in any order. Every destroy call
// ignores nil. One that frees device memory may first wait for all the device's queued work,
// but only [Plan.Close] is sure to wait, for the plan's own.
func (h *Context) Close() error {
	if h != nil {
		h.life.close()
	}
	return nil
}

func (h *Context) toC(c *call, mode access, name, field string) (raw *C.attn_ctx) {
	if h != nil && c.hold(&h.life, mode, name, field) {
		raw = h.raw
	}
	return raw
}

// Tensor (attn_tensor): A view of memory. Threads may share one as long as none sets it.
type Tensor struct {
	raw  *C.attn_tensor
	life lifetime
}

// Close (attn_tensor_destroy) destroys the handle, and frees the memory if
// [Context.TensorAlloc] made it.
func (h *Tensor) Close() error {
	if h != nil {
		h.life.close()
	}
	return nil
}

func (h *Tensor) toC(c *call, mode access, name, field string) (raw *C.attn_tensor) {
	if h != nil && c.hold(&h.life, mode, name, field) {
		raw = h.raw
	}
	return raw
}

// Plan (attn_plan): One kind of layer and its current schedule. Use a plan from one thread at a
// time; [Plan.Check] alone may be called from any thread. Outside graphs, a plan's work on one
// stream waits for its earlier work on another. The order of graphs is the caller's to keep.
type Plan struct {
	raw  *C.attn_plan
	life lifetime
}

// Close (attn_plan_destroy) destroys a plan. Work that is already queued or captured still runs
// correctly.
func (h *Plan) Close() error {
	if h != nil {
		h.life.close()
	}
	return nil
}

func (h *Plan) toC(c *call, mode access, name, field string) (raw *C.attn_plan) {
	if h != nil && c.hold(&h.life, mode, name, field) {
		raw = h.raw
	}
	return raw
}

// Graph (attn_graph): An instantiated CUDA graph. Launch it from one thread at a time.
type Graph struct {
	raw  *C.attn_graph
	life lifetime
}

// Close (attn_graph_destroy) destroys a graph. Replays that are already queued still run.
func (h *Graph) Close() error {
	if h != nil {
		h.life.close()
	}
	return nil
}

func (h *Graph) toC(c *call, mode access, name, field string) (raw *C.attn_graph) {
	if h != nil && c.hold(&h.life, mode, name, field) {
		raw = h.raw
	}
	return raw
}

// Version (attn_version): The loaded library's version: major * 10000 + minor * 100 + patch.
// Thread-safe.
func Version() uint32 {
	return uint32(C.attn_version())
}

// Error (attn_status_name): A status as a static string, such as "invalid argument".
// Thread-safe.
func (status Status) Error() string {
	return C.GoString(C.attn_status_name(C.attn_status(status)))
}

// Count (attn_device_count) counts devices of a kind. Where CUDA cannot be used, it sets count
// to 0 and returns [NoDevice] with the reason. Thread-safe.
func (device Device) Count() (count int32, err error) {
	var c call
	defer c.release()
	var rawCount C.int32_t
	if c.ok() {
		c.status = C.attn_device_count(C.attn_device(device), &rawCount, &c.failure)
	}
	if err = c.err(); err == nil {
		count = int32(rawCount)
	}
	return
}

// Describe (attn_device_describe) describes a device without creating a context on it.
// Thread-safe.
func (device Device) Describe(index int32) (info DeviceInfo, err error) {
	var c call
	defer c.release()
	rawInfo := C.attn_device_info{struct_size: C.sizeof_attn_device_info}
	if c.ok() {
		c.status = C.attn_device_describe(C.attn_device(device), C.int32_t(index), &rawInfo, &c.failure)
	}
	if err = c.err(); err == nil {
		info = goDeviceInfo(&rawInfo)
	}
	return
}

// NewContext (attn_ctx_create) creates a context, which the caller owns. nil options give the
// CPU. On CUDA it retains the device's primary context; every call leaves the thread's current
// context as it found it. Thread-safe.
func NewContext(options *ContextOptions) (ctx *Context, err error) {
	var c call
	defer c.release()
	rawOptions := options.toC(&c, "options")
	var rawContext *C.attn_ctx
	if c.ok() {
		c.status = C.attn_ctx_create(rawOptions, &rawContext, &c.failure)
	}
	if err = c.err(); err == nil {
		ctx = &Context{raw: rawContext}
		ctx.life.open(func() { C.attn_ctx_destroy(rawContext) })
	}
	return
}

// Target (attn_ctx_target): The target that this context's plans are made for. Thread-safe.
func (ctx *Context) Target() (target Target, err error) {
	var c call
	defer c.release()
	rawContext := ctx.toC(&c, shared, "ctx", "")
	rawTarget := C.attn_target{struct_size: C.sizeof_attn_target}
	if c.ok() {
		c.status = C.attn_ctx_target(rawContext, &rawTarget, &c.failure)
	}
	if err = c.err(); err == nil {
		target = goTarget(&rawTarget)
	}
	return
}

// Check (attn_ctx_status) returns and clears the first fault that the context's stateless
// operators have found. It never blocks, so it knows only of work that has already run.
// Thread-safe.
func (ctx *Context) Check() error {
	var c call
	defer c.release()
	rawContext := ctx.toC(&c, shared, "ctx", "")
	if c.ok() {
		c.status = C.attn_ctx_status(rawContext, &c.failure)
	}
	return c.err()
}

// Size (attn_dtype_size): The bytes in one element, or 0 if DType is none. Thread-safe.
func (dtype DType) Size() uint32 {
	return uint32(C.attn_dtype_size(C.attn_dtype(dtype)))
}

// String (attn_dtype_name): A type as a static string, such as "bf16". Thread-safe.
func (dtype DType) String() string {
	return C.GoString(C.attn_dtype_name(C.attn_dtype(dtype)))
}

// NewTensor (attn_tensor_create) creates a tensor that borrows the memory described. The caller
// owns the handle. Thread-safe.
func NewTensor(desc *TensorDesc) (tensor *Tensor, err error) {
	var c call
	defer c.release()
	rawDesc := desc.toC(&c, "desc")
	var rawTensor *C.attn_tensor
	if c.ok() {
		c.status = C.attn_tensor_create(rawDesc, &rawTensor, &c.failure)
	}
	if err = c.err(); err == nil {
		tensor = &Tensor{raw: rawTensor}
		tensor.life.open(func() { C.attn_tensor_destroy(rawTensor) })
	}
	return
}

// Set (attn_tensor_set) points a borrowing tensor at other memory, without allocating.
func (tensor *Tensor) Set(desc *TensorDesc) error {
	var c call
	defer c.release()
	rawTensor := tensor.toC(&c, exclusive, "tensor", "")
	rawDesc := desc.toC(&c, "desc")
	if c.ok() {
		c.status = C.attn_tensor_set(rawTensor, rawDesc, &c.failure)
	}
	return c.err()
}

// Describe (attn_tensor_describe) reads a tensor's description back, with its strides spelled
// out.
func (tensor *Tensor) Describe() (desc TensorDesc, err error) {
	var c call
	defer c.release()
	rawTensor := tensor.toC(&c, shared, "tensor", "")
	rawDesc := C.attn_tensor_desc{struct_size: C.sizeof_attn_tensor_desc}
	if c.ok() {
		c.status = C.attn_tensor_describe(rawTensor, &rawDesc, &c.failure)
	}
	if err = c.err(); err == nil {
		desc = goTensorDesc(&rawDesc)
	}
	return
}

// Query (attn_query) says whether a target can run a config, and how. It needs no GPU. A no is
// [Unsupported], with the reason in error. Thread-safe.
func Query(target *Target, config *Config) (support Support, err error) {
	var c call
	defer c.release()
	rawTarget := target.toC(&c, "target")
	rawConfig := config.toC(&c, "config")
	rawSupport := C.attn_support{struct_size: C.sizeof_attn_support}
	if c.ok() {
		c.status = C.attn_query(rawTarget, rawConfig, &rawSupport, &c.failure)
	}
	if err = c.err(); err == nil {
		support = goSupport(&rawSupport)
	}
	return
}

// VariantCount (attn_variant_count) counts the attention kernels that this build holds for a
// target. Thread-safe.
func VariantCount(target *Target) (count int32, err error) {
	var c call
	defer c.release()
	rawTarget := target.toC(&c, "target")
	var rawCount C.int32_t
	if c.ok() {
		c.status = C.attn_variant_count(rawTarget, &rawCount, &c.failure)
	}
	if err = c.err(); err == nil {
		count = int32(rawCount)
	}
	return
}

// VariantDescribe (attn_variant_describe) describes one of them. Thread-safe.
func VariantDescribe(target *Target, index int32) (variant Variant, err error) {
	var c call
	defer c.release()
	rawTarget := target.toC(&c, "target")
	rawVariant := C.attn_variant{struct_size: C.sizeof_attn_variant}
	if c.ok() {
		c.status = C.attn_variant_describe(rawTarget, C.int32_t(index), &rawVariant, &c.failure)
	}
	if err = c.err(); err == nil {
		variant = goVariant(&rawVariant)
	}
	return
}

// NewPlan (attn_plan_create) creates a plan, which the caller owns: allocates its memory and
// loads its kernels. Neither this nor [Plan.Close] disturbs a capture under way. Thread-safe.
func (ctx *Context) NewPlan(config *Config) (plan *Plan, err error) {
	var c call
	defer c.release()
	rawContext := ctx.toC(&c, shared, "ctx", "")
	rawConfig := config.toC(&c, "config")
	var rawPlan *C.attn_plan
	if c.ok() {
		c.status = C.attn_plan_create(rawContext, rawConfig, &rawPlan, &c.failure)
	}
	if err = c.err(); err == nil {
		plan = &Plan{raw: rawPlan}
		plan.life.open(func() { C.attn_plan_destroy(rawPlan) })
	}
	return
}

// Schedule (attn_plan_schedule) divides a step's work among the device's workers, on the
// device. It copies the lengths, so their tensors may change afterwards. It may be inside the
// graph that holds the runs, or outside it. Capturable.
func (plan *Plan) Schedule(batch *Batch, stream *Stream) error {
	var c call
	defer c.release()
	rawPlan := plan.toC(&c, exclusive, "plan", "")
	rawBatch := batch.toC(&c, "batch")
	rawStream := stream.toC(&c, shared, "stream", "")
	if c.ok() {
		c.status = C.attn_plan_schedule(rawPlan, rawBatch, rawStream, &c.failure)
	}
	return c.err()
}

// Run (attn_plan_run) computes one layer's attention for the scheduled batch. Capturable.
func (plan *Plan) Run(cache *Cache, args *Args, stream *Stream) error {
	var c call
	defer c.release()
	rawPlan := plan.toC(&c, exclusive, "plan", "")
	rawCache := cache.toC(&c, "cache")
	rawArgs := args.toC(&c, "args")
	rawStream := stream.toC(&c, shared, "stream", "")
	if c.ok() {
		c.status = C.attn_plan_run(rawPlan, rawCache, rawArgs, rawStream, &c.failure)
	}
	return c.err()
}

// Inspect (attn_plan_inspect) checks arguments as [Plan.Run] does, and tells which kernel they
// would get. Runs nothing.
func (plan *Plan) Inspect(cache *Cache, args *Args) (support Support, err error) {
	var c call
	defer c.release()
	rawPlan := plan.toC(&c, exclusive, "plan", "")
	rawCache := cache.toC(&c, "cache")
	rawArgs := args.toC(&c, "args")
	rawSupport := C.attn_support{struct_size: C.sizeof_attn_support}
	if c.ok() {
		c.status = C.attn_plan_inspect(rawPlan, rawCache, rawArgs, &rawSupport, &c.failure)
	}
	if err = c.err(); err == nil {
		support = goSupport(&rawSupport)
	}
	return
}

// Check (attn_plan_status) returns and clears the first fault that the plan's kernels have
// found. It never blocks, so it knows only of work that has already run. Thread-safe.
func (plan *Plan) Check() error {
	var c call
	defer c.release()
	rawPlan := plan.toC(&c, unguarded, "plan", "")
	if c.ok() {
		c.status = C.attn_plan_status(rawPlan, &c.failure)
	}
	return c.err()
}

// Slots (attn_plan_slots) finds the scheduled tokens' places. cache may be nil if slots are not
// wanted. Capturable.
func (plan *Plan) Slots(cache *Cache, slots *PlanSlotsArgs, stream *Stream) error {
	var c call
	defer c.release()
	rawPlan := plan.toC(&c, exclusive, "plan", "")
	rawCache := cache.toC(&c, "cache")
	rawSlots := slots.toC(&c, "slots")
	rawStream := stream.toC(&c, shared, "stream", "")
	if c.ok() {
		c.status = C.attn_plan_slots(rawPlan, rawCache, rawSlots, rawStream, &c.failure)
	}
	return c.err()
}

// CacheSlots (attn_cache_slots) finds the slots of any keys, with no plan. One that the cache
// does not list is a fault, and gets -1. A ragged cache needs its Starts.
func (ctx *Context) CacheSlots(cache *Cache, places *CacheSlotsArgs, stream *Stream) error {
	var c call
	defer c.release()
	rawContext := ctx.toC(&c, shared, "ctx", "")
	rawCache := cache.toC(&c, "cache")
	rawPlaces := places.toC(&c, "places")
	rawStream := stream.toC(&c, shared, "stream", "")
	if c.ok() {
		c.status = C.attn_cache_slots(rawContext, rawCache, rawPlaces, rawStream, &c.failure)
	}
	return c.err()
}

// KVWrite (attn_kv_write) stores new keys and values. It divides them by the cache's scales and
// rounds to nearest even, saturating in 8- and 4-bit formats; input that already has such a
// type is copied as it is. The cache's Pages, Starts, Ends and Rows are not needed.
//
// A NaN stays NaN. The integer formats have no code for it, so its row's scale by token becomes
// NaN; in a cache without such scales it is [FaultNaN].
//
// Scales and zeros by token are outputs here: each row gets those that span its values. Those
// of input that is copied as codes are left to the caller. So are scales by group: each is the
// least of its type at which no code saturates, or NaN if the group has one. ggml's blocks
// follow ggml's rules. A cache with a tail of its own type takes no input as codes.
//
// KMin and KMax are computed anew for each page written to, over its slots up to the last one
// written, and rounded outwards. For that, a page's tokens must be neighbours in Slots, in
// ascending order, as [Plan.Slots] gives them.
func (ctx *Context) KVWrite(cache *Cache, write *KVWriteArgs, stream *Stream) error {
	var c call
	defer c.release()
	rawContext := ctx.toC(&c, shared, "ctx", "")
	rawCache := cache.toC(&c, "cache")
	rawWrite := write.toC(&c, "write")
	rawStream := stream.toC(&c, shared, "stream", "")
	if c.ok() {
		c.status = C.attn_kv_write(rawContext, rawCache, rawWrite, rawStream, &c.failure)
	}
	return c.err()
}

// KVCopy (attn_kv_copy) copies slots or pages, bit for bit, within a cache or between two of
// the same types, with their tails, and scales and zeros by token or group. Caches with KMin
// and KMax are copied by whole pages alone. A page or slot outside its pool is [FaultSlot].
func (ctx *Context) KVCopy(from *Cache, to *Cache, copy *KVCopyArgs, stream *Stream) error {
	var c call
	defer c.release()
	rawContext := ctx.toC(&c, shared, "ctx", "")
	rawFrom := from.toC(&c, "from")
	rawTo := to.toC(&c, "to")
	rawCopy := copy.toC(&c, "copy")
	rawStream := stream.toC(&c, shared, "stream", "")
	if c.ok() {
		c.status = C.attn_kv_copy(rawContext, rawFrom, rawTo, rawCopy, rawStream, &c.failure)
	}
	return c.err()
}

// Merge (attn_merge) merges states, in order. Outputs are f32, f16 or bf16, in any mix.
func (ctx *Context) Merge(states *MergeArgs, stream *Stream) error {
	var c call
	defer c.release()
	rawContext := ctx.toC(&c, shared, "ctx", "")
	rawStates := states.toC(&c, "states")
	rawStream := stream.toC(&c, shared, "stream", "")
	if c.ok() {
		c.status = C.attn_merge(rawContext, rawStates, rawStream, &c.failure)
	}
	return c.err()
}

// BatchAdvance (attn_batch_advance) turns a batch into its next decode step, with no trip to
// the host. Each request drops its rejected tokens, then gains QLen new ones, or as many as its
// limit allows. A request of length 0 is padding and gains none; nor does one whose numbers are
// bad, which is [FaultKVLen].
func (ctx *Context) BatchAdvance(advance *BatchAdvanceArgs, stream *Stream) error {
	var c call
	defer c.release()
	rawContext := ctx.toC(&c, shared, "ctx", "")
	rawAdvance := advance.toC(&c, "advance")
	rawStream := stream.toC(&c, shared, "stream", "")
	if c.ok() {
		c.status = C.attn_batch_advance(rawContext, rawAdvance, rawStream, &c.failure)
	}
	return c.err()
}

// MaskPack (attn_mask_pack) packs a mask into bits. Each segment starts on a byte, and its last
// byte is filled with 0. One that does not fit Cells or Out is [FaultSegment].
func (ctx *Context) MaskPack(packing *MaskPackArgs, stream *Stream) error {
	var c call
	defer c.release()
	rawContext := ctx.toC(&c, shared, "ctx", "")
	rawPacking := packing.toC(&c, "packing")
	rawStream := stream.toC(&c, shared, "stream", "")
	if c.ok() {
		c.status = C.attn_mask_pack(rawContext, rawPacking, rawStream, &c.failure)
	}
	return c.err()
}

// PagesSelect (attn_pages_select) selects the pages that may matter most to each query, as
// Quest does. A page's score is the sum over channels of max(q * KMin, q * KMax), and for a KV
// head the highest among its query heads. It takes the newest page and the best of the others,
// the earlier of equals, and lists them in ascending order. The cache is a table or CSR. A
// request that it lacks, or a position past Scores, is [FaultIndex], and selects nothing.
func (ctx *Context) PagesSelect(cache *Cache, selection *PagesSelectArgs, stream *Stream) error {
	var c call
	defer c.release()
	rawContext := ctx.toC(&c, shared, "ctx", "")
	rawCache := cache.toC(&c, "cache")
	rawSelection := selection.toC(&c, "selection")
	rawStream := stream.toC(&c, shared, "stream", "")
	if c.ok() {
		c.status = C.attn_pages_select(rawContext, rawCache, rawSelection, rawStream, &c.failure)
	}
	return c.err()
}

// TopK (attn_top_k) finds the k highest scores of each row, exactly, and lists them by
// ascending column. Of equals it takes the earlier, and -0 equals 0. NaN ranks below -inf. A
// row with fewer than k candidates lists them all, and then index -1 with value -inf. An index
// that Pages has no entry for, or a negative entry, is [FaultTable], and gives -1.
func (ctx *Context) TopK(ranking *TopKArgs, stream *Stream) error {
	var c call
	defer c.release()
	rawContext := ctx.toC(&c, shared, "ctx", "")
	rawRanking := ranking.toC(&c, "ranking")
	rawStream := stream.toC(&c, shared, "stream", "")
	if c.ok() {
		c.status = C.attn_top_k(rawContext, rawRanking, rawStream, &c.failure)
	}
	return c.err()
}

// Index (attn_index) scores each query's keys as a learned indexer does, and selects the best.
// The cache has one head of f32, f16, bf16 or e4m3, in any layout, with any scales but those by
// group, and no zeros or tail. It needs no V. A request's results depend on its own data, the
// kind of device, and the tensors' types and alignment alone. Rows past the last offset select
// nothing.
//
// An offset that is out of range or below an earlier one is [FaultQOffsets], a length that is
// negative or past MaxKVLen is [FaultKVLen], and keys that the cache does not list are
// [FaultTable]. The requests concerned select nothing, and their scores are not written. A page
// outside the pool is [FaultPageID]: its keys score NaN, and their slots are -1.
func (ctx *Context) Index(cache *Cache, indexing *IndexArgs, stream *Stream) error {
	var c call
	defer c.release()
	rawContext := ctx.toC(&c, shared, "ctx", "")
	rawCache := cache.toC(&c, "cache")
	rawIndexing := indexing.toC(&c, "indexing")
	rawStream := stream.toC(&c, shared, "stream", "")
	if c.ok() {
		c.status = C.attn_index(rawContext, rawCache, rawIndexing, rawStream, &c.failure)
	}
	return c.err()
}

// IndexQuery (attn_index_query): [Query] for [Context.Index]. It gives the tier and the kernel
// that score aligned tensors, and ScratchBytes, which is the same for every target and always
// below 256 MiB. Thread-safe.
func IndexQuery(target *Target, config *IndexConfig) (support Support, err error) {
	var c call
	defer c.release()
	rawTarget := target.toC(&c, "target")
	rawConfig := config.toC(&c, "config")
	rawSupport := C.attn_support{struct_size: C.sizeof_attn_support}
	if c.ok() {
		c.status = C.attn_index_query(rawTarget, rawConfig, &rawSupport, &c.failure)
	}
	if err = c.err(); err == nil {
		support = goSupport(&rawSupport)
	}
	return
}

// Compress (attn_compress) pools each group of Ratio tokens into one entry, as DeepSeek V4
// does: for each channel, the sum over the group of softmax(gate + bias) * x. With
// [CompressOverlap], one softmax spans the last dim channels of the group and the first dim
// channels of the group before, if there is one. Rows of padding, and rows past the last
// offset, complete no entry. Bias and Out may each have any of the three types.
//
// Bad offsets are [FaultQOffsets], a length below its request's tokens is [FaultKVLen], and a
// slot outside the pool is [FaultSlot]. All rows in the first case, and otherwise the
// request's, get NaN and entry -1, and their state is not written.
func (ctx *Context) Compress(compression *CompressArgs, stream *Stream) error {
	var c call
	defer c.release()
	rawContext := ctx.toC(&c, shared, "ctx", "")
	rawCompression := compression.toC(&c, "compression")
	rawStream := stream.toC(&c, shared, "stream", "")
	if c.ok() {
		c.status = C.attn_compress(rawContext, rawCompression, rawStream, &c.failure)
	}
	return c.err()
}

// RoPE (attn_rope): Rotary position embedding, after an optional RMSNorm of each head. Angles
// keep their accuracy at any position.
func (ctx *Context) RoPE(rotation *RoPEArgs, stream *Stream) error {
	var c call
	defer c.release()
	rawContext := ctx.toC(&c, shared, "ctx", "")
	rawRotation := rotation.toC(&c, "rotation")
	rawStream := stream.toC(&c, shared, "stream", "")
	if c.ok() {
		c.status = C.attn_rope(rawContext, rawRotation, rawStream, &c.failure)
	}
	return c.err()
}

// RoPEWrite (attn_rope_write): [Context.RoPE] and [Context.KVWrite] in one pass: norms and
// rotates RoPEArgs.Q, if given, and KVWriteArgs.K on its way to the cache. RoPEArgs.K and KOut
// must be nil, and the new rows stay as they are.
func (ctx *Context) RoPEWrite(cache *Cache, rotation *RoPEArgs, write *KVWriteArgs, stream *Stream) error {
	var c call
	defer c.release()
	rawContext := ctx.toC(&c, shared, "ctx", "")
	rawCache := cache.toC(&c, "cache")
	rawRotation := rotation.toC(&c, "rotation")
	rawWrite := write.toC(&c, "write")
	rawStream := stream.toC(&c, shared, "stream", "")
	if c.ok() {
		c.status = C.attn_rope_write(rawContext, rawCache, rawRotation, rawWrite, rawStream, &c.failure)
	}
	return c.err()
}

// RMSNorm (attn_rms_norm): out = x / sqrt(mean(x^2) + epsilon) * weight.
func (ctx *Context) RMSNorm(norm *RMSNormArgs, stream *Stream) error {
	var c call
	defer c.release()
	rawContext := ctx.toC(&c, shared, "ctx", "")
	rawNorm := norm.toC(&c, "norm")
	rawStream := stream.toC(&c, shared, "stream", "")
	if c.ok() {
		c.status = C.attn_rms_norm(rawContext, rawNorm, rawStream, &c.failure)
	}
	return c.err()
}

// Gate (attn_gate): out = activation(gate) * up.
func (ctx *Context) Gate(gating *GateArgs, stream *Stream) error {
	var c call
	defer c.release()
	rawContext := ctx.toC(&c, shared, "ctx", "")
	rawGating := gating.toC(&c, "gating")
	rawStream := stream.toC(&c, shared, "stream", "")
	if c.ok() {
		c.status = C.attn_gate(rawContext, rawGating, rawStream, &c.failure)
	}
	return c.err()
}

// Gather (attn_gather): out[i] = table[ids[i]], as for an embedding. An id of -1 gives zeros.
// So does any other outside the table, which is [FaultIndex].
func (ctx *Context) Gather(gather *GatherArgs, stream *Stream) error {
	var c call
	defer c.release()
	rawContext := ctx.toC(&c, shared, "ctx", "")
	rawGather := gather.toC(&c, "gather")
	rawStream := stream.toC(&c, shared, "stream", "")
	if c.ok() {
		c.status = C.attn_gather(rawContext, rawGather, rawStream, &c.failure)
	}
	return c.err()
}

// SegmentMatmul (attn_segment_matmul): out += scale * x.W, where each segment of rows has its
// own W: the shrink and the expand of LoRA for many tenants. Rows in no segment are left alone.
// Bad offsets are [FaultSegment], and a bad adapter is [FaultIndex].
func (ctx *Context) SegmentMatmul(matmul *SegmentMatmulArgs, stream *Stream) error {
	var c call
	defer c.release()
	rawContext := ctx.toC(&c, shared, "ctx", "")
	rawMatmul := matmul.toC(&c, "matmul")
	rawStream := stream.toC(&c, shared, "stream", "")
	if c.ok() {
		c.status = C.attn_segment_matmul(rawContext, rawMatmul, rawStream, &c.failure)
	}
	return c.err()
}

// Sample (attn_sample) draws a token for each request, without sorting. A row outside Logits,
// or a setting in a tensor that would be refused by value, is [FaultIndex], and gives token -1.
func (ctx *Context) Sample(sampling *SampleArgs, stream *Stream) error {
	var c call
	defer c.release()
	rawContext := ctx.toC(&c, shared, "ctx", "")
	rawSampling := sampling.toC(&c, "sampling")
	rawStream := stream.toC(&c, shared, "stream", "")
	if c.ok() {
		c.status = C.attn_sample(rawContext, rawSampling, rawStream, &c.failure)
	}
	return c.err()
}

// ChainVerify (attn_chain_verify) verifies a chain of speculative tokens by rejection sampling,
// so that the tokens written follow the target's distribution. A draft of -1 ends its chain. So
// does any other outside the vocabulary, which is [FaultIndex].
func (ctx *Context) ChainVerify(chain *ChainVerifyArgs, stream *Stream) error {
	var c call
	defer c.release()
	rawContext := ctx.toC(&c, shared, "ctx", "")
	rawChain := chain.toC(&c, "chain")
	rawStream := stream.toC(&c, shared, "stream", "")
	if c.ok() {
		c.status = C.attn_chain_verify(rawContext, rawChain, rawStream, &c.failure)
	}
	return c.err()
}

// CausalConv (attn_causal_conv): A depthwise causal convolution: out[t] = bias + the sum over i
// of weight[:, i] * x[t - (width - 1) + i], where the inputs before a request's first come from
// its state. A request's bits do not depend on the other requests, or on how its tokens are
// divided among steps.
func (ctx *Context) CausalConv(batch *StateBatch, convolution *CausalConvArgs, stream *Stream) error {
	var c call
	defer c.release()
	rawContext := ctx.toC(&c, shared, "ctx", "")
	rawBatch := batch.toC(&c, "batch")
	rawConvolution := convolution.toC(&c, "convolution")
	rawStream := stream.toC(&c, shared, "stream", "")
	if c.ok() {
		c.status = C.attn_causal_conv(rawContext, rawBatch, rawConvolution, rawStream, &c.failure)
	}
	return c.err()
}

// Recur (attn_recur) runs each request's tokens through a recurrent layer. The state is fp32
// throughout a call, and is rounded only where it is stored.
//
// On a GPU, a long request with 16-bit data may go by chunks on tensor cores, whose operands,
// the state among them, are rounded to the data's type. With f16 the state must then stay in
// f16's range, and a NaN may reach its request's earlier rows.
func (ctx *Context) Recur(batch *StateBatch, recurrence *RecurArgs, stream *Stream) error {
	var c call
	defer c.release()
	rawContext := ctx.toC(&c, shared, "ctx", "")
	rawBatch := batch.toC(&c, "batch")
	rawRecurrence := recurrence.toC(&c, "recurrence")
	rawStream := stream.toC(&c, shared, "stream", "")
	if c.ok() {
		c.status = C.attn_recur(rawContext, rawBatch, rawRecurrence, rawStream, &c.failure)
	}
	return c.err()
}

// RecurQuery (attn_recur_query): [Query] for [Context.Recur]. It gives the tier and the kernel
// of a long request, where [TierPlain] goes token by token. Both sizes are 0. Thread-safe.
func RecurQuery(target *Target, config *RecurConfig) (support Support, err error) {
	var c call
	defer c.release()
	rawTarget := target.toC(&c, "target")
	rawConfig := config.toC(&c, "config")
	rawSupport := C.attn_support{struct_size: C.sizeof_attn_support}
	if c.ok() {
		c.status = C.attn_recur_query(rawTarget, rawConfig, &rawSupport, &c.failure)
	}
	if err = c.err(); err == nil {
		support = goSupport(&rawSupport)
	}
	return
}

// TensorAlloc (attn_tensor_alloc) creates a packed tensor that owns new, uninitialised memory
// on the context's device. It reads dtype, rank and shape; the address and strides must be 0.
func (ctx *Context) TensorAlloc(desc *TensorDesc) (tensor *Tensor, err error) {
	var c call
	defer c.release()
	rawContext := ctx.toC(&c, shared, "ctx", "")
	rawDesc := desc.toC(&c, "desc")
	var rawTensor *C.attn_tensor
	if c.ok() {
		c.status = C.attn_tensor_alloc(rawContext, rawDesc, &rawTensor, &c.failure)
	}
	if err = c.err(); err == nil {
		tensor = &Tensor{raw: rawTensor}
		tensor.life.open(func() { C.attn_tensor_destroy(rawTensor) })
	}
	return
}

// TensorCopy (attn_tensor_copy) copies between packed tensors of one type and element count,
// each on the CPU or on the context's device. Synchronise the stream before reading a copy on
// the host.
func (ctx *Context) TensorCopy(from *Tensor, to *Tensor, stream *Stream) error {
	var c call
	defer c.release()
	rawContext := ctx.toC(&c, shared, "ctx", "")
	rawFrom := from.toC(&c, shared, "from", "")
	rawTo := to.toC(&c, shared, "to", "")
	rawStream := stream.toC(&c, shared, "stream", "")
	if c.ok() {
		c.status = C.attn_tensor_copy(rawContext, rawFrom, rawTo, rawStream, &c.failure)
	}
	return c.err()
}

// NewStream (attn_stream_create) creates a stream that does not synchronise with the default
// one. On the CPU it gives 0.
func (ctx *Context) NewStream() (stream *Stream, err error) {
	var c call
	defer c.release()
	rawContext := ctx.toC(&c, shared, "ctx", "")
	var rawStream C.attn_stream
	if c.ok() {
		c.status = C.attn_stream_create(rawContext, &rawStream, &c.failure)
	}
	if err = c.err(); err == nil {
		stream = &Stream{raw: rawStream}
		stream.life.open(func() { C.attn_stream_destroy(rawContext, rawStream) })
		stream.life.keep(&ctx.life)
	}
	return
}

// StreamSync (attn_stream_sync) waits until all work queued on the stream is done.
func (ctx *Context) StreamSync(stream *Stream) error {
	var c call
	defer c.release()
	rawContext := ctx.toC(&c, shared, "ctx", "")
	rawStream := stream.toC(&c, shared, "stream", "")
	if c.ok() {
		c.status = C.attn_stream_sync(rawContext, rawStream, &c.failure)
	}
	return c.err()
}

// GraphBegin (attn_graph_begin) starts to record the stream's work instead of running it. The
// CPU has no graphs.
func (ctx *Context) GraphBegin(stream *Stream) error {
	var c call
	defer c.release()
	rawContext := ctx.toC(&c, shared, "ctx", "")
	rawStream := stream.toC(&c, shared, "stream", "")
	if c.ok() {
		c.status = C.attn_graph_begin(rawContext, rawStream, &c.failure)
	}
	return c.err()
}

// GraphEnd (attn_graph_end) stops recording and gives the graph, which the caller owns.
func (ctx *Context) GraphEnd(stream *Stream) (graph *Graph, err error) {
	var c call
	defer c.release()
	rawContext := ctx.toC(&c, shared, "ctx", "")
	rawStream := stream.toC(&c, shared, "stream", "")
	var rawGraph *C.attn_graph
	if c.ok() {
		c.status = C.attn_graph_end(rawContext, rawStream, &rawGraph, &c.failure)
	}
	if err = c.err(); err == nil {
		graph = &Graph{raw: rawGraph}
		graph.life.open(func() { C.attn_graph_destroy(rawGraph) })
	}
	return
}

// Launch (attn_graph_launch) queues one replay.
func (graph *Graph) Launch(stream *Stream) error {
	var c call
	defer c.release()
	rawGraph := graph.toC(&c, exclusive, "graph", "")
	rawStream := stream.toC(&c, shared, "stream", "")
	if c.ok() {
		c.status = C.attn_graph_launch(rawGraph, rawStream, &c.failure)
	}
	return c.err()
}

// Code generated from abi/attn.h by ./dev abi. DO NOT EDIT.

package attn

// #include <attn.h>
import "C"

// Error is attn_error.
type Error struct {
	Status Status
	Fault  Fault
	// exact up to [MaxTokens]; a larger one may saturate
	Index int64
	// exact if it fits 32 bits; a larger one may saturate
	Value int64
	// names the argument and the reason
	Message string
}

func goError(raw *C.attn_error) Error {
	return Error{
		Status:  Status(raw.status),
		Fault:   Fault(raw.fault),
		Index:   int64(raw.index),
		Value:   int64(raw.value),
		Message: C.GoString(&raw.message[0]),
	}
}

// Target (attn_target): All that the choice of kernels depends on. It need not describe a
// device that is present.
type Target struct {
	Arch Arch
	// SMs, or CPU threads; 0 is a large part of that architecture
	Workers int32
}

func (s *Target) toC(c *call, name string) *C.attn_target {
	if s == nil {
		return nil
	}
	return &C.attn_target{
		struct_size: C.sizeof_attn_target,
		arch:        C.attn_arch(s.Arch),
		workers:     C.int32_t(s.Workers),
	}
}

func goTarget(raw *C.attn_target) Target {
	return Target{
		Arch:    Arch(raw.arch),
		Workers: int32(raw.workers),
	}
}

// DeviceInfo is attn_device_info.
type DeviceInfo struct {
	Arch Arch
	// SMs, or the CPU threads that this process may use
	Workers int32
	// the driver's CUDA version as 1000 * major + 10 * minor; CPU: 0
	DriverVersion int32
	MemoryBytes   uint64
	Name          string
}

func goDeviceInfo(raw *C.attn_device_info) DeviceInfo {
	return DeviceInfo{
		Arch:          Arch(raw.arch),
		Workers:       int32(raw.workers),
		DriverVersion: int32(raw.driver_version),
		MemoryBytes:   uint64(raw.memory_bytes),
		Name:          C.GoString(&raw.name[0]),
	}
}

// ContextOptions is attn_ctx_options.
type ContextOptions struct {
	Flags  ContextFlags
	Device Device
	// the CUDA ordinal
	DeviceIndex int32
	// the most CPU threads or SMs that attention may use; 0 is all
	Workers int32
	// act as this older GPU, in a build that has its kernels for this one
	ArchCap Arch
}

func (s *ContextOptions) toC(c *call, name string) *C.attn_ctx_options {
	if s == nil {
		return nil
	}
	return &C.attn_ctx_options{
		struct_size:  C.sizeof_attn_ctx_options,
		flags:        C.uint32_t(s.Flags),
		device:       C.attn_device(s.Device),
		device_index: C.int32_t(s.DeviceIndex),
		workers:      C.int32_t(s.Workers),
		arch_cap:     C.attn_arch(s.ArchCap),
	}
}

// TensorDesc is attn_tensor_desc.
type TensorDesc struct {
	DType       DType
	Device      Device
	DeviceIndex int32
	// of element [0, ..., 0], aligned to the element; may be 0 if empty
	Address uint64
	Shape   []int
	// in elements, none negative; nil means packed row-major
	Strides []int
}

func (s *TensorDesc) toC(c *call, name string) *C.attn_tensor_desc {
	if s == nil {
		return nil
	}
	return &C.attn_tensor_desc{
		struct_size:  C.sizeof_attn_tensor_desc,
		dtype:        C.attn_dtype(s.DType),
		device:       C.attn_device(s.Device),
		device_index: C.int32_t(s.DeviceIndex),
		rank:         C.int32_t(len(s.Shape)),
		address:      C.uint64_t(s.Address),
		shape:        c.axes(s.Shape, len(s.Shape), name, ".shape"),
		strides:      c.strides(s, name),
	}
}

func goTensorDesc(raw *C.attn_tensor_desc) TensorDesc {
	return TensorDesc{
		DType:       DType(raw.dtype),
		Device:      Device(raw.device),
		DeviceIndex: int32(raw.device_index),
		Address:     uint64(raw.address),
		Shape:       goAxes(raw.shape[:raw.rank]),
		Strides:     goAxes(raw.strides[:raw.rank]),
	}
}

// Config (attn_config): One kind of layer, and the capacities of its batches. KV length needs
// no capacity.
type Config struct {
	Flags  PlanFlags
	Inputs InputFlags
	QHeads int32
	// divides QHeads; 0 is QHeads
	KVHeads int32
	// channels of a query or key
	QKDim int32
	// 0 is QKDim
	VDim int32
	// must be given
	QDType DType
	// 0 is QDType
	KDType DType
	// 0 is KDType
	VDType DType
	// 0 is QDType, or bf16 if that has 8 bits. Since 1.1 it may be fp8, which saturates: bring the
	// output into its range with Args.OutScale or the cache's VScales.
	OutDType DType
	// any size; 0 for a ragged or padded cache
	PageSize    int32
	MaxRequests int32
	// queries in one batch
	MaxTokens int32
	// of one request; 0 is MaxTokens, and 1 makes a decode-only plan
	MaxQLen int32
	// refuse a plan, or a run, that would get a slower tier
	MinTier Tier
	// j > p - window, so the query counts itself; 0 is no limit
	Window int32
	// j < p + WindowRight; 0 is no limit
	WindowRight int32
	// j / chunk == p / chunk; 0 is no limit
	Chunk int32
	// leading keys that Window and the start of a chunk do not hide
	KeepFirst int32
	// if above 0, every run brings Args.SelectedPages of this width
	PageBudget int32
	// The rest since 1.1. of Cache.KTail and VTail, if their own; 0 is KDType
	TailDType DType
	// If above 0, the cache may have a scale for each group of this many channels, which is a power
	// of two from 16 up.
	ScaleGroup int32
	// The keys in each entry of Args.SelectedPages: 1 selects single tokens, and 0 is PageSize. It
	// need not divide PageSize, and suits every layout.
	SelectionSize int32
}

func (s *Config) toC(c *call, name string) *C.attn_config {
	if s == nil {
		return nil
	}
	return &C.attn_config{
		struct_size:    C.sizeof_attn_config,
		flags:          C.uint32_t(s.impliedFlags()),
		inputs:         C.uint32_t(s.Inputs),
		q_heads:        C.int32_t(s.QHeads),
		kv_heads:       C.int32_t(s.KVHeads),
		qk_dim:         C.int32_t(s.QKDim),
		v_dim:          C.int32_t(s.VDim),
		q_dtype:        C.attn_dtype(s.QDType),
		k_dtype:        C.attn_dtype(s.KDType),
		v_dtype:        C.attn_dtype(s.VDType),
		out_dtype:      C.attn_dtype(s.OutDType),
		page_size:      C.int32_t(s.PageSize),
		max_requests:   C.int32_t(s.MaxRequests),
		max_tokens:     C.int32_t(s.MaxTokens),
		max_q_len:      C.int32_t(s.MaxQLen),
		min_tier:       C.attn_tier(s.MinTier),
		window:         C.int32_t(s.Window),
		window_right:   C.int32_t(s.WindowRight),
		chunk:          C.int32_t(s.Chunk),
		keep_first:     C.int32_t(s.KeepFirst),
		page_budget:    C.int32_t(s.PageBudget),
		tail_dtype:     C.attn_dtype(s.TailDType),
		scale_group:    C.int32_t(s.ScaleGroup),
		selection_size: C.int32_t(s.SelectionSize),
	}
}

// Support is attn_support.
type Support struct {
	Tier Tier
	// device memory for the schedule
	StateBytes uint64
	// device memory for partial results
	ScratchBytes uint64
	// the attention kernel's name, as a profiler shows it
	Kernel string
}

func goSupport(raw *C.attn_support) Support {
	return Support{
		Tier:         Tier(raw.tier),
		StateBytes:   uint64(raw.state_bytes),
		ScratchBytes: uint64(raw.scratch_bytes),
		Kernel:       C.GoString(&raw.kernel[0]),
	}
}

// Variant (attn_variant): One attention kernel of this build.
type Variant struct {
	Tier Tier
	// 0 if it takes any
	QDType DType
	// 0 if it takes any
	KVDType DType
	// the largest QKDim that it takes
	HeadDim int32
	// the largest MaxQLen * QHeads / KVHeads that it takes; 0 is any
	MaxRows int32
	Kernel  string
	// the largest that it takes. Since 1.1.
	VDim int32
}

func goVariant(raw *C.attn_variant) Variant {
	return Variant{
		Tier:    Tier(raw.tier),
		QDType:  DType(raw.q_dtype),
		KVDType: DType(raw.kv_dtype),
		HeadDim: int32(raw.head_dim),
		MaxRows: int32(raw.max_rows),
		Kernel:  C.GoString(&raw.kernel[0]),
		VDim:    int32(raw.v_dim),
	}
}

// Batch (attn_batch): The lengths of one step. Give the queries by QOffsets or QLen, and the
// keys by one of KVLens, KVOffsets and KVLen. Key counts include the step's new tokens. Any
// length may be 0, and a request may have more queries than keys.
type Batch struct {
	// n; 0 is as many as the tensors below describe
	Requests int32
	// of every request; n * QLen is at most MaxTokens
	QLen int32
	// of every request
	KVLen int32
	// [n + 1], ascending from 0: each request's first row of q
	QOffsets *Tensor
	// [n]
	KVLens *Tensor
	// [n + 1], ascending. It counts tokens, or with LastPageLen, pages.
	KVOffsets *Tensor
	// [n]: the tokens in each request's last page, 1 to PageSize; not read if it has no page.
	LastPageLen *Tensor
	// [1]: use only this many of the n, as read on the device
	LiveRequests *Tensor
	// [tokens]: each query's p. Key j stays at j, so the nodes of a tree, whose positions are their
	// depths, need [PlanTree], and a tail mask in place of [PlanCausal].
	Positions *Tensor
	// [tokens, 2]: keys [lo, hi) in place of the window, chunk and causality. Either end may lie
	// outside the request's keys. Config.KeepFirst adds back leading keys below hi.
	KeyRanges *Tensor
	// [groups, 3], in any order: first request, request count, and how many leading keys they
	// share. Two groups are disjoint, or one lies within the other and shares no fewer keys. A
	// group of no requests is padding. Every request still lists all its pages. The shared keys are
	// read once, through the first request's list, where that saves work and scratch allows;
	// results differ only by rounding. After [FaultPrefix], each request reads its own. A bad page
	// id among the shared keys of a first request spoils its whole group.
	Prefixes *Tensor
	Flags    BatchFlags
}

func (s *Batch) toC(c *call, name string) *C.attn_batch {
	if s == nil {
		return nil
	}
	return &C.attn_batch{
		struct_size:   C.sizeof_attn_batch,
		requests:      C.int32_t(s.Requests),
		q_len:         C.int32_t(s.QLen),
		kv_len:        C.int32_t(s.KVLen),
		q_offsets:     s.QOffsets.toC(c, shared, name, ".q_offsets"),
		kv_lens:       s.KVLens.toC(c, shared, name, ".kv_lens"),
		kv_offsets:    s.KVOffsets.toC(c, shared, name, ".kv_offsets"),
		last_page_len: s.LastPageLen.toC(c, shared, name, ".last_page_len"),
		live_requests: s.LiveRequests.toC(c, shared, name, ".live_requests"),
		positions:     s.Positions.toC(c, shared, name, ".positions"),
		key_ranges:    s.KeyRanges.toC(c, shared, name, ".key_ranges"),
		prefixes:      s.Prefixes.toC(c, shared, name, ".prefixes"),
		flags:         C.uint32_t(s.Flags),
	}
}

// Cache (attn_cache): One layer's keys and values, as they lie. K and V may overlap. Strides
// express NHD and HND pages, K and V interleaved on any axis, and all layers in one pool.
//
// A slot numbers a token's place: page * PageSize + offset, where a padded cache's rows count
// as pages and a ragged cache is one page.
type Cache struct {
	Layout Layout
	K      *Tensor
	V      *Tensor
	Pages  *Tensor
	// [n] or longer
	Starts *Tensor
	// [n] or longer, for a table or padded cache: r uses rows[r]
	Rows *Tensor
	// multiplies every key; 0 is 1
	KScale float32
	VScale float32
	// Scales in device memory: f32 [1] or [KVHeads]; or by token, f32, f16 or bf16, with k's shape
	// less its last axis and any strides. A key is KScale * (code * KScales - KZeros).
	//
	// Since 1.1, scales by group have k's rank and any strides, and their last axis counts the
	// groups of channels in k. They may be e4m3 or e8m0 too, and have no zeros. An e8m0 scale above
	// 2^64 may be read as NaN.
	KScales *Tensor
	VScales *Tensor
	// by token, beside scales by token of the same type
	KZeros *Tensor
	VZeros *Tensor
	// The last channels of each key, if K holds only the first. It has k's type and scales. Since
	// 1.1 it may instead be f32, f16 or bf16 beside a quantised K, as it must beside scales by
	// group. Then no scale applies to it, and k has no scales but those by token or group.
	KTail *Tensor
	// Optional, f32, f16 or bf16 [pool pages, KVHeads, dim]: bounds on each channel of a page's
	// keys, which [Context.KVWrite] keeps up and [Context.PagesSelect] reads.
	KMin *Tensor
	KMax *Tensor
	// Since 1.1. With Starts, [n] or longer; of an indptr, give all but the first entry. A key past
	// its request's end is [FaultTable]. If it is nil, nothing but the end of the list or pool
	// stops a request that outgrows its part from using the next request's.
	Ends *Tensor
	// since 1.1: as a KTail of its own type, for a quantised V
	VTail *Tensor
}

func (s *Cache) toC(c *call, name string) *C.attn_cache {
	if s == nil {
		return nil
	}
	return &C.attn_cache{
		struct_size: C.sizeof_attn_cache,
		layout:      C.attn_layout(s.Layout),
		k:           s.K.toC(c, shared, name, ".k"),
		v:           s.V.toC(c, shared, name, ".v"),
		pages:       s.Pages.toC(c, shared, name, ".pages"),
		starts:      s.Starts.toC(c, shared, name, ".starts"),
		rows:        s.Rows.toC(c, shared, name, ".rows"),
		k_scale:     C.float(s.KScale),
		v_scale:     C.float(s.VScale),
		k_scales:    s.KScales.toC(c, shared, name, ".k_scales"),
		v_scales:    s.VScales.toC(c, shared, name, ".v_scales"),
		k_zeros:     s.KZeros.toC(c, shared, name, ".k_zeros"),
		v_zeros:     s.VZeros.toC(c, shared, name, ".v_zeros"),
		k_tail:      s.KTail.toC(c, shared, name, ".k_tail"),
		k_min:       s.KMin.toC(c, shared, name, ".k_min"),
		k_max:       s.KMax.toC(c, shared, name, ".k_max"),
		ends:        s.Ends.toC(c, shared, name, ".ends"),
		v_tail:      s.VTail.toC(c, shared, name, ".v_tail"),
	}
}

// Args (attn_args): What differs by layer. q and out need rows for the batch's tokens, not for
// MaxTokens, so one plan can be captured at several sizes. Outputs must not overlap inputs.
type Args struct {
	Flags RunFlags
	// [tokens, QHeads, QKDim]
	Q *Tensor
	// [tokens, QHeads, VDim]
	Out *Tensor
	// optional, f32 [tokens, QHeads]: the log of the denominator
	LSE *Tensor
	// Optional, u8 [ScratchBytes or more] on a 16-byte boundary. Its contents never matter, so the
	// plans on one stream may share it.
	Scratch *Tensor
	// 0 is 1 / sqrt(QKDim)
	Scale float32
	// multiplies the output; 0 is 1
	OutScale float32
	// 0 is none
	SoftCap float32
	// [QHeads]: exp(sink) joins each row's denominator. f32, or since 1.1 f16 or bf16.
	Sinks *Tensor
	// f32 [QHeads]
	ALiBiSlopes *Tensor
	// Each request's row-major QLen x KVLen matrix (QLen x QLen with [PlanMaskTail]), one after
	// another. u8 [bytes] holds bits, least significant first, where 0 hides a key. f32, f16 or
	// bf16 [elements] or [QHeads, elements] holds a bias, where -inf hides a key.
	Mask *Tensor
	// [n] or longer: where each begins in mask; nil is all 0
	MaskOffsets *Tensor
	// the last channels of each query, if Q holds only the first
	QTail *Tensor
	// f32 [width / 2]: rotate the first Width channels of q by p * frequency, and those of key j,
	// which the cache holds unrotated, by j * frequency.
	RoPEFrequencies *Tensor
	// i32 [tokens, KVHeads, Config.PageBudget], with any strides: the places in its request's list
	// of pages that each query may see, all different, in any order. -1 is padding. With
	// Config.SelectionSize, entry e stands for the keys from e * SelectionSize on.
	SelectedPages *Tensor
	// f32 [1] or [QHeads]: multiplies each query; since 1.1
	QScales *Tensor
	// Since 1.2. Optional, [rows of q, KVHeads, dim]: each query's own key and value. The run first
	// stores them as [Plan.Slots] and [Context.KVWrite] would, under that call's rules for k and v,
	// and reports its faults to [Plan.Check]. No request may have a key in a slot that another
	// request of the batch writes. A spoiled request's rows may or may not be stored. It does not
	// go with [PlanSelectedSlots].
	NewK *Tensor
	NewV *Tensor
}

func (s *Args) toC(c *call, name string) *C.attn_args {
	if s == nil {
		return nil
	}
	return &C.attn_args{
		struct_size:      C.sizeof_attn_args,
		flags:            C.uint32_t(s.Flags),
		q:                s.Q.toC(c, shared, name, ".q"),
		out:              s.Out.toC(c, shared, name, ".out"),
		lse:              s.LSE.toC(c, shared, name, ".lse"),
		scratch:          s.Scratch.toC(c, shared, name, ".scratch"),
		scale:            C.float(s.Scale),
		out_scale:        C.float(s.OutScale),
		soft_cap:         C.float(s.SoftCap),
		sinks:            s.Sinks.toC(c, shared, name, ".sinks"),
		alibi_slopes:     s.ALiBiSlopes.toC(c, shared, name, ".alibi_slopes"),
		mask:             s.Mask.toC(c, shared, name, ".mask"),
		mask_offsets:     s.MaskOffsets.toC(c, shared, name, ".mask_offsets"),
		q_tail:           s.QTail.toC(c, shared, name, ".q_tail"),
		rope_frequencies: s.RoPEFrequencies.toC(c, shared, name, ".rope_frequencies"),
		selected_pages:   s.SelectedPages.toC(c, shared, name, ".selected_pages"),
		q_scales:         s.QScales.toC(c, shared, name, ".q_scales"),
		new_k:            s.NewK.toC(c, shared, name, ".new_k"),
		new_v:            s.NewV.toC(c, shared, name, ".new_v"),
	}
}

// PlanSlotsArgs (attn_plan_slots_args): Outputs of [Plan.Slots], each optional, each [tokens].
// Rows past the batch's last token get -1, as does the slot of a token whose position is
// negative.
type PlanSlotsArgs struct {
	// where each query's own key and value belong in the cache
	Slots *Tensor
	// each query's p
	Positions *Tensor
	// each query's request
	Requests *Tensor
}

func (s *PlanSlotsArgs) toC(c *call, name string) *C.attn_plan_slots_args {
	if s == nil {
		return nil
	}
	return &C.attn_plan_slots_args{
		struct_size: C.sizeof_attn_plan_slots_args,
		slots:       s.Slots.toC(c, shared, name, ".slots"),
		positions:   s.Positions.toC(c, shared, name, ".positions"),
		requests:    s.Requests.toC(c, shared, name, ".requests"),
	}
}

// CacheSlotsArgs is attn_cache_slots_args.
type CacheSlotsArgs struct {
	// [tokens]; -1 gives slot -1
	Requests *Tensor
	// [tokens]; so does one below 0
	Positions *Tensor
	// [tokens], written
	Slots *Tensor
}

func (s *CacheSlotsArgs) toC(c *call, name string) *C.attn_cache_slots_args {
	if s == nil {
		return nil
	}
	return &C.attn_cache_slots_args{
		struct_size: C.sizeof_attn_cache_slots_args,
		requests:    s.Requests.toC(c, shared, name, ".requests"),
		positions:   s.Positions.toC(c, shared, name, ".positions"),
		slots:       s.Slots.toC(c, shared, name, ".slots"),
	}
}

// KVWriteArgs is attn_kv_write_args.
type KVWriteArgs struct {
	// [tokens, KVHeads, dim]: f32, f16, bf16 or the cache's type
	K *Tensor
	// likewise; nil just if Cache.V is nil or lies within Cache.K
	V *Tensor
	// [tokens], all different; -1 skips a token
	Slots *Tensor
	// the last channels of each key, if K holds only the first
	KTail *Tensor
}

func (s *KVWriteArgs) toC(c *call, name string) *C.attn_kv_write_args {
	if s == nil {
		return nil
	}
	return &C.attn_kv_write_args{
		struct_size: C.sizeof_attn_kv_write_args,
		k:           s.K.toC(c, shared, name, ".k"),
		v:           s.V.toC(c, shared, name, ".v"),
		slots:       s.Slots.toC(c, shared, name, ".slots"),
		k_tail:      s.KTail.toC(c, shared, name, ".k_tail"),
	}
}

// KVCopyArgs is attn_kv_copy_args.
type KVCopyArgs struct {
	Flags KVCopyFlags
	// [count]; -1 on either side skips a pair
	Sources *Tensor
	// [count], all different, and none also a source in one pool
	Targets *Tensor
}

func (s *KVCopyArgs) toC(c *call, name string) *C.attn_kv_copy_args {
	if s == nil {
		return nil
	}
	return &C.attn_kv_copy_args{
		struct_size: C.sizeof_attn_kv_copy_args,
		flags:       C.uint32_t(s.Flags),
		sources:     s.Sources.toC(c, shared, name, ".sources"),
		targets:     s.Targets.toC(c, shared, name, ".targets"),
	}
}

// MergeArgs (attn_merge_args): A state is an output with its LSE. Merging the states of
// disjoint sets of keys gives the state of their union. A state whose LSE is -inf is neutral,
// whatever its output holds.
type MergeArgs struct {
	Flags MergeFlags
	// [tokens, heads, dim], or many: [states, tokens, heads, dim]
	A *Tensor
	// f32, a's shape less its last axis
	ALSE *Tensor
	// optional: one or many more
	B    *Tensor
	BLSE *Tensor
	// [tokens, heads, dim]; it may be one of the inputs
	Out *Tensor
	// optional; it may be one of the inputs
	LSE *Tensor
}

func (s *MergeArgs) toC(c *call, name string) *C.attn_merge_args {
	if s == nil {
		return nil
	}
	return &C.attn_merge_args{
		struct_size: C.sizeof_attn_merge_args,
		flags:       C.uint32_t(s.Flags),
		a:           s.A.toC(c, shared, name, ".a"),
		a_lse:       s.ALSE.toC(c, shared, name, ".a_lse"),
		b:           s.B.toC(c, shared, name, ".b"),
		b_lse:       s.BLSE.toC(c, shared, name, ".b_lse"),
		out:         s.Out.toC(c, shared, name, ".out"),
		lse:         s.LSE.toC(c, shared, name, ".lse"),
	}
}

// BatchAdvanceArgs is attn_batch_advance_args.
type BatchAdvanceArgs struct {
	// new tokens for each live request; 0 is 1
	QLen int32
	// [n], updated
	KVLens *Tensor
	// optional, [n + 1], written
	QOffsets *Tensor
	// optional, [n]: the length at which each request stops
	KVLimits *Tensor
	// optional, [n]: tokens of the last step to drop first
	Rejected *Tensor
	Flags    BatchAdvanceFlags
}

func (s *BatchAdvanceArgs) toC(c *call, name string) *C.attn_batch_advance_args {
	if s == nil {
		return nil
	}
	return &C.attn_batch_advance_args{
		struct_size: C.sizeof_attn_batch_advance_args,
		q_len:       C.int32_t(s.QLen),
		kv_lens:     s.KVLens.toC(c, shared, name, ".kv_lens"),
		q_offsets:   s.QOffsets.toC(c, shared, name, ".q_offsets"),
		kv_limits:   s.KVLimits.toC(c, shared, name, ".kv_limits"),
		rejected:    s.Rejected.toC(c, shared, name, ".rejected"),
		flags:       C.uint32_t(s.Flags),
	}
}

// MaskPackArgs is attn_mask_pack_args.
type MaskPackArgs struct {
	Flags MaskPackFlags
	// u8 [count], with any stride: not 0 gives a bit of 1
	Cells *Tensor
	// optional, [n + 1], ascending: segments of Cells
	Offsets *Tensor
	// u8 [bytes]
	Out *Tensor
	// with offsets, [n + 1], written: as Args.MaskOffsets
	OutOffsets *Tensor
}

func (s *MaskPackArgs) toC(c *call, name string) *C.attn_mask_pack_args {
	if s == nil {
		return nil
	}
	return &C.attn_mask_pack_args{
		struct_size: C.sizeof_attn_mask_pack_args,
		flags:       C.uint32_t(s.Flags),
		cells:       s.Cells.toC(c, shared, name, ".cells"),
		offsets:     s.Offsets.toC(c, shared, name, ".offsets"),
		out:         s.Out.toC(c, shared, name, ".out"),
		out_offsets: s.OutOffsets.toC(c, shared, name, ".out_offsets"),
	}
}

// PagesSelectArgs is attn_pages_select_args.
type PagesSelectArgs struct {
	// [tokens, QHeads, dim]
	Q *Tensor
	// [tokens]: each query's newest key; below 0 selects nothing
	Positions *Tensor
	// optional, [tokens]: each query's request; nil is 0, 1, ...
	Requests *Tensor
	// f32 [tokens, KVHeads, the most pages of a request], written as far as each has pages.
	Scores *Tensor
	// i32 [tokens, KVHeads, budget], written: as Args.SelectedPages
	Pages *Tensor
}

func (s *PagesSelectArgs) toC(c *call, name string) *C.attn_pages_select_args {
	if s == nil {
		return nil
	}
	return &C.attn_pages_select_args{
		struct_size: C.sizeof_attn_pages_select_args,
		q:           s.Q.toC(c, shared, name, ".q"),
		positions:   s.Positions.toC(c, shared, name, ".positions"),
		requests:    s.Requests.toC(c, shared, name, ".requests"),
		scores:      s.Scores.toC(c, shared, name, ".scores"),
		pages:       s.Pages.toC(c, shared, name, ".pages"),
	}
}

// TopKArgs (attn_top_k_args): A row's candidates are its columns from Starts on, up to Ends or
// for Lengths. Either end may lie outside the row. A chosen column is written as the index
// column - start + offset, or with Pages, as the slot pages[index / PageSize] * PageSize +
// index % PageSize.
type TopKArgs struct {
	// with Pages; 0 is 1
	PageSize int32
	// [rows, columns]: f32, f16 or bf16; at most 2^30 columns
	Scores *Tensor
	// optional, [rows]
	Starts *Tensor
	// optional, [rows]
	Ends *Tensor
	// optional, [rows], in place of Ends
	Lengths *Tensor
	// optional, [rows]
	Offsets *Tensor
	// optional, i32 [lists, entries], with any strides
	Pages *Tensor
	// optional, [rows]: each one's list; nil is 0, 1, ...
	PageRows *Tensor
	// i32 or i64 [rows, k], with any strides, written; any k
	Indices *Tensor
	// optional, [rows, k] of the scores' type, likewise
	Values *Tensor
}

func (s *TopKArgs) toC(c *call, name string) *C.attn_top_k_args {
	if s == nil {
		return nil
	}
	return &C.attn_top_k_args{
		struct_size: C.sizeof_attn_top_k_args,
		page_size:   C.int32_t(s.PageSize),
		scores:      s.Scores.toC(c, shared, name, ".scores"),
		starts:      s.Starts.toC(c, shared, name, ".starts"),
		ends:        s.Ends.toC(c, shared, name, ".ends"),
		lengths:     s.Lengths.toC(c, shared, name, ".lengths"),
		offsets:     s.Offsets.toC(c, shared, name, ".offsets"),
		pages:       s.Pages.toC(c, shared, name, ".pages"),
		page_rows:   s.PageRows.toC(c, shared, name, ".page_rows"),
		indices:     s.Indices.toC(c, shared, name, ".indices"),
		values:      s.Values.toC(c, shared, name, ".values"),
	}
}

// IndexArgs (attn_index_args): Query i of a request sees its keys j <= KVLen - QLen + i, unless
// KeyCounts or KeyRanges says otherwise. Key j scores
//
//	the sum over heads h of weights[h] * max(0, q[h].k[j]),   and a query has one list.
//
// With BlockSize, a query has a list for each head instead, of blocks. Block b holds the keys
// from b * BlockSize on, and scores the maximum of q[h].k[j] over those that the query sees,
// leaving out NaNs if it has a number. The block of the last key that it sees is always listed.
type IndexArgs struct {
	Flags IndexFlags
	// [n + 1], ascending from 0: each request's first row. nil divides all the rows equally.
	QOffsets *Tensor
	// [n]: each request's keys, those of this step included
	KVLens *Tensor
	// [tokens, heads, dim]: f32, f16, bf16 or e4m3
	Q *Tensor
	// Optional, f32, f16 or bf16 [tokens, heads], with any strides; not with BlockSize. nil is all
	// 1. Fold the scales of e4m3 queries into them.
	Weights *Tensor
	// Optional, [tokens]: a query sees so many leading keys; or [tokens, 2]: the keys [lo, hi).
	// Give at most one. An end may lie outside the request's keys.
	KeyCounts *Tensor
	KeyRanges *Tensor
	// Optional, i32 [tokens, lists, k], with any strides, written as by [Context.TopK]: the best
	// keys or blocks in ascending order, then -1. It suits Args.SelectedPages.
	Selected *Tensor
	// Optional, f32 [tokens, lists, columns], written just where a query sees the key or block.
	Scores *Tensor
	// u8 on a 16-byte boundary, whose contents matter only with [IndexSameBatch]. [IndexQuery]
	// gives its size. With less, down to the size for one token, a call takes more launches and
	// gives the same bits.
	Scratch *Tensor
	// 0 scores single keys
	BlockSize int32
	// No request is longer. 0 is as many keys as the cache can list for one, Scores has columns
	// for, and [MaxIndexScores] allows. A close bound saves scratch and launches.
	MaxKVLen int32
}

func (s *IndexArgs) toC(c *call, name string) *C.attn_index_args {
	if s == nil {
		return nil
	}
	return &C.attn_index_args{
		struct_size: C.sizeof_attn_index_args,
		flags:       C.uint32_t(s.Flags),
		q_offsets:   s.QOffsets.toC(c, shared, name, ".q_offsets"),
		kv_lens:     s.KVLens.toC(c, shared, name, ".kv_lens"),
		q:           s.Q.toC(c, shared, name, ".q"),
		weights:     s.Weights.toC(c, shared, name, ".weights"),
		key_counts:  s.KeyCounts.toC(c, shared, name, ".key_counts"),
		key_ranges:  s.KeyRanges.toC(c, shared, name, ".key_ranges"),
		selected:    s.Selected.toC(c, shared, name, ".selected"),
		scores:      s.Scores.toC(c, shared, name, ".scores"),
		scratch:     s.Scratch.toC(c, shared, name, ".scratch"),
		block_size:  C.int32_t(s.BlockSize),
		max_kv_len:  C.int32_t(s.MaxKVLen),
	}
}

// IndexConfig is attn_index_config.
type IndexConfig struct {
	Heads  int32
	Dim    int32
	QDType DType
	// 0 is QDType
	KDType    DType
	BlockSize int32
	MaxTokens int32
	// 0 for calls that bring Scores, which need little scratch
	MaxKVLen int32
}

func (s *IndexConfig) toC(c *call, name string) *C.attn_index_config {
	if s == nil {
		return nil
	}
	return &C.attn_index_config{
		struct_size: C.sizeof_attn_index_config,
		heads:       C.int32_t(s.Heads),
		dim:         C.int32_t(s.Dim),
		q_dtype:     C.attn_dtype(s.QDType),
		k_dtype:     C.attn_dtype(s.KDType),
		block_size:  C.int32_t(s.BlockSize),
		max_tokens:  C.int32_t(s.MaxTokens),
		max_kv_len:  C.int32_t(s.MaxKVLen),
	}
}

// CompressArgs is attn_compress_args.
type CompressArgs struct {
	Flags CompressFlags
	// [n + 1], ascending from 0: each request's first row. nil divides all the rows equally.
	QOffsets *Tensor
	// [n]: each request's tokens, those of this step included
	KVLens *Tensor
	// [n], all different: each one's slot of State; -1 is padding
	Slots *Tensor
	// [tokens, width]: f32, f16 or bf16
	X *Tensor
	// x's shape and type
	Gate *Tensor
	// optional, [ratio, width]: row p mod ratio joins token p's gate
	Bias *Tensor
	// [slots, rows, 2, width], f32 or x's type, updated: row p mod rows keeps the x and the gate of
	// token p. There are at least as many rows as an entry spans. Each further row allows one more
	// draft token to be taken back, by a shorter length in the next step.
	State *Tensor
	// [tokens, dim]: the entry that each token completes, or zeros
	Out *Tensor
	// Optional, [tokens], written: the number e of that entry, or -1, as for [Context.CacheSlots].
	Entries *Tensor
	// likewise, e * ratio or -1, as for [Context.RoPE]
	Positions *Tensor
	// tokens in a group, at least 1
	Ratio int32
}

func (s *CompressArgs) toC(c *call, name string) *C.attn_compress_args {
	if s == nil {
		return nil
	}
	return &C.attn_compress_args{
		struct_size: C.sizeof_attn_compress_args,
		flags:       C.uint32_t(s.Flags),
		q_offsets:   s.QOffsets.toC(c, shared, name, ".q_offsets"),
		kv_lens:     s.KVLens.toC(c, shared, name, ".kv_lens"),
		slots:       s.Slots.toC(c, shared, name, ".slots"),
		x:           s.X.toC(c, shared, name, ".x"),
		gate:        s.Gate.toC(c, shared, name, ".gate"),
		bias:        s.Bias.toC(c, shared, name, ".bias"),
		state:       s.State.toC(c, shared, name, ".state"),
		out:         s.Out.toC(c, shared, name, ".out"),
		entries:     s.Entries.toC(c, shared, name, ".entries"),
		positions:   s.Positions.toC(c, shared, name, ".positions"),
		ratio:       C.int32_t(s.Ratio),
	}
}

// RoPEArgs (attn_rope_args): Pair i turns by position * frequency i. Give Frequencies, or
// Table, or neither: then frequency i is theta^(-2i / width) / factor.
type RoPEArgs struct {
	Flags RoPEFlags
	// [tokens], or with Sections [axes, tokens]. A token is padding, and is not turned, if any of
	// its pairs is at -1.
	Positions *Tensor
	// optional, [tokens, QHeads, dim]
	Q *Tensor
	// optional, [tokens, KVHeads, dim]
	K *Tensor
	// nil rotates in place
	QOut *Tensor
	// likewise
	KOut *Tensor
	// f32 [width / 2]
	Frequencies *Tensor
	// [positions, width], of any of the three types: cosines, then sines. A position past it is
	// [FaultIndex].
	Table *Tensor
	// the leading channels that turn; 0 is what the tensors say
	Width int32
	// 0 is 10,000
	Theta float32
	// 0 is 1
	Factor float32
	// Llama 3.1's scaling, if OriginalLength is not 0: Factor applies in full to a pair that turns
	// fewer than LowTurns times in that many positions, not at all to one that turns more than
	// HighTurns times, and in between by linear interpolation.
	OriginalLength int32
	// 0 is 1
	LowTurns float32
	// 0 is 4
	HighTurns float32
	// Since 1.1. M-RoPE: how many pairs take their position from each of up to 4 axes. They sum to
	// width / 2, and the pairs of axis 0 come first. With [RoPESectionsInterleaved], pair i takes
	// axis a = i mod axes if i < axes * sections[a], and otherwise axis 0.
	Sections [4]int32
	// Since 1.1. Optional, [dim], each of any of the three types. Before a head turns, all of its
	// channels become x / sqrt(mean(x^2) + epsilon) * weight, padding tokens' too.
	QWeight *Tensor
	KWeight *Tensor
	// 0 is 1e-6; since 1.1
	Epsilon float32
}

func (s *RoPEArgs) toC(c *call, name string) *C.attn_rope_args {
	if s == nil {
		return nil
	}
	return &C.attn_rope_args{
		struct_size:     C.sizeof_attn_rope_args,
		flags:           C.uint32_t(s.Flags),
		positions:       s.Positions.toC(c, shared, name, ".positions"),
		q:               s.Q.toC(c, shared, name, ".q"),
		k:               s.K.toC(c, shared, name, ".k"),
		q_out:           s.QOut.toC(c, shared, name, ".q_out"),
		k_out:           s.KOut.toC(c, shared, name, ".k_out"),
		frequencies:     s.Frequencies.toC(c, shared, name, ".frequencies"),
		table:           s.Table.toC(c, shared, name, ".table"),
		width:           C.int32_t(s.Width),
		theta:           C.float(s.Theta),
		factor:          C.float(s.Factor),
		original_length: C.int32_t(s.OriginalLength),
		low_turns:       C.float(s.LowTurns),
		high_turns:      C.float(s.HighTurns),
		sections:        [4]C.int32_t{C.int32_t(s.Sections[0]), C.int32_t(s.Sections[1]), C.int32_t(s.Sections[2]), C.int32_t(s.Sections[3])},
		q_weight:        s.QWeight.toC(c, shared, name, ".q_weight"),
		k_weight:        s.KWeight.toC(c, shared, name, ".k_weight"),
		epsilon:         C.float(s.Epsilon),
	}
}

// RMSNormArgs is attn_rms_norm_args.
type RMSNormArgs struct {
	Flags RMSNormFlags
	// [rows, width] or [tokens, heads, width]
	X *Tensor
	// [width], or since 1.1 [heads, width]
	Weight *Tensor
	// optional, x's shape: gains x, and is then normed in its place
	Residual *Tensor
	// x's shape; it may be x
	Out *Tensor
	// 0 is 1e-6
	Epsilon float32
	// Since 1.1. Optional, x's shape, and not with Residual: silu(gate) multiplies the result. Out
	// may be it.
	Gate *Tensor
}

func (s *RMSNormArgs) toC(c *call, name string) *C.attn_rms_norm_args {
	if s == nil {
		return nil
	}
	return &C.attn_rms_norm_args{
		struct_size: C.sizeof_attn_rms_norm_args,
		flags:       C.uint32_t(s.Flags),
		x:           s.X.toC(c, shared, name, ".x"),
		weight:      s.Weight.toC(c, shared, name, ".weight"),
		residual:    s.Residual.toC(c, shared, name, ".residual"),
		out:         s.Out.toC(c, shared, name, ".out"),
		epsilon:     C.float(s.Epsilon),
		gate:        s.Gate.toC(c, shared, name, ".gate"),
	}
}

// GateArgs is attn_gate_args.
type GateArgs struct {
	Activation Activation
	// up's shape; since 1.1 its width may be 1, for one gate a row
	Gate *Tensor
	// [rows, width], or since 1.1 [tokens, heads, width]
	Up *Tensor
	// up's shape; it may be gate or up
	Out *Tensor
}

func (s *GateArgs) toC(c *call, name string) *C.attn_gate_args {
	if s == nil {
		return nil
	}
	return &C.attn_gate_args{
		struct_size: C.sizeof_attn_gate_args,
		activation:  C.attn_activation(s.Activation),
		gate:        s.Gate.toC(c, shared, name, ".gate"),
		up:          s.Up.toC(c, shared, name, ".up"),
		out:         s.Out.toC(c, shared, name, ".out"),
	}
}

// GatherArgs is attn_gather_args.
type GatherArgs struct {
	// [entries, width], of any type
	Table *Tensor
	// [rows]
	IDs *Tensor
	// [rows, width]
	Out *Tensor
}

func (s *GatherArgs) toC(c *call, name string) *C.attn_gather_args {
	if s == nil {
		return nil
	}
	return &C.attn_gather_args{
		struct_size: C.sizeof_attn_gather_args,
		table:       s.Table.toC(c, shared, name, ".table"),
		ids:         s.IDs.toC(c, shared, name, ".ids"),
		out:         s.Out.toC(c, shared, name, ".out"),
	}
}

// SegmentMatmulArgs is attn_segment_matmul_args.
type SegmentMatmulArgs struct {
	Flags SegmentMatmulFlags
	// [rows, inputs]
	X *Tensor
	// [adapters, inputs, outputs]; either last axis has stride 1
	Weights *Tensor
	// [n + 1], ascending: segments of rows; nil makes each row one
	Offsets *Tensor
	// [n]: each segment's weights, or -1 to skip; nil is 0, 1, ...
	Adapters *Tensor
	// [rows, outputs]
	Out *Tensor
	// 0 is 1
	Scale float32
}

func (s *SegmentMatmulArgs) toC(c *call, name string) *C.attn_segment_matmul_args {
	if s == nil {
		return nil
	}
	return &C.attn_segment_matmul_args{
		struct_size: C.sizeof_attn_segment_matmul_args,
		flags:       C.uint32_t(s.Flags),
		x:           s.X.toC(c, shared, name, ".x"),
		weights:     s.Weights.toC(c, shared, name, ".weights"),
		offsets:     s.Offsets.toC(c, shared, name, ".offsets"),
		adapters:    s.Adapters.toC(c, shared, name, ".adapters"),
		out:         s.Out.toC(c, shared, name, ".out"),
		scale:       C.float(s.Scale),
	}
}

// SampleArgs (attn_sample_args): The filters apply after the temperature, in the order of their
// fields, and each keeps every token that ties with the last one kept. Each setting comes by
// value, or as [n] for each request.
//
// A draw depends on the request's own row, seed and offset alone, and where Seeds is [1] on its
// number too. Nothing advances the offsets: a request's length makes a good one.
type SampleArgs struct {
	Flags SampleFlags
	// [rows, vocabulary]; NaN counts as -inf
	Logits *Tensor
	// optional, [n]: each request's row of logits; -1 gives token -1
	Rows *Tensor
	// [1] or [n]; may be nil if nothing is drawn
	Seeds *Tensor
	// optional, [1] or [n]
	Offsets *Tensor
	// 0 is greedy: the first of the most likely tokens
	Temperature float32
	// keeps so many; 0 keeps all
	TopK int32
	// keeps the fewest that hold this much; 0 keeps all
	TopP float32
	// keeps those at least this fraction as likely as the first
	MinP float32
	// f32
	Temperatures *Tensor
	// i32 or i64
	TopKs *Tensor
	// f32
	TopPs *Tensor
	// f32
	MinPs *Tensor
	// optional, [n], written; -1 if no token is possible
	Tokens *Tensor
	// optional, f32 [n, vocabulary]: what is drawn from
	Probabilities *Tensor
}

func (s *SampleArgs) toC(c *call, name string) *C.attn_sample_args {
	if s == nil {
		return nil
	}
	return &C.attn_sample_args{
		struct_size:   C.sizeof_attn_sample_args,
		flags:         C.uint32_t(s.Flags),
		logits:        s.Logits.toC(c, shared, name, ".logits"),
		rows:          s.Rows.toC(c, shared, name, ".rows"),
		seeds:         s.Seeds.toC(c, shared, name, ".seeds"),
		offsets:       s.Offsets.toC(c, shared, name, ".offsets"),
		temperature:   C.float(s.Temperature),
		top_k:         C.int32_t(s.TopK),
		top_p:         C.float(s.TopP),
		min_p:         C.float(s.MinP),
		temperatures:  s.Temperatures.toC(c, shared, name, ".temperatures"),
		top_ks:        s.TopKs.toC(c, shared, name, ".top_ks"),
		top_ps:        s.TopPs.toC(c, shared, name, ".top_ps"),
		min_ps:        s.MinPs.toC(c, shared, name, ".min_ps"),
		tokens:        s.Tokens.toC(c, shared, name, ".tokens"),
		probabilities: s.Probabilities.toC(c, shared, name, ".probabilities"),
	}
}

// ChainVerifyArgs is attn_chain_verify_args.
type ChainVerifyArgs struct {
	// [n, k]
	DraftTokens *Tensor
	// f32 [n, k, vocabulary]; nil for a greedy draft
	DraftProbabilities *Tensor
	// f32 [n, k + 1, vocabulary]
	TargetProbabilities *Tensor
	// as for [Context.Sample], whose draws are independent
	Seeds   *Tensor
	Offsets *Tensor
	// [n, k + 1], written: drafts kept, one new token, then -1
	Tokens *Tensor
	// optional, [n], written: k less the drafts kept
	Rejected *Tensor
	// optional, [n], written: drafts that would be kept if first
	Passed *Tensor
}

func (s *ChainVerifyArgs) toC(c *call, name string) *C.attn_chain_verify_args {
	if s == nil {
		return nil
	}
	return &C.attn_chain_verify_args{
		struct_size:          C.sizeof_attn_chain_verify_args,
		draft_tokens:         s.DraftTokens.toC(c, shared, name, ".draft_tokens"),
		draft_probabilities:  s.DraftProbabilities.toC(c, shared, name, ".draft_probabilities"),
		target_probabilities: s.TargetProbabilities.toC(c, shared, name, ".target_probabilities"),
		seeds:                s.Seeds.toC(c, shared, name, ".seeds"),
		offsets:              s.Offsets.toC(c, shared, name, ".offsets"),
		tokens:               s.Tokens.toC(c, shared, name, ".tokens"),
		rejected:             s.Rejected.toC(c, shared, name, ".rejected"),
		passed:               s.Passed.toC(c, shared, name, ".passed"),
	}
}

// StateBatch (attn_state_batch): The n requests of one step, and their slots. One batch serves
// every recurrent call of the step.
//
// Requests may read the same slot. A slot that one request writes must not be read or written
// by another. A request with no tokens is skipped, whatever its other entries hold. One that
// would read slot -1 is padding: its rows of Out get 0, and it writes no slot.
//
// Bad offsets are [FaultQOffsets]: all of Out gets NaN, and no slot is written. A slot outside
// the pool is [FaultSlot], and a bad entry of Accepted or WriteAfter is [FaultIndex]: that
// request's rows get NaN, and it writes no slot.
type StateBatch struct {
	Flags StateBatchFlags
	// [n + 1], ascending from 0: each request's first row. Rows of Out past the last offset are
	// left alone. nil divides all the rows equally among the requests.
	QOffsets *Tensor
	// [n], or with Accepted [n, columns]
	ReadSlots *Tensor
	// optional, [n], 1 to columns: read column accepted - 1
	Accepted *Tensor
	// Optional, u8, i32 or i64 [n]. Where it is 0, the request starts from a state of zeros. Its
	// read slot must still be in the pool, but may hold anything.
	HasState *Tensor
	// [n] or [n, columns]; nil is ReadSlots. -1 stores nothing. Without WriteAfter, the columns get
	// the states after each of the request's last tokens, in order, and any columns beyond its
	// count of tokens are not used. So one column gets the final state, and with a column for each
	// token, the next step's Accepted takes back the rejected drafts.
	WriteSlots *Tensor
	// Optional, the shape of the slots written: after how many of the request's tokens in this step
	// each is stored. From 1 to all of them, never falling along a row; not read beside a -1.
	WriteAfter *Tensor
}

func (s *StateBatch) toC(c *call, name string) *C.attn_state_batch {
	if s == nil {
		return nil
	}
	return &C.attn_state_batch{
		struct_size: C.sizeof_attn_state_batch,
		flags:       C.uint32_t(s.Flags),
		q_offsets:   s.QOffsets.toC(c, shared, name, ".q_offsets"),
		read_slots:  s.ReadSlots.toC(c, shared, name, ".read_slots"),
		accepted:    s.Accepted.toC(c, shared, name, ".accepted"),
		has_state:   s.HasState.toC(c, shared, name, ".has_state"),
		write_slots: s.WriteSlots.toC(c, shared, name, ".write_slots"),
		write_after: s.WriteAfter.toC(c, shared, name, ".write_after"),
	}
}

// CausalConvArgs is attn_causal_conv_args.
type CausalConvArgs struct {
	Flags CausalConvFlags
	// [tokens, channels]
	X *Tensor
	// [channels, width], with any strides; width is 2 to 4
	Weight *Tensor
	// optional, [channels]
	Bias *Tensor
	// [slots, width - 1, channels], with any strides, updated: the latest inputs, oldest first.
	State *Tensor
	// [tokens, channels]
	Out *Tensor
}

func (s *CausalConvArgs) toC(c *call, name string) *C.attn_causal_conv_args {
	if s == nil {
		return nil
	}
	return &C.attn_causal_conv_args{
		struct_size: C.sizeof_attn_causal_conv_args,
		flags:       C.uint32_t(s.Flags),
		x:           s.X.toC(c, shared, name, ".x"),
		weight:      s.Weight.toC(c, shared, name, ".weight"),
		bias:        s.Bias.toC(c, shared, name, ".bias"),
		state:       s.State.toC(c, shared, name, ".state"),
		out:         s.Out.toC(c, shared, name, ".out"),
	}
}

// RecurArgs (attn_recur_args): q, k, v and out have one type. Each other tensor has any of the
// three, and any strides.
type RecurArgs struct {
	Flags RecurFlags
	Rule  Rule
	Decay Decay
	// [tokens, qk_heads, QKDim]; QKDim is at most 256
	Q *Tensor
	// likewise
	K *Tensor
	// [tokens, v_heads, VDim]. Head h uses head h / (v_heads / qk_heads) of q and k.
	V *Tensor
	// [tokens, v_heads]; or for KDA, which decays each column of S by itself, [tokens, v_heads,
	// QKDim].
	A *Tensor
	// [tokens, v_heads], for [RuleDelta] alone
	B *Tensor
	// optional, [v_heads]
	ALog *Tensor
	// optional, a's shape less its first axis
	DtBias *Tensor
	// optional, [v_heads]
	Skip *Tensor
	// [slots, v_heads, VDim, QKDim], updated. Give a pool of the other order as a transposed view.
	State *Tensor
	// v's shape
	Out *Tensor
	// 0 is 1 / sqrt(QKDim), or 1 for [RuleMamba2]
	Scale float32
	// below 0, for [DecaySigmoid] alone; 0 is -5
	LowerBound float32
	// for [RuleMamba2] alone: dt is clamped to these
	DtMin float32
	// 0 is no limit
	DtMax float32
}

func (s *RecurArgs) toC(c *call, name string) *C.attn_recur_args {
	if s == nil {
		return nil
	}
	return &C.attn_recur_args{
		struct_size: C.sizeof_attn_recur_args,
		flags:       C.uint32_t(s.Flags),
		rule:        C.attn_rule(s.Rule),
		decay:       C.attn_decay(s.Decay),
		q:           s.Q.toC(c, shared, name, ".q"),
		k:           s.K.toC(c, shared, name, ".k"),
		v:           s.V.toC(c, shared, name, ".v"),
		a:           s.A.toC(c, shared, name, ".a"),
		b:           s.B.toC(c, shared, name, ".b"),
		a_log:       s.ALog.toC(c, shared, name, ".a_log"),
		dt_bias:     s.DtBias.toC(c, shared, name, ".dt_bias"),
		skip:        s.Skip.toC(c, shared, name, ".skip"),
		state:       s.State.toC(c, shared, name, ".state"),
		out:         s.Out.toC(c, shared, name, ".out"),
		scale:       C.float(s.Scale),
		lower_bound: C.float(s.LowerBound),
		dt_min:      C.float(s.DtMin),
		dt_max:      C.float(s.DtMax),
	}
}

// RecurConfig (attn_recur_config): What the choice of [Context.Recur]'s kernels depends on,
// given tensors whose rows are aligned.
type RecurConfig struct {
	Rule  Rule
	QKDim int32
	// 0 is QKDim
	VDim int32
	// of q, k, v and out
	DType DType
	// 0 is f32
	StateDType DType
	// the type of an A of rank 3; 0 is an A of rank 2
	ChannelADType DType
}

func (s *RecurConfig) toC(c *call, name string) *C.attn_recur_config {
	if s == nil {
		return nil
	}
	return &C.attn_recur_config{
		struct_size:     C.sizeof_attn_recur_config,
		rule:            C.attn_rule(s.Rule),
		qk_dim:          C.int32_t(s.QKDim),
		v_dim:           C.int32_t(s.VDim),
		dtype:           C.attn_dtype(s.DType),
		state_dtype:     C.attn_dtype(s.StateDType),
		channel_a_dtype: C.attn_dtype(s.ChannelADType),
	}
}

// Code generated from abi/attn.h by ./dev abi. DO NOT EDIT.

package attn

import "fmt"

const (
	VersionMajor = 1
)

const (
	VersionMinor = 2
)

const (
	VersionPatch = 0
)

// Status is attn_status.
type Status uint32

const (
	OK Status = 0
	// the call is wrong on any device
	InvalidArgument Status = 1
	// the call makes sense, but this build or device cannot do it
	Unsupported Status = 2
	OutOfMemory Status = 3
	// no driver, one that is too old, or no such device
	NoDevice Status = 4
	// the CUDA driver refused; the message has its error's name
	DriverError Status = 5
	// a kernel met bad metadata; see Error.Fault
	DeviceFault Status = 6
)

// Fault (attn_fault): What a kernel found. Each comment gives the meaning of [Error]'s index
// and value.
type Fault uint32

const (
	FaultNone Fault = 0
	// a plan was used before its first schedule
	FaultNoSchedule Fault = 1
	// 0, the value of Batch.LiveRequests
	FaultRequestCount Fault = 2
	// request, the offset that is out of order or of range
	FaultQOffsets Fault = 3
	// 0, the batch's tokens: more than a tensor has rows
	FaultTokenCount Fault = 4
	// request, its length: negative or past the limit
	FaultKVLen Fault = 5
	// request, its Batch.LastPageLen
	FaultLastPageLen Fault = 6
	// request, its length: more keys than the cache lists for it
	FaultTable Fault = 7
	// request, the id outside the pool
	FaultPageID Fault = 8
	// position in the list of slots, the slot outside the pool
	FaultSlot Fault = 9
	// request, the length that Args.Mask would need
	FaultMask Fault = 10
	// token, its position: past [MaxKVLen] either way
	FaultPosition Fault = 11
	// a row of Batch.Prefixes, the keys that it claims are shared
	FaultPrefix Fault = 12
	// request, the selected page that it does not have
	FaultSelection Fault = 13
	// position in an operator's list, the index out of range
	FaultIndex Fault = 14
	// segment, the offset that is out of order or of range
	FaultSegment Fault = 15
	// token, its head with a NaN that has no code; since 1.1
	FaultNaN Fault = 16
)

func (v Fault) String() string {
	switch v {
	case FaultNone:
		return "FaultNone"
	case FaultNoSchedule:
		return "FaultNoSchedule"
	case FaultRequestCount:
		return "FaultRequestCount"
	case FaultQOffsets:
		return "FaultQOffsets"
	case FaultTokenCount:
		return "FaultTokenCount"
	case FaultKVLen:
		return "FaultKVLen"
	case FaultLastPageLen:
		return "FaultLastPageLen"
	case FaultTable:
		return "FaultTable"
	case FaultPageID:
		return "FaultPageID"
	case FaultSlot:
		return "FaultSlot"
	case FaultMask:
		return "FaultMask"
	case FaultPosition:
		return "FaultPosition"
	case FaultPrefix:
		return "FaultPrefix"
	case FaultSelection:
		return "FaultSelection"
	case FaultIndex:
		return "FaultIndex"
	case FaultSegment:
		return "FaultSegment"
	case FaultNaN:
		return "FaultNaN"
	}
	return fmt.Sprintf("Fault(%d)", uint32(v))
}

// Device is attn_device.
type Device uint32

const (
	DeviceCPU  Device = 0
	DeviceCUDA Device = 1
)

func (v Device) String() string {
	switch v {
	case DeviceCPU:
		return "DeviceCPU"
	case DeviceCUDA:
		return "DeviceCUDA"
	}
	return fmt.Sprintf("Device(%d)", uint32(v))
}

// Arch (attn_arch): A compute capability as major * 10 + minor. GPUs after sm90 run the sm80
// kernels.
type Arch uint32

const (
	ArchCPU  Arch = 0
	ArchSM75 Arch = 75
	ArchSM80 Arch = 80
	ArchSM86 Arch = 86
	ArchSM89 Arch = 89
	ArchSM90 Arch = 90
)

func (v Arch) String() string {
	switch v {
	case ArchCPU:
		return "ArchCPU"
	case ArchSM75:
		return "ArchSM75"
	case ArchSM80:
		return "ArchSM80"
	case ArchSM86:
		return "ArchSM86"
	case ArchSM89:
		return "ArchSM89"
	case ArchSM90:
		return "ArchSM90"
	}
	return fmt.Sprintf("Arch(%d)", uint32(v))
}

// ContextFlags are options that combine with |.
type ContextFlags uint32

const (
	// On sm90, do not let the start of a kernel overlap the end of the one before it.
	ContextNoDependentLaunch ContextFlags = 1
)

// DType (attn_dtype): Element types. The 8- and 4-bit ones are cache formats: value = code *
// scale - zero. Queries may be e4m3 or e5m2 too, with their scale in Args.Scale or
// Args.QScales. e4m3 queries and keys may be multiplied on fp8 tensor cores, whose sums keep
// fewer bits than f32: with outlier channels and peaked scores, the output's relative L2 error
// may then reach 0.005, and the LSE's 0.002.
type DType uint32

const (
	DTypeDefault DType = 0
	F32          DType = 1
	F16          DType = 2
	BF16         DType = 3
	// OCP fp8: no infinities, largest value 448
	E4M3 DType = 4
	E5M2 DType = 5
	I8   DType = 6
	// two codes, the even channel in the low nibble; a row has dim / 2 elements
	U4x2 DType = 7
	// packed mask bits and scratch
	U8  DType = 8
	I32 DType = 9
	I64 DType = 10
	// The rest since 1.1. OCP fp4, largest value 6; two codes, packed as in [U4x2]
	E2M1x2 DType = 11
	// for scales alone: 2^(byte - 127), and 255 is NaN
	E8M0 DType = 12
	// ggml's blocks of 32 channels, which hold their own scale and take no others by token. An
	// element is a byte, and each row starts on an even address. 34 bytes: an f16 scale, then i8
	// codes
	Q8_0 DType = 13
	// 18 bytes: the scale, then channels i and i + 16 in byte i, each plus 8
	Q4_0 DType = 14
)

const (
	MaxRank = 6
)

// Tier (attn_tier): Kernels by speed. Each reads the same schedule and gives the same results
// within rounding.
type Tier uint32

const (
	TierAny Tier = 0
	// fp32 without tensor cores; the CPU too, which may use AMX for bf16
	TierPlain Tier = 1
	// tensor cores, with rare features chosen at run time
	TierGeneral Tier = 2
	// what mainstream models need, at full speed
	TierTuned Tier = 3
)

func (v Tier) String() string {
	switch v {
	case TierAny:
		return "TierAny"
	case TierPlain:
		return "TierPlain"
	case TierGeneral:
		return "TierGeneral"
	case TierTuned:
		return "TierTuned"
	}
	return fmt.Sprintf("Tier(%d)", uint32(v))
}

// PlanFlags are options that combine with |.
type PlanFlags uint32

const (
	// j <= p
	PlanCausal PlanFlags = 1
	// Args.Mask covers the last QLen keys alone, as for a tree
	PlanMaskTail PlanFlags = 2
	// the slope term is -slope * |j - p|
	PlanALiBiSymmetric PlanFlags = 4
	// allocate no scratch: every run brings Args.Scratch
	PlanCallerScratch PlanFlags = 8
	// A request's bits depend on its own data, the kind of device and the config alone, and not on
	// the config's MaxRequests, MaxTokens or MaxQLen.
	PlanBatchInvariant PlanFlags = 16
	// Fused RoPE pairs channels (2i, 2i + 1), not (i, i + d / 2).
	PlanRoPEInterleaved PlanFlags = 32
	// Since 1.1. The queries are the nodes of a tree, whose p is KVLen - QLen plus their depth.
	// Each of a request's last QLen keys has its own query's p in place of j, for the geometry,
	// ALiBi and fused RoPE. Key ranges, masks and selected pages still count keys as they lie.
	PlanTree PlanFlags = 64
	// Since 1.1. Args.SelectedPages holds slots of the pool, which a query sees whatever its
	// request's length. Such a plan has a SelectionSize of 1, and nothing that depends on a key's
	// position: no geometry, key ranges, ALiBi, mask or fused RoPE. Its cache needs no Pages.
	PlanSelectedSlots PlanFlags = 128
)

// Optional inputs that a plan's calls may bring. One that was not announced is refused.
type InputFlags uint32

const (
	// Args.SoftCap
	InputSoftCap InputFlags = 1
	// Args.Sinks
	InputSinks InputFlags = 2
	// Args.ALiBiSlopes
	InputALiBi InputFlags = 4
	// Args.Mask, as bits
	InputMask InputFlags = 8
	// Batch.Positions
	InputPositions InputFlags = 16
	// Batch.KeyRanges
	InputKeyRanges InputFlags = 32
	// Batch.Prefixes
	InputPrefixes InputFlags = 64
	// cache scales by token, and cache zeros
	InputTokenScales InputFlags = 128
	// Args.QTail and Cache.KTail
	InputSplitQK InputFlags = 256
	// Args.RoPEFrequencies
	InputRoPE InputFlags = 512
	// Args.Mask, as a bias
	InputBias InputFlags = 1024
	// Args.QScales; since 1.1
	InputQScales InputFlags = 2048
	// Args.NewK and NewV; since 1.2
	InputNewKV InputFlags = 4096
)

// Limits. Anything larger is refused before memory is allocated. Later versions may raise them.
const (
	MaxHeads    = 1024
	MaxHeadDim  = 576
	MaxRequests = 1048576
	// rows of Batch.Prefixes
	MaxPrefixes = 1024
	// and MaxTokens * QHeads is at most 2^30
	MaxTokens = 16777216
	// of one request
	MaxKVLen = 1073741824
)

// BatchFlags are options that combine with |.
type BatchFlags uint32

const (
	// Requests of 0 is an empty batch; since 1.1
	BatchLiteralRequests BatchFlags = 1
)

// Layout (attn_layout): How a request finds its keys.
type Layout uint32

const (
	// k and v are [pool pages, PageSize, KVHeads, dim]. Row r of Pages, an i32 table [rows,
	// columns], lists request r's pages. Spare rows and columns may hold anything.
	LayoutTable Layout = 0
	// The same pool. Pages is an i32 list, and request r has its entries [starts[r], ends[r]).
	LayoutCSR Layout = 1
	// k and v are [rows, length, KVHeads, dim], and request r has row r.
	LayoutPadded Layout = 2
	// k and v are [tokens, KVHeads, dim], and request r has tokens [starts[r], ends[r]). Without
	// Starts, each request begins where the one before it in the batch ends, so a bad length spoils
	// all later requests too.
	LayoutRagged Layout = 3
)

func (v Layout) String() string {
	switch v {
	case LayoutTable:
		return "LayoutTable"
	case LayoutCSR:
		return "LayoutCSR"
	case LayoutPadded:
		return "LayoutPadded"
	case LayoutRagged:
		return "LayoutRagged"
	}
	return fmt.Sprintf("Layout(%d)", uint32(v))
}

// RunFlags are options that combine with |.
type RunFlags uint32

const (
	// LSE is a base-2 logarithm, not a natural one
	RunLSEBase2 RunFlags = 1
	// rows past the batch's last token get output 0 and LSE -inf
	RunZeroPadding RunFlags = 2
	// The rest since 1.1. Scale of 0 is 0
	RunLiteralScale RunFlags = 4
	// OutScale of 0 is 0
	RunLiteralOutScale RunFlags = 8
	// a request's mask has one row, which all its queries share
	RunMaskOneRow RunFlags = 16
	// a bias has one column, which all the keys it covers share
	RunMaskOneColumn RunFlags = 32
)

// KVCopyFlags are options that combine with |.
type KVCopyFlags uint32

const (
	// the lists hold page ids, not slots
	KVCopyPages KVCopyFlags = 1
)

// MergeFlags are options that combine with |.
type MergeFlags uint32

const (
	// every LSE is a base-2 logarithm, as with [RunLSEBase2]
	MergeLSEBase2 MergeFlags = 1
)

// BatchAdvanceFlags are options that combine with |.
type BatchAdvanceFlags uint32

const (
	// QLen of 0 adds no tokens; since 1.1
	BatchAdvanceLiteralQLen BatchAdvanceFlags = 1
)

// MaskPackFlags are options that combine with |.
type MaskPackFlags uint32

const (
	// fill each byte from its highest bit, unlike Args.Mask
	MaskPackHighFirst MaskPackFlags = 1
)

// IndexFlags are options that combine with |.
type IndexFlags uint32

const (
	// list slots of the index cache's pool, not keys' numbers
	IndexSlots IndexFlags = 1
	// For a step's later layers, which then need not check and divide the batch again. The last
	// call with this scratch must have had the same shapes, types, alignment and MaxKVLen. Its
	// offsets, lengths, key counts or ranges and the cache's lists must be this call's, and neither
	// they nor scratch may have been written since. Otherwise results are wrong, but safe.
	IndexSameBatch IndexFlags = 2
)

const (
	// of one query: its keys, or its blocks times its heads
	MaxIndexScores = 33554432
)

// CompressFlags are options that combine with |.
type CompressFlags uint32

const (
	// x has 2 * dim channels, and an entry spans two groups
	CompressOverlap CompressFlags = 1
)

// RoPEFlags are options that combine with |.
type RoPEFlags uint32

const (
	// pair channels (2i, 2i + 1), not (i, i + width / 2)
	RoPEInterleaved RoPEFlags = 1
	// The rest since 1.1. Width of 0 turns no channel
	RoPELiteralWidth RoPEFlags = 2
	// LowTurns of 0 is 0
	RoPELiteralLowTurns RoPEFlags = 4
	// turn the last Width channels, not the first
	RoPETrailing RoPEFlags = 8
	// the axes of Sections alternate from pair to pair
	RoPESectionsInterleaved RoPEFlags = 16
	// norm each head of q, even without QWeight
	RoPENormQ RoPEFlags = 32
	// norm each head of k, even without KWeight
	RoPENormK RoPEFlags = 64
	// in [Context.RoPEWrite], norm each head of KVWriteArgs.V
	RoPENormV RoPEFlags = 128
	// a norm that has a weight multiplies by 1 + weight
	RoPEOnePlusWeight RoPEFlags = 256
	// Epsilon of 0 is 0
	RoPELiteralEpsilon RoPEFlags = 512
)

// RMSNormFlags are options that combine with |.
type RMSNormFlags uint32

const (
	// multiply by 1 + weight, as Gemma does
	RMSNormOnePlusWeight RMSNormFlags = 1
	// Epsilon of 0 is 0; since 1.1
	RMSNormLiteralEpsilon RMSNormFlags = 2
	// norm x + residual before it is rounded; since 1.1
	RMSNormF32Sum RMSNormFlags = 4
	// norm the gated x, as Mamba-2 does; since 1.1
	RMSNormGateFirst RMSNormFlags = 8
	// gate by sigmoid(gate), not silu(gate); since 1.1
	RMSNormGateSigmoid RMSNormFlags = 16
)

// Activation is attn_activation.
type Activation uint32

const (
	ActivationSiLU Activation = 0
	// with erf
	ActivationGELU Activation = 1
	// its approximation with tanh
	ActivationGELUTanh Activation = 2
	// since 1.1
	ActivationSigmoid Activation = 3
)

func (v Activation) String() string {
	switch v {
	case ActivationSiLU:
		return "ActivationSiLU"
	case ActivationGELU:
		return "ActivationGELU"
	case ActivationGELUTanh:
		return "ActivationGELUTanh"
	case ActivationSigmoid:
		return "ActivationSigmoid"
	}
	return fmt.Sprintf("Activation(%d)", uint32(v))
}

// SegmentMatmulFlags are options that combine with |.
type SegmentMatmulFlags uint32

const (
	// replace what Out holds; skipped segments get zeros
	SegmentMatmulOverwrite SegmentMatmulFlags = 1
	// Scale of 0 adds nothing; since 1.1
	SegmentMatmulLiteralScale SegmentMatmulFlags = 2
)

// SampleFlags are options that combine with |.
type SampleFlags uint32

const (
	// Logits holds probabilities, which need not sum to 1
	SampleProbabilities SampleFlags = 1
	// TopP is of the whole distribution, not of what TopK keeps
	SampleJoint SampleFlags = 2
	// 0 in TopP or TopPs keeps the likeliest token; since 1.1
	SampleLiteralTopP SampleFlags = 4
)

// StateBatchFlags are options that combine with |.
type StateBatchFlags uint32

const (
	// slot 0 is treated as -1 is, as in vLLM
	StateBatchSlot0IsPadding StateBatchFlags = 1
)

// CausalConvFlags are options that combine with |.
type CausalConvFlags uint32

const (
	// apply SiLU to the result
	CausalConvSiLU CausalConvFlags = 1
)

// Rule (attn_rule): What a token adds to a head's state S, a matrix [VDim, QKDim]. Under every
// rule,
//
//	S = S * exp(g),  then S = S + u k^T,  then out = scale * S q + skip * v.
type Rule uint32

const (
	// u = sigmoid(b) * (v - S k): the gated delta rule, and KDA
	RuleDelta Rule = 0
	// u = dt * v. Mamba's x, B, C and D are v, k, q and skip.
	RuleMamba2 Rule = 1
)

func (v Rule) String() string {
	switch v {
	case RuleDelta:
		return "RuleDelta"
	case RuleMamba2:
		return "RuleMamba2"
	}
	return fmt.Sprintf("Rule(%d)", uint32(v))
}

// Decay (attn_decay): How the log decay g comes from A. [RuleMamba2] takes only the first.
type Decay uint32

const (
	// g = -exp(ALog) * dt, where dt = softplus(a + DtBias)
	DecaySoftplus Decay = 0
	// g = LowerBound * sigmoid(exp(ALog) * (a + DtBias))
	DecaySigmoid Decay = 1
	// g = a, which is at most 0 and may be -inf
	DecayLog Decay = 2
	// exp(g) = a, which is from 0 to 1
	DecayFactor Decay = 3
)

func (v Decay) String() string {
	switch v {
	case DecaySoftplus:
		return "DecaySoftplus"
	case DecaySigmoid:
		return "DecaySigmoid"
	case DecayLog:
		return "DecayLog"
	case DecayFactor:
		return "DecayFactor"
	}
	return fmt.Sprintf("Decay(%d)", uint32(v))
}

// RecurFlags are options that combine with |.
type RecurFlags uint32

const (
	// divide each head of q and of k by sqrt(sum(x^2) + 1e-6)
	RecurNormQK RecurFlags = 1
	// use b as it is, in place of sigmoid(b)
	RecurNoSigmoid RecurFlags = 2
	// double u, as OLMo Hybrid does
	RecurDoubleBeta RecurFlags = 4
	// Scale of 0 is 0
	RecurLiteralScale RecurFlags = 8
	// A request's bits depend on its own data, the tokens after which it stores, the kind of
	// device, and the tensors' types, head dims and alignment alone.
	RecurBatchInvariant RecurFlags = 16
)

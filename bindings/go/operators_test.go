package attn_test

import (
	"math"
	"slices"
	"testing"

	"libattn.example/attn"
)

func TestKVWriteAndCopy(t *testing.T) {
	r := newRig(t)
	zeros := make([]float64, 8)
	cache := &attn.Cache{K: r.f32(zeros, 2, 2, 1, 2), V: r.f32(zeros, 2, 2, 1, 2), VScale: 0.5}
	rows := r.f32([]float64{1, 2, 3, 4, 5, 6}, 3, 1, 2)
	r.ok(r.ctx.KVWrite(cache, &attn.KVWriteArgs{K: rows, V: rows, Slots: r.ints(1, -1, 0)}, r.stream))
	r.near(cache.K, []float64{5, 6, 1, 2, 0, 0, 0, 0})
	pages := &attn.KVCopyArgs{Flags: attn.KVCopyPages, Sources: r.ints(0), Targets: r.ints(1)}
	r.ok(r.ctx.KVCopy(cache, cache, pages, r.stream))
	r.near(cache.V, []float64{10, 12, 2, 4, 10, 12, 2, 4})
}

func TestCacheSlots(t *testing.T) {
	r := newRig(t)
	cache := &attn.Cache{Layout: attn.LayoutCSR, K: r.f32(nil, 4, 2, 1, 2), Pages: r.ints(3, 0, 2)}
	cache.Starts, cache.Ends = r.indptr(0, 1, 3)
	places := &attn.CacheSlotsArgs{Requests: r.ints(0, -1, 1), Positions: r.ints(1, 0, 2), Slots: r.ints(9, 9, 9)}
	r.ok(r.ctx.CacheSlots(cache, places, r.stream))
	r.equal(places.Slots, 7, -1, 4)

	places.Positions = r.ints(2, 0, 2) // the first request has one page of 2
	r.ok(r.ctx.CacheSlots(cache, places, r.stream))
	r.equal(places.Slots, -1, -1, 4)
	r.fault(r.ctx.Check(), attn.FaultTable)
}

func TestMerge(t *testing.T) {
	r := newRig(t)
	states := &attn.MergeArgs{ // with weights 2 and 6
		Flags: attn.MergeLSEBase2,
		A:     r.f32([]float64{4, 8}, 1, 1, 2), ALSE: r.f32([]float64{1}, 1, 1),
		B: r.f32([]float64{8, 0}, 1, 1, 2), BLSE: r.f32([]float64{math.Log2(6)}, 1, 1),
		Out: r.f32(nil, 1, 1, 2), LSE: r.f32(nil, 1, 1),
	}
	r.ok(r.ctx.Merge(states, r.stream))
	r.near(states.Out, []float64{7, 2})
	r.near(states.LSE, []float64{3})
}

func TestBatchAdvance(t *testing.T) {
	r := newRig(t)
	advance := &attn.BatchAdvanceArgs{
		QLen: 3, KVLens: r.ints(5, 0, 9), QOffsets: r.ints(9, 9, 9, 9),
		KVLimits: r.ints(99, 99, 10), Rejected: r.ints(1, 0, 0),
	}
	r.ok(r.ctx.BatchAdvance(advance, r.stream))
	r.equal(advance.KVLens, 7, 0, 10)
	r.equal(advance.QOffsets, 0, 3, 3, 4)
}

func TestMaskPack(t *testing.T) {
	r := newRig(t)
	packing := &attn.MaskPackArgs{
		Cells: put(r, attn.U8, []uint8{1, 1, 0, 0, 7, 0, 1}), Offsets: r.ints(0, 3, 7),
		Out: put(r, attn.U8, []uint8{255, 255}), OutOffsets: r.ints(9, 9, 9),
	}
	r.ok(r.ctx.MaskPack(packing, r.stream))
	same(r, get[uint8](r, packing.Out), []uint8{0b011, 0b1010})
	r.equal(packing.OutOffsets, 0, 1, 2)
}

func TestPagesSelect(t *testing.T) {
	r := newRig(t)
	cache := &attn.Cache{
		K: r.f32(nil, 4, 2, 1, 2), Pages: put(r, attn.I32, []int32{3, 2, 1, 0}, 1, 4),
		KMin: r.f32([]float64{0, 0, 0, -1, 0, -5, 0, -2}, 4, 1, 2),
		KMax: r.f32([]float64{0, 0, 1, 0, 1, 0, 2, 0}, 4, 1, 2),
	}
	selection := &attn.PagesSelectArgs{
		Q: r.f32([]float64{1, -1}, 1, 1, 2), Positions: r.ints(7),
		Scores: r.f32(nil, 1, 1, 4), Pages: put(r, attn.I32, []int32{9, 9}, 1, 1, 2),
	}
	r.ok(r.ctx.PagesSelect(cache, selection, r.stream))
	r.near(selection.Scores, []float64{4, 6, 2, 0})
	r.equal(selection.Pages, 1, 3)
}

// rotated turns a row of 8 channels with theta 100.
func rotated(x []float64, position float64) []float64 {
	out := make([]float64, 8)
	for i := range 4 {
		sin, cos := math.Sincos(position * math.Pow(100, -float64(i)/4))
		out[i], out[i+4] = x[i]*cos-x[i+4]*sin, x[i]*sin+x[i+4]*cos
	}
	return out
}

func TestRoPE(t *testing.T) {
	r := newRig(t)
	q := r.draw(16)
	rotation := &attn.RoPEArgs{Positions: r.ints(3, 11), Q: r.f32(q, 2, 1, 8), Theta: 100}
	r.ok(r.ctx.RoPE(rotation, r.stream))
	r.near(rotation.Q, slices.Concat(rotated(q, 3), rotated(q[8:], 11)))
}

func TestRoPEOfNormedHeadsOnTwoAxes(t *testing.T) {
	r := newRig(t)
	q, weight, normed := r.draw(8), r.draw(8), make([]float64, 8)
	for i := range normed {
		normed[i] = q[i] / math.Sqrt(dot(q, q)/8+0.25) * weight[i]
	}
	rotation := &attn.RoPEArgs{
		Positions: put(r, attn.I32, []int32{3, 11}, 2, 1), Sections: [4]int32{3, 1}, Theta: 100,
		Q: r.f32(q, 1, 1, 8), QWeight: r.f32(weight, 8), Epsilon: 0.25,
	}
	r.ok(r.ctx.RoPE(rotation, r.stream))
	want, last := rotated(normed, 3), rotated(normed, 11)
	want[3], want[7] = last[3], last[7]
	r.near(rotation.Q, want)
}

func TestRoPEWrite(t *testing.T) {
	r := newRig(t)
	k, v := r.draw(16), r.draw(16)
	cache := &attn.Cache{K: r.f32(nil, 1, 2, 1, 8), V: r.f32(nil, 1, 2, 1, 8)}
	write := &attn.KVWriteArgs{K: r.f32(k, 2, 1, 8), V: r.f32(v, 2, 1, 8), Slots: r.ints(1, 0)}
	r.ok(r.ctx.RoPEWrite(cache, &attn.RoPEArgs{Positions: r.ints(3, 11), Theta: 100}, write, r.stream))
	r.near(cache.K, slices.Concat(rotated(k[8:], 11), rotated(k, 3)))
	r.near(cache.V, slices.Concat(v[8:], v[:8]))
}

func TestRMSNorm(t *testing.T) {
	r := newRig(t)
	x, weight, want := r.draw(24), r.draw(24), make([]float64, 24)
	for i := range want {
		want[i] = x[i] / math.Sqrt(dot(x, x)/24+0.25) * (1 + weight[i])
	}
	norm := &attn.RMSNormArgs{
		Flags: attn.RMSNormOnePlusWeight, Epsilon: 0.25,
		X: r.f32(x, 1, 24), Weight: r.f32(weight, 24), Out: r.f32(nil, 1, 24),
	}
	r.ok(r.ctx.RMSNorm(norm, r.stream))
	r.near(norm.Out, want)
}

func TestGate(t *testing.T) {
	r := newRig(t)
	gate, up, want := r.draw(24), r.draw(24), make([]float64, 24)
	for i, x := range gate {
		want[i] = x / 2 * (1 + math.Erf(x/math.Sqrt2)) * up[i]
	}
	gating := &attn.GateArgs{
		Activation: attn.ActivationGELU, Gate: r.f32(gate, 2, 12), Up: r.f32(up, 2, 12), Out: r.f32(nil, 2, 12),
	}
	r.ok(r.ctx.Gate(gating, r.stream))
	r.near(gating.Out, want)
}

func TestGather(t *testing.T) {
	r := newRig(t)
	lookup := &attn.GatherArgs{
		Table: r.f32([]float64{1, 2, 3, 4}, 2, 2), IDs: put(r, attn.I64, []int64{1, 5, 0}), Out: r.f32(nil, 3, 2),
	}
	r.ok(r.ctx.Gather(lookup, r.stream))
	r.near(lookup.Out, []float64{3, 4, 0, 0, 1, 2})
	r.refused(r.ctx.Check(), attn.DeviceFault, "5")
}

func TestSegmentMatmul(t *testing.T) {
	r := newRig(t)
	product := &attn.SegmentMatmulArgs{
		X:       r.f32([]float64{1, 2, 3, 4, 5, 6}, 3, 2),
		Weights: r.f32([]float64{1, 0, 0, 1, 0, 1, 10, 0}, 2, 2, 2),
		Offsets: r.ints(0, 2, 3), Adapters: r.ints(1, 0), Scale: 2,
		Out: r.f32([]float64{1, 1, 1, 1, 1, 1}, 3, 2),
	}
	r.ok(r.ctx.SegmentMatmul(product, r.stream))
	r.near(product.Out, []float64{41, 3, 81, 7, 11, 13})
}

func TestSample(t *testing.T) {
	r := newRig(t)
	logits := []float64{0, math.Log(3), -1, math.Log(2)}
	sampling := &attn.SampleArgs{Logits: r.f32(logits, 1, 4), Tokens: r.ints(9)}
	r.ok(r.ctx.Sample(sampling, r.stream))
	r.equal(sampling.Tokens, 1)

	sampling.Temperature, sampling.TopK = 0.5, 2
	sampling.Seeds, sampling.Probabilities = r.ints(7), r.f32(nil, 1, 4)
	r.ok(r.ctx.Sample(sampling, r.stream))
	r.near(sampling.Probabilities, []float64{0, 9.0 / 13, 0, 4.0 / 13})
	if token := get[int32](r, sampling.Tokens)[0]; token != 1 && token != 3 {
		t.Errorf("drew token %d, which top_k removes", token)
	}
}

func TestFlagsMakeZeroAValueInOperators(t *testing.T) {
	r := newRig(t)
	one := func(value float64, shape ...int) *attn.Tensor { return r.f32([]float64{value}, shape...) }
	for flags, want := range map[attn.RMSNormFlags]float64{0: 1e-4 / math.Sqrt(1.01e-6), attn.RMSNormLiteralEpsilon: 1} {
		norm := &attn.RMSNormArgs{Flags: flags, X: one(1e-4, 1, 1), Weight: one(1, 1), Out: r.f32(nil, 1, 1)}
		r.ok(r.ctx.RMSNorm(norm, r.stream))
		r.near(norm.Out, []float64{want})
	}
	for flags, want := range map[attn.SegmentMatmulFlags]float64{0: 16, attn.SegmentMatmulLiteralScale: 10} {
		product := &attn.SegmentMatmulArgs{Flags: flags, X: one(2, 1, 1), Weights: one(3, 1, 1, 1), Out: one(10, 1, 1)}
		r.ok(r.ctx.SegmentMatmul(product, r.stream))
		r.near(product.Out, []float64{want})
	}
	for flags, want := range map[attn.SampleFlags][]float64{0: {0.25, 0.75}, attn.SampleLiteralTopP: {0, 1}} {
		sampling := &attn.SampleArgs{
			Flags: flags, Temperature: 1, Logits: r.f32([]float64{0, math.Log(3)}, 1, 2), Probabilities: r.f32(nil, 1, 2),
		}
		r.ok(r.ctx.Sample(sampling, r.stream))
		r.near(sampling.Probabilities, want)
	}
}

func TestChainVerify(t *testing.T) {
	r := newRig(t)
	chain := &attn.ChainVerifyArgs{ // the target is certain of tokens 2, 0 and 1
		DraftTokens:         put(r, attn.I32, []int32{2, 1}, 1, 2),
		TargetProbabilities: r.f32([]float64{0, 0, 1, 1, 0, 0, 0, 1, 0}, 1, 3, 3),
		Seeds:               r.ints(7),
		Tokens:              put(r, attn.I32, []int32{9, 9, 9}, 1, 3),
		Rejected:            r.ints(9),
	}
	r.ok(r.ctx.ChainVerify(chain, r.stream))
	r.equal(chain.Tokens, 2, 0, -1)
	r.equal(chain.Rejected, 1)
}

package attn_test

import (
	"math"
	"testing"

	"libattn.example/attn"
)

func TestTopK(t *testing.T) {
	r := newRig(t)
	ranking := &attn.TopKArgs{
		Scores:  r.f32([]float64{5, 9, 5, math.NaN(), 1, 2, 3, 4}, 2, 4),
		Indices: put(r, attn.I32, make([]int32, 4), 2, 2), Values: r.f32(nil, 2, 2),
	}
	r.ok(r.ctx.TopK(ranking, r.stream))
	r.equal(ranking.Indices, 0, 1, 2, 3)
	r.near(ranking.Values, []float64{5, 9, 3, 4})

	ranking.Lengths, ranking.PageSize = r.ints(4, 1), 2
	r.refused(r.ctx.TopK(ranking, r.stream), attn.InvalidArgument, "ranking.page_size")
	ranking.Pages = put(r, attn.I32, []int32{7, 0, 3, 0}, 2, 2)
	r.ok(r.ctx.TopK(ranking, r.stream))
	r.equal(ranking.Indices, 14, 15, 6, -1)
}

// An entry weighs channel 0 of the group before by 1 and 1, and channel 1 of its own by 1 and 3.
func TestCompress(t *testing.T) {
	r := newRig(t)
	compression := &attn.CompressArgs{
		Flags: attn.CompressOverlap, Ratio: 2, KVLens: r.ints(3), Slots: r.ints(0),
		X: r.f32([]float64{1, 4, 2, 8, 3, 6}, 3, 2), Gate: r.f32(make([]float64, 6), 3, 2),
		Bias: r.f32([]float64{0, 0, 0, math.Log(3)}, 2, 2), State: r.f32(nil, 1, 4, 2, 2),
		Out: r.f32(nil, 3, 1), Entries: r.ints(9, 9, 9),
	}
	r.ok(r.ctx.Compress(compression, r.stream))
	r.near(compression.Out, []float64{0, 7, 0})
	r.equal(compression.Entries, -1, 0, -1)

	compression.KVLens, compression.X = r.ints(6), r.f32([]float64{4, 5, 0, 2, 0, 1}, 3, 2)
	r.ok(r.ctx.Compress(compression, r.stream))
	r.near(compression.Out, []float64{4, 0, 2})
	r.equal(compression.Entries, 1, -1, 2)

	compression.Slots = r.ints(1)
	r.ok(r.ctx.Compress(compression, r.stream))
	r.equal(compression.Entries, -1, -1, -1)
	r.fault(r.ctx.Check(), attn.FaultSlot)
}

// One request of seven tokens, whose pages of four are 1 and 0.
const sparseKeys, sparsePage = 7, 4

func (r *rig) sparsePlaces() (table, slots *attn.Tensor) {
	return put(r, attn.I32, []int32{1, 0}, 1, 2), r.ints(4, 5, 6, 7, 0, 1, 2)
}

// bestKeys lists three keys for each of the last two tokens, by an indexer of two heads.
func (r *rig) bestKeys(flags attn.IndexFlags) *attn.Tensor {
	table, slots := r.sparsePlaces()
	cache := &attn.Cache{K: r.f32(nil, 2, sparsePage, 1, 2), Pages: table}
	keys := r.f32([]float64{9, 0, 1, 0, 0, 3, 0, 0, 2, 0, 0, 5, 7, 0}, sparseKeys, 1, 2)
	r.ok(r.ctx.KVWrite(cache, &attn.KVWriteArgs{K: keys, Slots: slots}, r.stream))

	device, err := r.ctx.Target()
	r.ok(err)
	support, err := attn.IndexQuery(&device,
		&attn.IndexConfig{Heads: 2, Dim: 2, QDType: attn.F32, MaxTokens: 2, MaxKVLen: sparseKeys})
	r.ok(err)
	indexing := &attn.IndexArgs{
		Flags: flags, KVLens: r.ints(sparseKeys), MaxKVLen: sparseKeys,
		Q: r.f32([]float64{1, 0, 0, 1, 1, 0, 0, 1}, 2, 2, 2), Weights: r.f32([]float64{1, 1, 1, -1}, 2, 2),
		Selected: put(r, attn.I32, make([]int32, 6), 2, 1, 3),
		Scratch:  r.tensor(r.ctx.Alloc(attn.U8, int(support.ScratchBytes))),
	}
	r.ok(r.ctx.Index(cache, indexing, r.stream))
	return indexing.Selected
}

// rowsOf656Bytes is DeepSeek V3.2's cache: 512 e4m3 codes, 4 f32 scales, and 64 bf16 channels.
func (r *rig) rowsOf656Bytes(table *attn.Tensor) *attn.Cache {
	pool := r.tensor(r.ctx.Alloc(attn.U8, 2, sparsePage, 1, 656))
	part := func(dtype attn.DType, offset, width int) *attn.Tensor {
		row := 656 / int(dtype.Size())
		return r.tensor(pool.ViewAs(dtype, offset, []int{2, sparsePage, 1, width},
			[]int{sparsePage * row, row, row, 1}))
	}
	codes, scales := part(attn.E4M3, 0, 512), part(attn.F32, 512, 4)
	return &attn.Cache{
		K: codes, KScales: scales, KTail: part(attn.BF16, 528, 64),
		V: codes, VScales: scales, Pages: table,
	}
}

// latentAttention is that of one head over some of the rows.
func latentAttention(q, rows []float64, keys []int) []float64 {
	out, sum := make([]float64, 512), 0.0
	for _, key := range keys {
		row, score := rows[key*576:][:576], 0.0
		for c := range row {
			score += q[c] * row[c] / 24
		}
		sum += math.Exp(score)
		for c := range out {
			out[c] += math.Exp(score) * row[c]
		}
	}
	for c := range out {
		out[c] /= sum
	}
	return out
}

func TestAttentionOverTheIndexersTokens(t *testing.T) {
	const heads = 16
	r := newRig(t)
	table, slots := r.sparsePlaces()
	cache := r.rowsOf656Bytes(table)
	// Each group has sevenths of its largest value, so its codes are exact multiples of 64.
	rows := make([]float64, sparseKeys*576)
	for i := range rows {
		eighths := r.random.IntN(15) - 7
		if i%64 == 0 {
			eighths = 7
		}
		rows[i] = math.Ldexp(float64(eighths), -3-i%576/128)
	}
	r.ok(r.ctx.KVWrite(cache, &attn.KVWriteArgs{K: r.f32(rows, sparseKeys, 1, 576), Slots: slots}, r.stream))

	queries, best := r.draw(2*heads*576), [][]int{{0, 2, 5}, {0, 4, 6}}
	var want []float64
	for i := range 2 * heads {
		want = append(want, latentAttention(queries[i*576:], rows, best[i/heads])...)
	}
	for _, way := range []struct {
		plan   attn.PlanFlags
		index  attn.IndexFlags
		listed []int32
	}{
		{attn.PlanCausal, 0, []int32{0, 2, 5, 0, 4, 6}},
		{attn.PlanSelectedSlots, attn.IndexSlots, []int32{4, 6, 1, 4, 0, 2}},
	} {
		plan := r.plan(attn.Config{
			Flags: way.plan, QHeads: heads, KVHeads: 1, QKDim: 576, VDim: 512, QDType: attn.F32,
			KDType: attn.E4M3, ScaleGroup: 128, TailDType: attn.BF16, PageSize: sparsePage,
			PageBudget: 3, SelectionSize: 1, MaxRequests: 1, MaxTokens: 2,
		})
		args := &attn.Args{
			Q: r.f32(queries, 2, heads, 576), Out: r.f32(nil, 2, heads, 512), SelectedPages: r.bestKeys(way.index),
		}
		r.equal(args.SelectedPages, way.listed...)
		r.ok(plan.Schedule(&attn.Batch{Requests: 1, QLen: 2, KVLen: sparseKeys}, r.stream))
		r.ok(plan.Run(cache, args, r.stream))
		r.near(args.Out, want)
		r.ok(plan.Check())
	}
}

func TestViewAsStaysWithinItsTensor(t *testing.T) {
	r := newRig(t)
	bytes := put(r, attn.U8, []uint8{9, 9, 9, 9, 1, 1, 0, 0, 9, 9, 9})
	r.equal(r.tensor(bytes.ViewAs(attn.I32, 4, []int{1}, nil)), 257)
	_, err := bytes.ViewAs(attn.I32, 4, []int{2}, nil)
	r.refused(err, attn.InvalidArgument, "shape: the view spans 2 elements, and the tensor has 1")
	_, err = bytes.ViewAs(attn.I32, 12, []int{0}, nil)
	r.refused(err, attn.InvalidArgument, "offset")
	_, err = bytes.ViewAs(attn.I32, 1, []int{1}, nil)
	r.refused(err, attn.InvalidArgument, "address")
	_, err = bytes.ViewAs(99, 0, []int{1}, nil)
	r.refused(err, attn.InvalidArgument, "dtype")
}

package attn_test

import (
	"math"
	"testing"

	"libattn.example/attn"
)

// A probe has one head of one channel, queries and keys of 0, and 8 values that count from 1. So an
// output is the mean of j + 1 over the keys that its query sees.
type probe struct {
	*rig
	plan  *attn.Plan
	cache attn.Cache
	args  attn.Args
}

// newProbe gives each of two requests one page of 4.
func newProbe(r *rig, config attn.Config, rows int) *probe {
	config.QHeads, config.QKDim, config.QDType = 1, 1, attn.F32
	config.PageSize, config.MaxRequests, config.MaxTokens = 4, 2, 4
	zeros := make([]float64, 8)
	p := &probe{
		rig: r, plan: r.plan(config),
		cache: attn.Cache{
			Layout: attn.LayoutCSR, Pages: r.ints(0, 1),
			K: r.f32(zeros, 2, 4, 1, 1), V: r.f32([]float64{1, 2, 3, 4, 5, 6, 7, 8}, 2, 4, 1, 1),
		},
		args: attn.Args{Q: r.f32(zeros, rows, 1, 1), Out: r.f32(zeros, rows, 1, 1)},
	}
	p.cache.Starts, p.cache.Ends = r.indptr(0, 1, 2)
	return p
}

func (p *probe) gives(batch attn.Batch, want ...float64) {
	p.Helper()
	p.ok(p.plan.Schedule(&batch, p.stream))
	p.ok(p.plan.Run(&p.cache, &p.args, p.stream))
	p.near(p.args.Out, want)
}

func TestARequestEndsWithItsPartOfTheList(t *testing.T) {
	p := newProbe(newRig(t), attn.Config{}, 2)
	p.gives(attn.Batch{QLen: 1, KVLens: p.ints(4, 4)}, 2.5, 6.5)
	p.gives(attn.Batch{QLen: 1, KVLens: p.ints(8, 4)}, math.NaN(), 6.5)
	p.fault(p.plan.Check(), attn.FaultTable)
}

func TestARunWritesItsNewKeys(t *testing.T) {
	p := newProbe(newRig(t), attn.Config{Inputs: attn.InputNewKV}, 2)
	p.args.NewK, p.args.NewV = p.args.Q, p.f32([]float64{14, 22}, 2, 1, 1)
	p.gives(attn.Batch{Requests: 2, QLen: 1, KVLen: 4}, 5, 10)
	p.near(p.cache.V, []float64{1, 2, 3, 14, 5, 6, 7, 22})
}

func TestVoidAndSpoiledRowsAreNaN(t *testing.T) {
	p, nan := newProbe(newRig(t), attn.Config{}, 2), math.NaN()
	p.ok(p.plan.Run(&p.cache, &p.args, p.stream))
	p.near(p.args.Out, []float64{nan, nan})
	p.fault(p.plan.Check(), attn.FaultNoSchedule)

	p.cache.Pages = p.ints(0, 99)
	p.gives(attn.Batch{Requests: 2, QLen: 1, KVLen: 4}, 2.5, nan)
	p.fault(p.plan.Check(), attn.FaultPageID)

	p.gives(attn.Batch{QOffsets: p.ints(0, 3), KVLen: 4}, nan, nan)
	p.fault(p.plan.Check(), attn.FaultTokenCount)
}

func TestAnOutputOverAnInputIsRefused(t *testing.T) {
	p := newProbe(newRig(t), attn.Config{}, 2)
	p.gives(attn.Batch{Requests: 2, QLen: 1, KVLen: 4}, 2.5, 6.5)
	for _, input := range []*attn.Tensor{p.args.Q, p.cache.K, p.cache.V} {
		p.args.Out = p.tensor(input.View(0, []int{2, 1, 1}, nil))
		p.refused(p.plan.Run(&p.cache, &p.args, p.stream), attn.InvalidArgument, "args.out")
	}
}

// A root and its two children follow one key. A slope of ln 2 halves a weight with each step back.
func TestALiBiMeasuresATreeByDepth(t *testing.T) {
	inputs := attn.InputMask | attn.InputPositions | attn.InputALiBi
	p := newProbe(newRig(t), attn.Config{Flags: attn.PlanMaskTail, Inputs: inputs}, 3)
	p.args.Mask = put(p.rig, attn.U8, []uint8{0b01_011_001, 0b1})
	p.args.ALiBiSlopes = p.f32([]float64{math.Ln2}, 1)
	p.gives(attn.Batch{Requests: 1, QLen: 3, KVLen: 4, Positions: p.ints(1, 2, 2)},
		(1+2*2)/3.0, (1+2*2+4*3)/7.0, (1+2*2+4*4)/7.0)
}

func TestFlagsMakeZeroAValue(t *testing.T) {
	p := newProbe(newRig(t), attn.Config{}, 2)
	batch, slots := attn.Batch{QLen: 1, KVLens: p.ints(4, 4)}, &attn.PlanSlotsArgs{Slots: p.ints(9, 9)}
	for flags, want := range map[attn.BatchFlags][]int32{0: {3, 7}, attn.BatchLiteralRequests: {-1, -1}} {
		batch.Flags = flags
		p.ok(p.plan.Schedule(&batch, p.stream))
		p.ok(p.plan.Slots(&p.cache, slots, p.stream))
		p.equal(slots.Slots, want...)
	}
	for flags, want := range map[attn.BatchAdvanceFlags]int32{0: 8, attn.BatchAdvanceLiteralQLen: 7} {
		advance := &attn.BatchAdvanceArgs{Flags: flags, KVLens: p.ints(10), Rejected: p.ints(3)}
		p.ok(p.ctx.BatchAdvance(advance, p.stream))
		p.equal(advance.KVLens, want)
	}
	p.args.Flags = attn.RunLiteralOutScale
	p.gives(attn.Batch{Requests: 2, QLen: 1, KVLen: 4}, 0, 0)
}

package attn_test

import (
	"testing"

	"libattn.example/attn"
)

func TestCausalConv(t *testing.T) {
	r := newRig(t)
	batch := &attn.StateBatch{QOffsets: r.ints(0, 2, 3), ReadSlots: r.ints(1, 0), HasState: r.ints(1, 0)}
	convolution := &attn.CausalConvArgs{
		X: r.f32([]float64{1, 2, 3}, 3, 1), Weight: r.f32([]float64{10, 1}, 1, 2),
		State: r.f32([]float64{9, 7}, 2, 1, 1), Out: r.f32(nil, 3, 1),
	}
	r.ok(r.ctx.CausalConv(batch, convolution, r.stream))
	r.near(convolution.Out, []float64{71, 12, 3})
	r.near(convolution.State, []float64{3, 2})
}

// Each token halves the state, and then moves it half of the way to its value.
func TestRecur(t *testing.T) {
	r := newRig(t)
	ones, halves := r.f32([]float64{1, 1}, 2, 1, 1), r.f32([]float64{0.5, 0.5}, 2, 1)
	batch := &attn.StateBatch{ReadSlots: r.ints(1), WriteSlots: r.ints(0)}
	recurrence := &attn.RecurArgs{
		Flags: attn.RecurNoSigmoid, Decay: attn.DecayFactor,
		Q: ones, K: ones, V: r.f32([]float64{6, 8}, 2, 1, 1), A: halves, B: halves,
		State: r.f32([]float64{9, 4}, 2, 1, 1, 1), Out: r.f32(nil, 2, 1, 1),
	}
	r.ok(r.ctx.Recur(batch, recurrence, r.stream))
	r.near(recurrence.Out, []float64{4, 5})
	r.near(recurrence.State, []float64{5, 4})

	batch.ReadSlots = r.ints(2)
	r.ok(r.ctx.Recur(batch, recurrence, r.stream))
	r.near(recurrence.State, []float64{5, 4})
	r.fault(r.ctx.Check(), attn.FaultSlot)
}

func TestRecurQuery(t *testing.T) {
	r := newRig(t)
	config := &attn.RecurConfig{Rule: attn.RuleMamba2, QKDim: 128, VDim: 64, DType: attn.BF16}
	support, err := attn.RecurQuery(&attn.Target{}, config)
	r.ok(err)
	same(r, support.Tier, attn.TierPlain)

	config.QKDim = 512
	_, err = attn.RecurQuery(&attn.Target{}, config)
	r.refused(err, attn.Unsupported, "config.qk_dim")
}

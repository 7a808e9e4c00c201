package attn_test

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"log"
	"math"
	"math/rand/v2"
	"os"
	"reflect"
	"strings"
	"testing"

	"libattn.example/attn"
)

// A rig is a context and a stream on the target. Its methods end the test at an unexpected error.
type rig struct {
	*testing.T
	ctx    *attn.Context
	stream *attn.Stream
	random *rand.Rand
}

// target is what ATTN_TEST_TARGET names, or else the first GPU if there is one.
var target attn.ContextOptions

func TestMain(m *testing.M) {
	targets := map[string]attn.ContextOptions{"cpu": {}, "cuda": {Device: attn.DeviceCUDA}}
	for name, arch := range map[string]attn.Arch{
		"sm75": attn.ArchSM75, "sm80": attn.ArchSM80, "sm86": attn.ArchSM86, "sm89": attn.ArchSM89,
	} {
		targets[name] = attn.ContextOptions{Device: attn.DeviceCUDA, ArchCap: arch}
	}
	usual := "cpu"
	if gpus, _ := attn.DeviceCUDA.Count(); gpus > 0 {
		usual = "cuda"
	}
	name := cmp.Or(os.Getenv("ATTN_TEST_TARGET"), usual)
	var known bool
	if target, known = targets[name]; !known {
		log.Fatalf("ATTN_TEST_TARGET is %q, not cpu, cuda, sm75, sm80, sm86 or sm89", name)
	}
	fmt.Println("target:", name)
	m.Run()
}

func testDevice() attn.Device { return target.Device }

func newRig(t *testing.T) *rig {
	ctx, err := attn.NewContext(&target)
	(&rig{T: t}).own(ctx, err)
	return rigOn(t, ctx, 0)
}

func rigOn(t *testing.T, ctx *attn.Context, seed uint64) *rig {
	stream, err := ctx.NewStream()
	r := &rig{t, ctx, stream, rand.New(rand.NewPCG(seed, 1))}
	r.own(stream, err)
	return r
}

func (r *rig) ok(err error) {
	r.Helper()
	if err != nil {
		r.Fatal(err)
	}
}

func (r *rig) own(handle io.Closer, err error) {
	r.Helper()
	r.ok(err)
	r.Cleanup(func() { handle.Close() })
}

func (r *rig) refused(err error, status attn.Status, words string) {
	r.Helper()
	if !errors.Is(err, status) || !strings.Contains(err.Error(), words) {
		r.Fatalf("got %v, want %v with %q", err, status, words)
	}
}

func (r *rig) fault(err error, want attn.Fault) {
	r.Helper()
	var failure *attn.Error
	if !errors.As(err, &failure) || failure.Fault != want {
		r.Fatalf("got %v, want %v", err, want)
	}
}

func (r *rig) tensor(tensor *attn.Tensor, err error) *attn.Tensor {
	r.Helper()
	r.own(tensor, err)
	return tensor
}

func (r *rig) plan(config attn.Config) *attn.Plan {
	r.Helper()
	plan, err := r.ctx.NewPlan(&config)
	r.own(plan, err)
	return plan
}

func put[E attn.Element](r *rig, dtype attn.DType, data []E, shape ...int) *attn.Tensor {
	r.Helper()
	if shape == nil {
		shape = []int{len(data)}
	}
	tensor := r.tensor(r.ctx.Alloc(dtype, shape...))
	r.ok(attn.Upload(r.ctx, data, tensor, r.stream))
	return tensor
}

func get[E attn.Element](r *rig, tensor *attn.Tensor) []E {
	r.Helper()
	desc, err := tensor.Describe()
	r.ok(err)
	data := make([]E, count(desc.Shape))
	r.ok(attn.Download(r.ctx, tensor, data, r.stream))
	return data
}

func count(shape []int) int {
	n := 1
	for _, extent := range shape {
		n *= extent
	}
	return n
}

func (r *rig) ints(values ...int32) *attn.Tensor { return put(r, attn.I32, values) }

// indptr gives a CSR list's starts and ends, as views of one tensor.
func (r *rig) indptr(offsets ...int32) (starts, ends *attn.Tensor) {
	all, shape := r.ints(offsets...), []int{len(offsets) - 1}
	return r.tensor(all.View(0, shape, nil)), r.tensor(all.View(1, shape, nil))
}

// floats makes an f32 or bf16 tensor. Without values, it holds NaN.
func (r *rig) floats(dtype attn.DType, values []float64, shape ...int) *attn.Tensor {
	r.Helper()
	singles, halves := make([]float32, count(shape)), make([]uint16, count(shape))
	for i := range singles {
		singles[i] = float32(math.NaN())
		if values != nil {
			singles[i] = float32(values[i])
		}
		halves[i] = uint16(math.Float32bits(singles[i]) >> 16)
	}
	if dtype == attn.BF16 {
		return put(r, dtype, halves, shape...)
	}
	return put(r, dtype, singles, shape...)
}

func (r *rig) f32(values []float64, shape ...int) *attn.Tensor {
	return r.floats(attn.F32, values, shape...)
}

// draw gives numbers in [-2, 2) that bf16 holds exactly.
func (r *rig) draw(n int) []float64 {
	values := make([]float64, n)
	for i := range values {
		values[i] = float64(r.random.IntN(256)-128) / 64
	}
	return values
}

// near compares an f32 or bf16 tensor with exact values, allowing for that type's rounding. NaN
// matches NaN.
func (r *rig) near(tensor *attn.Tensor, want []float64) {
	r.Helper()
	desc, err := tensor.Describe()
	r.ok(err)
	var got []float32
	tolerance := 1e-5
	if desc.DType == attn.BF16 {
		tolerance = 1.0 / 128
		for _, half := range get[uint16](r, tensor) {
			got = append(got, math.Float32frombits(uint32(half)<<16))
		}
	} else {
		got = get[float32](r, tensor)
	}
	if len(got) != len(want) {
		r.Fatalf("got %d elements, want %d", len(got), len(want))
	}
	for i, x := range want {
		bothNaN := math.IsNaN(x) && math.IsNaN(float64(got[i]))
		if !bothNaN && !(math.Abs(float64(got[i])-x) <= tolerance*max(1, math.Abs(x))) {
			r.Fatalf("element %d is %v, want %v", i, got[i], x)
		}
	}
}

func (r *rig) equal(tensor *attn.Tensor, want ...int32) {
	r.Helper()
	same(r, get[int32](r, tensor), want)
}

func same[T any](r *rig, got, want T) {
	r.Helper()
	if !reflect.DeepEqual(got, want) {
		r.Fatalf("got %v, want %v", got, want)
	}
}

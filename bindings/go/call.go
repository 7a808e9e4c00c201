package attn

// #include <attn.h>
import "C"

// A call is one trip into the library: the handles that must outlive it, and its outcome.
type call struct {
	held    []*lifetime
	refusal error // of an argument that has no form in C
	status  C.attn_status
	failure C.attn_error
}

func (c *call) ok() bool { return c.refusal == nil }

func (c *call) err() error {
	if c.status == C.ATTN_OK {
		return c.refusal
	}
	failure := goError(&c.failure)
	return &failure
}

// hold keeps a handle until release. A closed one is refused: as NULL it would pass for an option
// that was left out.
func (c *call) hold(life *lifetime, name, field string) bool {
	if !life.hold() {
		c.refusal = invalid("%s%s: is closed", name, field)
		return false
	}
	c.held = append(c.held, life)
	return true
}

func (c *call) release() {
	for _, life := range c.held {
		life.release()
	}
}

// axes converts a shape or its strides, which may be left out.
func (c *call) axes(values []int, rank int, name, field string) (raw [MaxRank]C.int64_t) {
	switch {
	case rank > MaxRank:
		c.refusal = invalid("%s.shape: must have at most %d axes, not %d", name, MaxRank, rank)
	case len(values) != 0 && len(values) != rank:
		c.refusal = invalid("%s%s: must have %d axes, not %d", name, field, rank, len(values))
	default:
		for i, value := range values {
			raw[i] = C.int64_t(value)
		}
	}
	return raw
}

func goAxes(raw []C.int64_t) []int {
	values := make([]int, len(raw))
	for i, value := range raw {
		values[i] = int(value)
	}
	return values
}

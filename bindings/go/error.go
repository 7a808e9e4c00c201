package attn

import "fmt"

func (e *Error) Error() string { return "attn: " + e.Status.Error() + ": " + e.Message }

// Unwrap gives the status, for tests such as errors.Is(err, attn.Unsupported).
func (e *Error) Unwrap() error { return e.Status }

func invalid(format string, args ...any) error {
	return &Error{Status: InvalidArgument, Message: fmt.Sprintf(format, args...)}
}

package attn

// #cgo pkg-config: attn
import "C"

import "fmt"

// The shared library that is loaded need not be the one that the program was built with.
func init() {
	v := Version()
	if major, minor := v/10000, v/100%100; major != VersionMajor || minor < VersionMinor {
		panic(fmt.Sprintf("attn: libattn is version %d.%d.%d, but this package needs %d.%d or a later %[4]d.x",
			major, minor, v%100, VersionMajor, VersionMinor))
	}
}

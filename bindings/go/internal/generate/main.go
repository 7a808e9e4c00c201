// Generate writes the constants, structs, calls and documentation of package attn from attn.h.
//
//	generate HEADER FOLDER
//
// It fails on any declaration that it does not understand, so none can be left out.
package main

import (
	"fmt"
	"go/format"
	"log"
	"os"
	"path/filepath"
	"strings"
)

const (
	notice    = "// Code generated from abi/attn.h by internal/generate. DO NOT EDIT.\n"
	cgoImport = "package attn\n\n// #include <attn.h>\nimport \"C\"\n"
)

// A file is Go source being written.
type file struct {
	*header
	strings.Builder
}

func (f *file) line(format string, args ...any) {
	fmt.Fprintf(f, format+"\n", args...)
}

func main() {
	log.SetFlags(0)
	if len(os.Args) != 3 {
		log.Fatal("usage: generate HEADER FOLDER")
	}
	text, err := os.ReadFile(os.Args[1])
	if err != nil {
		log.Fatal(err)
	}
	header := parse(string(text))
	for name, write := range map[string]func(*file){
		"calls":     (*file).writeCalls,
		"constants": (*file).writeConstants,
		"doc":       (*file).writeManual,
		"structs":   (*file).writeStructs,
	} {
		f := &file{header: header}
		f.line(notice)
		write(f)
		source, err := format.Source([]byte(f.String()))
		if err == nil {
			err = os.WriteFile(filepath.Join(os.Args[2], "generated_"+name+".go"), source, 0o666)
		}
		if err != nil {
			log.Fatalf("%s: %v", name, err)
		}
	}
}

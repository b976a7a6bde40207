// Package version names this build.
package version

import "runtime/debug"

// Version is set by the Makefile through the linker. Without that it is what the Go tool recorded.
var Version string

func init() {
	if Version != "" {
		return
	}
	Version = "devel"
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" && info.Main.Version != "(devel)" {
		Version = info.Main.Version
	}
}

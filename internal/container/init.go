package container

// The binary is static, so that it runs as the agent in any image.

// #cgo LDFLAGS: -static
import "C"

import (
	"os"

	"github.com/opencontainers/runc/libcontainer"
	_ "github.com/opencontainers/runc/libcontainer/nsenter" // makes the namespaces, before Go starts
)

// This runs in the child that libcontainer re-executes, inside the new namespaces.
// It sets the sandbox up and becomes the agent. It never returns.
func init() {
	if len(os.Args) == 2 && os.Args[1] == "init" && os.Getenv("_LIBCONTAINER_INITPIPE") != "" {
		libcontainer.Init()
	}
}

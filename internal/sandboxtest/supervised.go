package sandboxtest

import (
	"fmt"
	"os"
	"testing"

	"github.com/sandboxd/sandboxd/internal/launch"
	"github.com/sandboxd/sandboxd/internal/userns"
)

var host *launch.Host

// Supervised is the TestMain of a package whose tests run where its code does: as root of the supervisor's namespaces.
func Supervised(m *testing.M) {
	var err error
	if host, err = launch.Supervise(launch.Options{}); err != nil {
		fmt.Fprintln(os.Stderr, "these tests need a user namespace:", err)
		os.Exit(1)
	}
	os.Exit(m.Run())
}

// IDs returns the sandboxes' ids in a Supervised package.
func IDs(t testing.TB) userns.IDs {
	t.Helper()
	ids, err := host.IDs(false)
	if err != nil {
		t.Skipf("%v (`make test` sets them up)", err)
	}
	return ids
}

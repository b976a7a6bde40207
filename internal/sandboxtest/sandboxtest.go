// Package sandboxtest drives the built programs from tests, as a user would.
//
// It works within `make test`, which provides the programs, a registry of stand-in images, an ordinary user
// and that user's cgroups. Under a bare `go test`, a test that needs those is skipped.
package sandboxtest

import (
	"os"
	"path/filepath"
	"testing"
	"time"
)

// Patience is how long a test waits for what must happen. It allows for a loaded or emulated machine.
const Patience = 5 * time.Minute

// provided returns a variable that scripts/test sets.
func provided(t testing.TB, name string) string {
	t.Helper()
	value := os.Getenv("SANDBOXTEST_" + name)
	if value == "" {
		t.Skip("this test needs the set-up of `make test`")
	}
	return value
}

// Binary returns the path of the built sandboxd.
func Binary(t testing.TB) string {
	t.Helper()
	return filepath.Join(provided(t, "RUN"), "bin", "sandboxd")
}

// HubBinary returns the path of the built sandboxhub.
func HubBinary(t testing.TB) string {
	t.Helper()
	return filepath.Join(provided(t, "RUN"), "bin", "sandboxhub")
}

// TempDir is t.TempDir for a directory that will hold files of subordinate ids, which a test cannot remove.
// It goes when the whole run ends.
func TempDir(t testing.TB) string {
	t.Helper()
	dir, err := os.MkdirTemp(provided(t, "HOME"), "")
	if err != nil {
		t.Fatal(err)
	}
	return dir
}

// NeedRoot skips a test of package test/root unless root started the suite.
func NeedRoot(t testing.TB) {
	t.Helper()
	if os.Geteuid() != 0 {
		t.Skip("this test runs only when root starts `make test`")
	}
}

// WaitFor polls until done returns true, and fails the test if that takes longer than Patience.
func WaitFor(t testing.TB, what string, done func() bool) {
	t.Helper()
	deadline := time.Now().Add(Patience)
	for pause := time.Millisecond; !done(); pause = min(2*pause, 100*time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
		time.Sleep(pause)
	}
}

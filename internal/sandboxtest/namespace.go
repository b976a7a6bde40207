package sandboxtest

import (
	"os/exec"
	"strconv"
	"syscall"
	"testing"

	"github.com/sandboxd/sandboxd/internal/userns"
)

// Namespace is a user and a mount namespace that last as long as a test. In it the test's user is root,
// and has the same subordinate ids as a supervisor.
type Namespace struct {
	// Pid is a process in it.
	Pid int
	IDs userns.IDs
}

// NewNamespace makes one.
func NewNamespace(t testing.TB) Namespace {
	t.Helper()
	provided(t, "RUN")
	holder := exec.Command("sleep", "infinity")
	holder.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWUSER | syscall.CLONE_NEWNS}
	pid := Start(t, holder).Cmd.Process.Pid
	ids, err := userns.Map(pid)
	if err != nil {
		t.Fatal(err)
	}
	return Namespace{Pid: pid, IDs: ids}
}

// Enter changes a command so that it runs in the user and mount namespaces of a process, and returns it.
func Enter(pid int, cmd *exec.Cmd) *exec.Cmd {
	enter := exec.Command("nsenter", "--target", strconv.Itoa(pid), "--user", "--mount", "--preserve-credentials", cmd.Path)
	cmd.Path, cmd.Args, cmd.Err = enter.Path, append(enter.Args, cmd.Args[1:]...), enter.Err
	return cmd
}

// Package launch splits a command in two. The launcher is the user's own process: it gets a cgroup, re-executes
// itself, and passes on signals and the exit status. The supervisor is what it starts: pid 1 of new user, mount and
// pid namespaces, so that the kernel ends every sandbox with it.
package launch

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"runtime"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/sandboxd/sandboxd/internal/cgroups"
	"github.com/sandboxd/sandboxd/internal/userns"
)

// handoffVar names the descriptor that the supervisor reads its handoff from.
const handoffVar = "_SANDBOXD_HANDOFF"

// The supervisor's death signal follows the thread that started it. And as main keeps the first thread,
// no goroutine that joins a namespace or a cgroup can land on the thread that stands for the process.
func init() { runtime.LockOSThread() }

// Options says what kind of command is starting.
type Options struct {
	// LongLived commands start many sandboxes, so they pay once for a sealed copy of the binary.
	LongLived bool
}

// handoff is what the launcher could get. Whether a lack is fatal is for the supervisor to say, as it has the settings.
type handoff struct {
	IDs, Single  userns.IDs
	IDsError     string
	Cgroups      *cgroups.Tree
	CgroupsError string
}

// Supervise returns the Host in the supervisor. In the user's process it runs the same command line as the
// supervisor and exits with its status, or returns why it could not.
func Supervise(opts Options) (*Host, error) {
	if fd, err := strconv.Atoi(os.Getenv(handoffVar)); err == nil && os.Getpid() == 1 {
		return takeOver(os.NewFile(uintptr(fd), "handoff"))
	}
	status, err := launch(opts)
	if err != nil {
		return nil, err
	}
	os.Exit(status)
	return nil, nil
}

func launch(opts Options) (status int, retErr error) {
	signals := make(chan os.Signal, 4)
	signal.Notify(signals, unix.SIGINT, unix.SIGTERM, unix.SIGQUIT)
	if !signal.Ignored(unix.SIGHUP) { // as under nohup
		signal.Notify(signals, unix.SIGHUP)
	}
	defer signal.Stop(signals)

	h := handoff{Single: userns.Single()}
	var err error
	if h.Cgroups, err = cgroups.Acquire(); err != nil {
		h.CgroupsError = err.Error()
	}
	defer h.Cgroups.Release()

	cmd, pipe, err := start(opts)
	if err != nil {
		return 0, err
	}
	if h.IDs, err = userns.Map(cmd.Process.Pid); err != nil {
		h.IDsError = err.Error()
	}
	// A supervisor that is already gone has its own status to report.
	_ = json.NewEncoder(pipe).Encode(h)
	var failure string
	_ = json.NewDecoder(pipe).Decode(&failure)
	_ = pipe.Close()

	go func() {
		for sig := range signals {
			_ = cmd.Process.Signal(sig)
		}
	}()
	if err := cmd.Wait(); cmd.ProcessState == nil {
		return 0, err
	}
	if failure != "" {
		return 0, errors.New(failure)
	}
	if ws := cmd.ProcessState.Sys().(syscall.WaitStatus); ws.Signaled() {
		return 128 + int(ws.Signal()), nil
	}
	return cmd.ProcessState.ExitCode(), nil
}

// start runs the supervisor, which waits on the returned socket until its ids are mapped.
func start(opts Options) (*exec.Cmd, *os.File, error) {
	path := "/proc/self/exe"
	if sealed, err := sealedCopy(opts); err != nil {
		return nil, nil, fmt.Errorf("copy the binary into memory: %w", err)
	} else if sealed != nil {
		defer sealed.Close()
		path = fmt.Sprintf("/proc/self/fd/%d", sealed.Fd())
	}

	// The child's end is inherited under its own number: ExtraFiles would cover a file such as --config /dev/fd/3.
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM, 0)
	if err != nil {
		return nil, nil, os.NewSyscallError("socketpair", err)
	}
	defer unix.Close(pair[1])
	unix.CloseOnExec(pair[0])
	ours := os.NewFile(uintptr(pair[0]), "handoff")

	cmd := &exec.Cmd{
		Path: path, Args: os.Args, Env: append(os.Environ(), handoffVar+"="+strconv.Itoa(pair[1])),
		Stdin: os.Stdin, Stdout: os.Stdout, Stderr: os.Stderr,
		SysProcAttr: &syscall.SysProcAttr{
			Cloneflags: unix.CLONE_NEWUSER | unix.CLONE_NEWNS | unix.CLONE_NEWPID,
			Pdeathsig:  unix.SIGKILL,
			// An exec before the ids are mapped drops all but the ambient capabilities.
			AmbientCaps: everyCapability(),
		},
	}
	if err := cmd.Start(); err != nil {
		_ = ours.Close()
		return nil, nil, fmt.Errorf("create a user namespace: %w (%s)", err, namespaceFix())
	}
	return cmd, ours, nil
}

// everyCapability lists those of Linux 5.15.
func everyCapability() []uintptr {
	all := make([]uintptr, unix.CAP_CHECKPOINT_RESTORE+1)
	for i := range all {
		all[i] = uintptr(i)
	}
	return all
}

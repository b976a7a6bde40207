package container

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"sync"
	"time"

	"github.com/opencontainers/runc/libcontainer"
	"golang.org/x/sys/unix"

	"github.com/sandboxd/sandboxd/internal/agent"
	"github.com/sandboxd/sandboxd/internal/cgroups"
	"github.com/sandboxd/sandboxd/internal/fstree"
	"github.com/sandboxd/sandboxd/internal/seccomp"
)

const (
	// AgentThreads is how many pids an idle sandbox may take, and StartPids how many one that is starting may.
	AgentThreads = agent.Threads
	StartPids    = 4 * AgentThreads

	// startTimeout allows for a host that is emulated or swamped.
	startTimeout = 2 * time.Minute
)

// Spec is what a sandbox is made from.
type Spec struct {
	// Layers are the root's directories, the topmost first. Files lie over them.
	Layers []string
	Files  []File
	// Workspace and Tmp are an identity's directories. Without them the sandbox gets empty ones.
	Workspace, Tmp string
	UID, GID       int
	Groups         []int
	// Privileged keeps the capabilities that a system package manager needs.
	Privileged  bool
	Limits      cgroups.Limits
	MaxFileSize int64
}

// Sandbox is a started container whose agent waits for commands. Only Kill may be called concurrently.
type Sandbox struct {
	// Pid is the agent's.
	Pid int
	// Scratch holds all that the sandbox can write but for an identity's directories: the root's Upper directory,
	// Code, which it sees as CodeDir or else as /workspace, and Tmp, unless that is the identity's.
	Scratch, Upper, Code, Tmp string

	engine *Engine
	name   string
	staged string
	group  *cgroups.Group
	init   *libcontainer.Process
	reaped sync.Once
	socket *net.UnixConn
}

// Start makes a sandbox.
func (e *Engine) Start(spec *Spec) (_ *Sandbox, err error) {
	name := strconv.FormatUint(e.count.Add(1), 10)
	s := &Sandbox{engine: e, name: name, staged: filepath.Join(stage, name), Scratch: filepath.Join(e.scratch, "sandbox-"+name)}
	defer func() {
		// Each start copies our mount table, so roots left in it would slow all later ones.
		_ = unix.Unmount(s.root(), unix.MNT_DETACH)
		if err != nil {
			err = fmt.Errorf("start a sandbox: %w", errors.Join(err, s.Destroy()))
			go runtime.GC() // libcontainer leaves a failed start's descriptors to their finalizers
		}
	}()
	if s.group, err = e.cgroups.New(name); err != nil {
		return nil, err
	}
	if err := s.mountRoot(spec); err != nil {
		return nil, err
	}
	if err := s.startAgent(spec); err != nil {
		return nil, err
	}
	if err := s.loadFilters(spec.UID == 0 && !spec.Privileged); err != nil {
		return nil, err
	}
	// Nothing but our own code has run so far, and that need not be throttled.
	return s, s.SetLimits(spec.Limits)
}

func (s *Sandbox) startAgent(spec *Spec) error {
	var theirs *os.File
	var err error
	if s.socket, theirs, err = socketPair(); err != nil {
		return err
	}
	defer theirs.Close()
	c, err := libcontainer.Create(stateDir, s.name, s.config(spec))
	if err != nil {
		return err
	}
	// By then /proc/self/exe is the sealed copy of our binary that libcontainer ran.
	init := &libcontainer.Process{
		Init: true, Args: []string{"/proc/self/exe"}, Env: append(agent.Env(), "HOME=/"), Cwd: "/",
		UID: spec.UID, GID: spec.GID, AdditionalGroups: spec.Groups, ExtraFiles: []*os.File{theirs},
	}
	if err := s.group.Enter(func() error { return c.Start(init) }); err != nil {
		return err
	}
	s.init = init
	if s.Pid, err = init.Pid(); err != nil {
		return err
	}
	return c.Exec()
}

func socketPair() (ours *net.UnixConn, theirs *os.File, err error) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, nil, os.NewSyscallError("socketpair", err)
	}
	file, theirs := os.NewFile(uintptr(pair[0]), "socket"), os.NewFile(uintptr(pair[1]), "socket")
	defer file.Close()
	conn, err := net.FileConn(file)
	if err != nil {
		return nil, nil, errors.Join(err, theirs.Close())
	}
	return conn.(*net.UnixConn), theirs, nil
}

func (s *Sandbox) loadFilters(powerlessRoot bool) error {
	programs, err := seccomp.Programs(powerlessRoot)
	if err != nil {
		return err
	}
	_ = s.socket.SetDeadline(time.Now().Add(startTimeout)) // fails only on a closed socket
	defer func() { _ = s.socket.SetDeadline(time.Time{}) }()
	for _, program := range programs {
		if _, err := s.socket.Write(agent.Filter(program)); err != nil {
			return fmt.Errorf("the agent did not start: %w", err)
		}
	}
	for range programs {
		report, err := s.readReport()
		if err != nil {
			return fmt.Errorf("the agent did not start: %w", err)
		}
		if report.Status != 0 {
			return fmt.Errorf("load a seccomp filter: %w (the kernel needs CONFIG_SECCOMP_FILTER)", unix.Errno(report.Status))
		}
	}
	return nil
}

func (s *Sandbox) readReport() (agent.Report, error) {
	var b [agent.ReportSize]byte
	if _, err := io.ReadFull(s.socket, b[:]); err != nil {
		return agent.Report{}, err
	}
	return agent.ParseReport(b[:])
}

// SetLimits changes the limits. They are the commands': the agent's threads come on top.
func (s *Sandbox) SetLimits(limits cgroups.Limits) error {
	limits.Pids += AgentThreads
	return s.group.Set(limits)
}

// CPU is all the time that the sandbox has used.
func (s *Sandbox) CPU() time.Duration { return s.group.CPU() }

// Alive reports whether an idle sandbox's agent is still there, and has nothing to say.
func (s *Sandbox) Alive() bool {
	fds := []unix.PollFd{{Fd: int32(descriptor(s.socket)), Events: unix.POLLIN}}
	for {
		if n, err := unix.Poll(fds, 0); err != unix.EINTR {
			return n == 0
		}
	}
}

// descriptor is valid for as long as conn is open.
func descriptor(conn *net.UnixConn) (fd int) {
	raw, _ := conn.SyscallConn()
	fd = -1
	_ = raw.Control(func(own uintptr) { fd = int(own) })
	return fd
}

// Kill ends every process, whatever the agent does: the kernel ends a pid namespace with its pid 1.
func (s *Sandbox) Kill() {
	if s.init != nil {
		_ = s.init.Signal(unix.SIGKILL) // by pidfd; it may be gone already
	}
}

// Stop kills the sandbox, and returns once no process is left.
func (s *Sandbox) Stop() {
	s.reaped.Do(func() {
		if s.Kill(); s.init != nil {
			_, _ = s.init.Wait() // reports the kill
		}
	})
}

// Destroy stops the sandbox and removes all that it had.
func (s *Sandbox) Destroy() error {
	s.Stop()
	if s.socket != nil {
		_ = s.socket.Close()
	}
	// libcontainer keeps nothing but its state directory.
	return errors.Join(s.group.Remove(), fstree.RemoveAll(s.Scratch), fstree.RemoveAll(s.staged), fstree.RemoveAll(filepath.Join(stateDir, s.name)))
}

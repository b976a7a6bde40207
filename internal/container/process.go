package container

import (
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandboxd/sandboxd/internal/agent"
	"github.com/sandboxd/sandboxd/internal/cgroups"
)

// Command is a program to run in a sandbox.
type Command = agent.Command

// Exit is how a command, or one call to it, ended.
type Exit struct {
	cgroups.Usage
	// Code is 128 plus the signal's number if Signaled.
	Code     int
	Signaled bool
	// Answered means that the command still runs, and sent Code over its control socket.
	Answered bool
	// Died means that the sandbox itself ended, by Kill or otherwise. Dirty, that a later command would notice this one.
	Died, Dirty bool
}

// What wakes Wait. The first two index Process.output.
const (
	stdoutReady = iota
	stderrReady
	agentReady
	controlReady
)

// Process is a command that was started.
type Process struct {
	sandbox *Sandbox
	meter   *cgroups.Meter
	stdin   int // -1 once it is handed on
	feeder  *os.File
	output  [2]int
	control *net.UnixConn
	// events is an epoll instance that Go's own poller watches, so one goroutine serves all streams and holds no thread.
	events *os.File
	owned  []int
}

// Start runs a command. With control, its descriptor 3 is a socket for Send, on which it may answer with one byte.
func (s *Sandbox) Start(c Command, control bool) (_ *Process, err error) {
	p := &Process{sandbox: s, stdin: -1}
	defer func() {
		if err != nil {
			p.Close()
			err = fmt.Errorf("start a command: %w", err)
		}
	}()
	theirs, err := p.makePipes()
	if err != nil {
		return nil, err
	}
	watched := []int{stdoutReady: p.output[0], stderrReady: p.output[1], agentReady: descriptor(s.socket)}
	if control {
		var file *os.File
		if p.control, file, err = socketPair(); err != nil {
			return nil, err
		}
		defer file.Close()
		theirs, watched = append(theirs, int(file.Fd())), append(watched, descriptor(p.control))
	}

	p.meter = s.group.Meter()
	order := c.Start()
	n, _, err := s.socket.WriteMsgUnix(order, unix.UnixRights(theirs...), nil)
	if err == nil && n < len(order) {
		_, err = s.socket.Write(order[n:])
	}
	if err != nil {
		return nil, err
	}
	return p, p.watch(watched)
}

// makePipes returns the command's ends. We keep those open too: Wait then wakes for data only, not for each hang-up.
func (p *Process) makePipes() (theirs []int, err error) {
	for i := range 3 {
		var ends [2]int
		if err := unix.Pipe2(ends[:], unix.O_CLOEXEC); err != nil {
			return nil, os.NewSyscallError("pipe", err)
		}
		ours, other := ends[0], ends[1]
		if i == 0 {
			ours, other = other, ours
			p.stdin = ours
		} else {
			p.output[i-1], p.owned = ours, append(p.owned, ours)
		}
		theirs, p.owned = append(theirs, other), append(p.owned, other)
		// Opening /dev/stderr checks the pipe's mode, and the command is not its owner.
		_, err := unix.FcntlInt(uintptr(ours), unix.F_SETFL, unix.O_NONBLOCK)
		if err := errors.Join(err, unix.Fchmod(ours, 0o666)); err != nil {
			return nil, err
		}
	}
	return theirs, nil
}

func (p *Process) watch(fds []int) error {
	epoll, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return os.NewSyscallError("epoll_create", err)
	}
	_, err = unix.FcntlInt(uintptr(epoll), unix.F_SETFL, unix.O_NONBLOCK) // or NewFile would not poll it
	for source, fd := range fds {
		event := unix.EpollEvent{Events: unix.EPOLLIN, Fd: int32(source)}
		if source == controlReady {
			event.Events |= unix.EPOLLET // its hang-up must wake us once, not for ever
		}
		err = errors.Join(err, unix.EpollCtl(epoll, unix.EPOLL_CTL_ADD, fd, &event))
	}
	p.events = os.NewFile(uintptr(epoll), "epoll")
	return err
}

// Feed gives the command its input, which may be nil. A reader that blocks is left behind when the command ends.
func (p *Process) Feed(input io.Reader) {
	if p.stdin < 0 {
		return
	}
	if input == nil {
		_ = unix.Close(p.stdin)
	} else {
		pipe := os.NewFile(uintptr(p.stdin), "stdin")
		p.feeder = pipe
		go func() {
			_, _ = io.Copy(struct{ io.Writer }{pipe}, input) // the command need not read it
			_ = pipe.Close()
		}()
	}
	p.stdin = -1
}

// Send writes to the control socket. That fails once the command has ended, which Wait then reports.
func (p *Process) Send(request []byte) {
	send := func() { _, _ = p.control.Write(request) }
	if len(request) > 32<<10 { // it may not fit until the command, whose output we must read, takes some
		go send()
	} else {
		send()
	}
}

// Signal sends a signal to the command's process group, or to every process, by way of the agent.
func (p *Process) Signal(signal unix.Signal, all bool) {
	_, _ = p.sandbox.socket.Write(agent.Signal(byte(signal), all))
}

// CPU is the time used so far.
func (p *Process) CPU() time.Duration { return p.meter.CPU() }

// Remeter starts measuring anew, for another call to a command that answered.
func (p *Process) Remeter() { p.meter.Restart() }

var buffers = sync.Pool{New: func() any { return new([64 << 10]byte) }}

// Wait copies output until the command ends or answers. What the writers refuse is dropped.
func (p *Process) Wait(stdout, stderr io.Writer) Exit {
	buf := buffers.Get().(*[64 << 10]byte)
	defer buffers.Put(buf)
	writers := [...]io.Writer{stdout, stderr}
	pass := func(stream int) int {
		n, _ := unix.Read(p.output[stream], buf[:])
		if n > 0 {
			_, _ = writers[stream].Write(buf[:n])
		}
		return n
	}

	exit := p.pump(pass)
	// All writers may not be gone if the command only answered. But a pipe holds no more than this.
	for stream := range writers {
		for left := 1 << 20; left > 0; {
			n := pass(stream)
			if n <= 0 {
				break
			}
			left -= n
		}
	}
	return exit
}

func (p *Process) pump(pass func(stream int) int) Exit {
	raw, _ := p.events.SyscallConn()
	var events [4]unix.EpollEvent
	for {
		var n int
		_ = raw.Read(func(epoll uintptr) bool {
			var err error
			n, err = unix.EpollWait(int(epoll), events[:], 0)
			return n > 0 || err == unix.EINTR
		})
		for _, event := range events[:max(n, 0)] {
			switch event.Fd {
			case agentReady:
				return p.ended()
			case controlReady:
				var code [1]byte
				if n, _ := unix.Read(descriptor(p.control), code[:]); n == 1 {
					return Exit{Usage: p.meter.Read(), Code: int(code[0]), Answered: true}
				}
			default:
				pass(int(event.Fd))
			}
		}
	}
}

func (p *Process) ended() Exit {
	report, err := p.sandbox.readReport()
	if err != nil {
		p.sandbox.Stop()
		return Exit{Usage: p.meter.Read(), Code: 128 + int(unix.SIGKILL), Signaled: true, Died: true}
	}
	status := unix.WaitStatus(report.Status)
	exit := Exit{Usage: p.meter.Read(), Code: status.ExitStatus(), Dirty: report.Dirty}
	if status.Signaled() {
		exit.Code, exit.Signaled = 128+int(status.Signal()), true
	}
	if exit.CPU == 0 {
		exit.CPU = time.Duration(report.CPUMicros) * time.Microsecond
	}
	if exit.PeakMemory == 0 {
		exit.PeakMemory = report.MaxRSS
	}
	return exit
}

// Close frees the descriptors. It does not end the command.
func (p *Process) Close() {
	p.Feed(nil)
	for _, file := range []*os.File{p.feeder, p.events} {
		_ = file.Close() // fine on nil
	}
	if p.control != nil {
		_ = p.control.Close()
	}
	for _, fd := range p.owned {
		_ = unix.Close(fd)
	}
	p.owned = nil
}

package agent

import (
	"encoding/binary"
	"runtime"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// socket is the agent's end of its socket pair.
const socket = 3

// collectAfter is about how much garbage the agent lets pile up.
const collectAfter = 256 << 10

func init() {
	// The marker alone could be a job's variable, in a command that runs this binary.
	if _, ok := syscall.Getenv(marker); ok && unix.Getpid() == 1 {
		serve()
	}
}

type agent struct {
	oomScore int    // /proc/self/oom_score_adj
	ownScore []byte // what we inherited, which may be the least that is allowed
	clean    traces
	garbage  int

	command int // its pid, or 0
	report  Report
}

// serve never returns. When the supervisor closes the socket, or anything fails, it exits, and so ends the sandbox.
func serve() {
	unix.CloseOnExec(socket)
	var a agent
	wake, err := unix.Eventfd(0, unix.EFD_CLOEXEC|unix.EFD_NONBLOCK)
	must(err)
	// A sealed binary cannot be read, which makes us undumpable and our files in /proc root's. No command runs yet.
	must(unix.Prctl(unix.PR_SET_DUMPABLE, 1, 0, 0, 0))
	a.oomScore, err = unix.Open("/proc/self/oom_score_adj", unix.O_RDWR|unix.O_CLOEXEC, 0)
	must(err)
	a.ownScore = make([]byte, 8)
	n, err := unix.Read(a.oomScore, a.ownScore)
	must(err)
	a.ownScore = a.ownScore[:n]
	// Commands share our uid. This keeps them out of our memory and our descriptors.
	must(unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0))
	must(unix.Prctl(unix.PR_SET_NAME, uintptr(unsafe.Pointer(unsafe.StringData("sandboxd-agent\x00"))), 0, 0, 0))
	catchSignals(wake)
	a.clean = findTraces()

	fds := []unix.PollFd{{Fd: socket, Events: unix.POLLIN}, {Fd: int32(wake), Events: unix.POLLIN}}
	for {
		if _, err := unix.Poll(fds, -1); err == unix.EINTR {
			continue
		} else {
			must(err)
		}
		if fds[1].Revents != 0 {
			var count [8]byte
			_, _ = unix.Read(wake, count[:])
			a.reap()
		}
		if fds[0].Revents != 0 {
			a.obey(receive())
		}
	}
}

func must(err error) {
	if err != nil {
		unix.Exit(1)
	}
}

func receive() (kind uint32, body []byte, fds []int) {
	var header [headerSize]byte
	var control [64]byte
	n, controlSize, _, _, err := unix.Recvmsg(socket, header[:], control[:], unix.MSG_CMSG_CLOEXEC)
	must(err)
	if messages, _ := unix.ParseSocketControlMessage(control[:controlSize]); len(messages) > 0 {
		fds, _ = unix.ParseUnixRights(&messages[0])
	}
	fill(header[n:])
	body = make([]byte, binary.LittleEndian.Uint32(header[4:]))
	fill(body)
	return binary.LittleEndian.Uint32(header[:]), body, fds
}

func fill(b []byte) {
	for len(b) > 0 {
		n, err := unix.Read(socket, b)
		must(err)
		if n == 0 {
			unix.Exit(0)
		}
		b = b[n:]
	}
}

func (a *agent) obey(kind uint32, body []byte, fds []int) {
	a.garbage += 4*len(body) + 2048
	switch kind {
	case orderFilter:
		send(Report{Status: uint32(loadFilter(body))})
	case orderStart:
		a.start(body, fds)
	case orderSignal:
		if a.command != 0 {
			_ = unix.Kill(-a.command, unix.Signal(body[0]))
		}
	case orderSignalAll:
		_ = unix.Kill(-1, unix.Signal(body[0]))
	}
}

func send(r Report) {
	_, err := unix.Write(socket, r.encode())
	must(err)
}

func loadFilter(program []byte) unix.Errno {
	prog := unix.SockFprog{Len: uint16(len(program) / unix.SizeofSockFilter), Filter: (*unix.SockFilter)(unsafe.Pointer(&program[0]))}
	const flags = unix.SECCOMP_FILTER_FLAG_TSYNC | unix.SECCOMP_FILTER_FLAG_TSYNC_ESRCH
	_, _, errno := unix.RawSyscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, flags, uintptr(unsafe.Pointer(&prog)))
	return errno
}

// reap collects every child that has ended. Once the command is among them, it ends all the others and reports.
func (a *agent) reap() {
	for flags := unix.WNOHANG; ; {
		var status unix.WaitStatus
		var usage unix.Rusage
		pid, err := unix.Wait4(-1, &status, flags|unix.WALL, &usage)
		if err == unix.EINTR {
			continue
		}
		if pid <= 0 {
			if flags == 0 {
				a.finish()
			}
			return
		}
		a.report.CPUMicros += (usage.Utime.Nano() + usage.Stime.Nano()) / 1000
		a.report.MaxRSS = max(a.report.MaxRSS, int64(usage.Maxrss)<<10)
		if pid == a.command {
			a.report.Status, a.command, flags = uint32(status), 0, 0
			_ = unix.Kill(-1, unix.SIGKILL) // no fork can slip past this: the kernel holds the task list
		}
	}
}

func (a *agent) finish() {
	a.report.Dirty = findTraces() != a.clean
	send(a.report)
	a.report = Report{}
	if a.garbage > collectAfter {
		a.garbage = 0
		runtime.GC()
	}
}

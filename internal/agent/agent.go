package agent

import (
	"runtime"
	"syscall"
	"unsafe"
)

// socket is the agent's end of its socket pair.
const socket = 3

// collectAfter is about how much garbage the agent lets pile up.
const collectAfter = 256 << 10

func init() {
	// The marker alone could be a job's variable, in a command that runs this binary.
	if _, ok := syscall.Getenv(marker); ok && syscall.Getpid() == 1 {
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
	syscall.CloseOnExec(socket)
	var a agent
	wake, _, errno := syscall.RawSyscall(syscall.SYS_EVENTFD2, 0, syscall.O_CLOEXEC|syscall.O_NONBLOCK, 0)
	if errno != 0 {
		must(errno)
	}
	// A sealed binary cannot be read, which makes us undumpable and our files in /proc root's. No command runs yet.
	setDumpable(1)
	var err error
	a.oomScore, err = syscall.Open("/proc/self/oom_score_adj", syscall.O_RDWR|syscall.O_CLOEXEC, 0)
	must(err)
	a.ownScore = make([]byte, 8)
	n, err := syscall.Read(a.oomScore, a.ownScore)
	must(err)
	a.ownScore = a.ownScore[:n]
	// Commands share our uid. This keeps them out of our memory and our descriptors.
	setDumpable(0)
	_, _, _ = syscall.RawSyscall(syscall.SYS_PRCTL, syscall.PR_SET_NAME, uintptr(unsafe.Pointer(unsafe.StringData("sandboxd-agent\x00"))), 0)
	catchSignals(int(wake))
	a.clean = findTraces()

	fds := []pollFD{{fd: socket, events: pollIn}, {fd: int32(wake), events: pollIn}}
	for {
		if errno := poll(fds); errno == syscall.EINTR {
			continue
		} else if errno != 0 {
			must(errno)
		}
		if fds[1].revents != 0 {
			var count [8]byte
			_, _ = syscall.Read(int(wake), count[:])
			a.reap()
		}
		if fds[0].revents != 0 {
			a.obey(receive())
		}
	}
}

func must(err error) {
	if err != nil {
		syscall.Exit(1)
	}
}

func receive() (kind uint64, body []byte, fds []int) {
	var header [headerSize]byte
	var control [64]byte
	n, controlSize, _, _, err := syscall.Recvmsg(socket, header[:], control[:], syscall.MSG_CMSG_CLOEXEC)
	must(err)
	if messages, _ := syscall.ParseSocketControlMessage(control[:controlSize]); len(messages) > 0 {
		fds, _ = syscall.ParseUnixRights(&messages[0])
	}
	fill(header[n:])
	body = make([]byte, number(header[4:]))
	fill(body)
	return number(header[:4]), body, fds
}

func fill(b []byte) {
	for len(b) > 0 {
		n, err := syscall.Read(socket, b)
		must(err)
		if n == 0 {
			syscall.Exit(0)
		}
		b = b[n:]
	}
}

func (a *agent) obey(kind uint64, body []byte, fds []int) {
	a.garbage += 4*len(body) + 2048
	switch kind {
	case orderFilter:
		send(Report{Status: uint32(loadFilter(body))})
	case orderStart:
		a.start(body, fds)
	case orderSignal:
		if a.command != 0 {
			_ = syscall.Kill(-a.command, syscall.Signal(body[0]))
		}
	case orderSignalAll:
		_ = syscall.Kill(-1, syscall.Signal(body[0]))
	}
}

func send(r Report) {
	_, err := syscall.Write(socket, r.encode())
	must(err)
}

// reap collects every child that has ended. Once the command is among them, it ends all the others and reports.
func (a *agent) reap() {
	for flags := syscall.WNOHANG; ; {
		var status syscall.WaitStatus
		var usage syscall.Rusage
		pid, err := syscall.Wait4(-1, &status, flags|waitAll, &usage)
		if err == syscall.EINTR {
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
			_ = syscall.Kill(-1, syscall.SIGKILL) // no fork can slip past this: the kernel holds the task list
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

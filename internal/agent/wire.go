// Package agent is pid 1 of every sandbox. It forks one command at a time, reaps, and reports.
// The supervisor does not trust it: limits and kills are enforced from outside.
//
// The agent takes over in this package's init. As it imports little but syscall, not even strings, Go runs that before
// the init of nearly every other package, which saves each sandbox their time and their memory. A test guards that.
package agent

import "errors"

// Env makes the binary the agent. With one P and no collections of its own accord, Go needs no more threads,
// which it could not have at the pids limit.
func Env() []string { return []string{marker + "=1", "GOMAXPROCS=1", "GOGC=off"} }

const marker = "_SANDBOXD_AGENT"

// Threads is the room in the pids limit that the agent takes.
const Threads = 5

// An order is a kind and a length, 32 bits each, and that many bytes.
const (
	orderFilter    = iota + 1 // a BPF program to load
	orderStart                // a command; its descriptors come with the order
	orderSignal               // one byte: a signal for the command's process group
	orderSignalAll            // one byte: a signal for every process
	headerSize     = 8
)

func order(kind uint64, body []byte) []byte {
	b := appendNumber(make([]byte, 0, headerSize+len(body)), kind, 4)
	return append(appendNumber(b, uint64(len(body)), 4), body...)
}

// Filter orders a seccomp program to be loaded. The agent answers with a Report whose Status is an errno.
func Filter(program []byte) []byte { return order(orderFilter, program) }

// Signal orders a signal for the command's process group, or for all processes. It gets no answer.
func Signal(number byte, all bool) []byte {
	if all {
		return order(orderSignalAll, []byte{number})
	}
	return order(orderSignal, []byte{number})
}

// Command is a program to run. No field may hold a NUL.
type Command struct {
	Dir string
	// Args[0] may list alternatives, parted by "|". The first that is on PATH is run.
	Args, Env []string
}

// Start orders the command to be run, with the descriptors that are sent along as 0, 1, 2 and so on.
// The agent answers with a Report once the command, and all that it started, has ended.
func (c Command) Start() []byte {
	body := appendNumber(make([]byte, 0, 1024), uint64(len(c.Args)), 4)
	body = append(body, c.Dir...)
	for _, list := range [][]string{c.Args, c.Env} {
		for _, field := range list {
			body = append(append(body, 0), field...)
		}
	}
	return order(orderStart, body)
}

func parseCommand(body []byte) (c Command, ok bool) {
	if len(body) < 4 {
		return c, false
	}
	argc, fields := number(body[:4]), split(string(body[4:]), 0)
	if argc == 0 || argc >= uint64(len(fields)) {
		return c, false
	}
	return Command{Dir: fields[0], Args: fields[1 : 1+argc], Env: fields[1+argc:]}, true
}

// Report is the agent's only message.
type Report struct {
	// Status is as wait4 gives it.
	Status uint32
	// Dirty says that the command left something that a later one would notice.
	Dirty bool
	// CPUMicros and MaxRSS are what wait4 saw, for where the cgroup cannot tell.
	CPUMicros, MaxRSS int64
}

// ReportSize is the length of an encoded Report.
const ReportSize = 24

func (r Report) encode() []byte {
	b := appendNumber(make([]byte, 0, ReportSize), uint64(r.Status), 8)
	if r.Dirty {
		b[4] = 1
	}
	return appendNumber(appendNumber(b, uint64(r.CPUMicros), 8), uint64(r.MaxRSS), 8)
}

// ParseReport decodes what may come from an agent that a job has taken over.
func ParseReport(b []byte) (Report, error) {
	if len(b) != ReportSize {
		return Report{}, errors.New("the agent's report is cut short")
	}
	r := Report{Status: uint32(number(b[:4])), Dirty: b[4] != 0, CPUMicros: int64(number(b[8:16])), MaxRSS: int64(number(b[16:]))}
	if r.Status > 0xffff || uint64(r.CPUMicros|r.MaxRSS) >= 1<<50 {
		return Report{}, errors.New("the agent's report is out of range")
	}
	return r, nil
}

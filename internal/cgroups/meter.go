package cgroups

import (
	"bytes"
	"strconv"
	"time"

	"golang.org/x/sys/unix"
)

// Usage is what a group used while a Meter ran.
type Usage struct {
	CPU time.Duration
	// PeakMemory is zero where the kernel cannot tell.
	PeakMemory int64
	// OOMKilled and PidsRefused say that a limit bit.
	OOMKilled, PidsRefused bool
}

// chargeBatch is the step in which the kernel counts memory, so a small command may not show at all.
const chargeBatch = 256 << 10

type events struct{ oomKills, pidsRefused int64 }

// Meter measures a group from the moment it is made.
type Meter struct {
	group *Group
	cpu   time.Duration
	idle  int64 // memory that is not the command's: the agent's, and earlier commands' page cache
	peak  int   // on v2, a reset holds only for the descriptor that it was written to
	floor int64 // the peak so far, where it could not be reset
}

// Meter starts measuring. The memory that is in use now is taken for none of the command's.
func (g *Group) Meter() *Meter {
	if g == nil {
		return nil
	}
	current, peak := "memory.usage_in_bytes", "memory.max_usage_in_bytes"
	if g.tree.V2 {
		current, peak = "memory.current", "memory.peak"
	}
	m := &Meter{group: g, idle: g.number(current, ""), peak: g.open(peak, unix.O_RDWR)}
	if m.peak < 0 {
		m.peak = g.open(peak, unix.O_RDONLY)
	}
	m.Restart()
	return m
}

// Restart forgets the CPU time and the peak so far.
func (m *Meter) Restart() {
	if m == nil {
		return
	}
	m.cpu = m.group.CPU()
	if _, err := unix.Write(m.peak, []byte("0")); err != nil { // v2 before Linux 6.12
		m.floor = max(number(m.peak, ""), 1)
	}
}

// CPU is the time used since the meter started.
func (m *Meter) CPU() time.Duration {
	if m == nil {
		return 0
	}
	return m.group.CPU() - m.cpu
}

// Close ends the measuring.
func (m *Meter) Close() {
	if m != nil && m.peak >= 0 {
		_ = unix.Close(m.peak)
		m.peak = -1
	}
}

// Read returns the usage so far. It reports a limit that bit only once.
func (m *Meter) Read() Usage {
	if m == nil {
		return Usage{}
	}
	g := m.group
	usage := Usage{CPU: m.CPU()}
	if peak := number(m.peak, ""); peak > m.floor {
		usage.PeakMemory = max(peak-m.idle, chargeBatch)
		if peak >= g.limits.Memory { // the command pushed the older page cache out
			usage.PeakMemory = g.limits.Memory
		}
	}

	oomFile := "memory.oom_control"
	if g.tree.V2 {
		oomFile = "memory.events"
	}
	now := events{g.number(oomFile, "\noom_kill "), g.number("pids.events", "max ")}
	usage.OOMKilled, usage.PidsRefused = now.oomKills > g.events.oomKills, now.pidsRefused > g.events.pidsRefused
	g.events = now
	return usage
}

// CPU is all the time that the group has used.
func (g *Group) CPU() time.Duration {
	switch {
	case g == nil:
		return 0
	case g.tree.V2:
		return time.Duration(g.number("cpu.stat", "usage_usec ")) * time.Microsecond
	}
	return time.Duration(g.number("cpuacct.usage", ""))
}

// open returns -1 for a file that this kernel lacks, which then reads as zero.
func (g *Group) open(file string, mode int) int {
	fd, _ := unix.Openat(g.dir(file).FD, g.name+"/"+file, mode|unix.O_CLOEXEC, 0)
	return fd
}

func (g *Group) number(file, key string) int64 {
	fd := g.open(file, unix.O_RDONLY)
	defer unix.Close(fd)
	return number(fd, key)
}

// number reads the figure that follows key.
func number(fd int, key string) int64 {
	var buf [256]byte
	n, _ := unix.Pread(fd, buf[:], 0)
	_, rest, _ := bytes.Cut(buf[:max(n, 0)], []byte(key))
	digits, _, _ := bytes.Cut(rest, []byte("\n"))
	value, _ := strconv.ParseInt(string(digits), 10, 64)
	return value
}

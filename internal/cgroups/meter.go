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

type events struct{ oomKills, pidsRefused int64 }

// Meter measures a group from the moment it is made.
type Meter struct {
	group *Group
	cpu   time.Duration
	idle  int64 // memory that is not the command's: the agent's, and earlier commands' page cache
	peak  int   // on v2, a reset holds only for the descriptor that it was written to
	floor int64 // the peak so far, where it could not be reset
}

// Meter starts measuring. It takes the memory that is in use now for none of the command's, unless it is inherited.
func (g *Group) Meter(inherited *Meter) *Meter {
	if g == nil {
		return nil
	}
	m := &Meter{group: g, cpu: g.CPU()}
	current, peak := "memory.usage_in_bytes", "memory.max_usage_in_bytes"
	if g.tree.V2 {
		current, peak = "memory.current", "memory.peak"
	}
	if inherited != nil {
		m.idle = inherited.idle
	} else {
		m.idle = g.number(current, "")
	}
	m.peak = g.open(peak, unix.O_RDWR)
	if _, err := unix.Write(m.peak, []byte("0")); err != nil { // v2 before Linux 6.12
		_ = unix.Close(m.peak)
		m.peak = g.open(peak, unix.O_RDONLY)
		m.floor = number(m.peak, "")
	}
	return m
}

// CPU is the time used since the meter started.
func (m *Meter) CPU() time.Duration {
	if m == nil {
		return 0
	}
	return m.group.CPU() - m.cpu
}

// Stop ends the measuring. It is called once.
func (m *Meter) Stop() Usage {
	if m == nil {
		return Usage{}
	}
	g := m.group
	usage := Usage{CPU: m.CPU()}
	peak := number(m.peak, "")
	_ = unix.Close(m.peak)
	switch {
	case peak >= g.limits.Memory: // the command pushed the older page cache out
		usage.PeakMemory = g.limits.Memory
	case peak > m.floor:
		usage.PeakMemory = max(peak-m.idle, 0)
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

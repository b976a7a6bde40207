package cgroups

import (
	"bytes"
	"math"
	"strconv"
	"time"

	"golang.org/x/sys/unix"
)

// Usage is what a group used while a Meter ran.
type Usage struct {
	CPU time.Duration
	// PeakMemory is zero where the kernel cannot tell.
	PeakMemory int64
	// OutOfMemory says that a process was killed for want of memory, and OutOfPids that a fork was refused.
	OutOfMemory, OutOfPids Bite
}

// Bite says whose limit was reached, if any.
type Bite int

// The group's own, or one that it shares with others: the ceiling, or the host's.
const (
	Own Bite = iota + 1
	Shared
)

const (
	// chargeBatch is the step in which the kernel counts memory, so a small command may not show at all.
	chargeBatch = 256 << 10
	// nearLimit is how far below its limit a group can be when a charge fails.
	nearLimit = 2 << 20
)

// The files that are read for each command stay open. One that this kernel lacks is -1, and reads as zero.
const (
	memoryNow = iota
	memoryPeak
	memoryEvents
	pidsEvents
	cpuUsed
)

type gauges [cpuUsed + 1]int

var noGauges = gauges{-1, -1, -1, -1, -1}

func (g *Group) openGauges() {
	files := [...]string{"memory.usage_in_bytes", "memory.max_usage_in_bytes", "memory.oom_control", "pids.events", "cpuacct.usage"}
	if g.tree.V2 {
		files = [...]string{"memory.current", "memory.peak", "memory.events", "pids.events", "cpu.stat"}
	}
	g.gauges[memoryPeak] = g.open(files[memoryPeak], unix.O_RDWR)
	for i, file := range files {
		if g.gauges[i] < 0 {
			g.gauges[i] = g.open(file, unix.O_RDONLY)
		}
	}
}

func (g *Group) closeGauges() {
	for _, fd := range g.gauges {
		_ = unix.Close(fd)
	}
	g.gauges = noGauges
}

type events struct{ oomKills, ownOOMs, pidsRefused int64 }

// Meter measures a group from the moment it is made.
type Meter struct {
	group    *Group
	cpu      time.Duration
	idle     int64 // memory that is not the command's: the agent's, and earlier commands' page cache
	floor    int64 // the peak so far, where it could not be reset
	refusals int64 // the tree's
}

// Meter starts measuring. The memory that is in use now is taken for none of the command's.
func (g *Group) Meter() *Meter {
	if g == nil {
		return nil
	}
	m := &Meter{group: g, idle: math.MaxInt64}
	m.Restart()
	return m
}

// Restart forgets the CPU time and the peak so far.
func (m *Meter) Restart() {
	if m == nil {
		return
	}
	g := m.group
	m.idle = min(m.idle, number(g.gauges[memoryNow], "")) // page cache may have gone while the command waited
	m.cpu, m.refusals = g.CPU(), number(g.tree.refusals, "max ")
	if _, err := unix.Write(g.gauges[memoryPeak], []byte("0")); err != nil { // v2 before Linux 6.12
		m.floor = max(number(g.gauges[memoryPeak], ""), 1)
	}
}

// CPU is the time used since the meter started.
func (m *Meter) CPU() time.Duration {
	if m == nil {
		return 0
	}
	return m.group.CPU() - m.cpu
}

// Read returns the usage so far. It reports a limit that bit only once.
func (m *Meter) Read() Usage {
	if m == nil {
		return Usage{}
	}
	g := m.group
	usage, peak := Usage{CPU: m.CPU()}, number(g.gauges[memoryPeak], "")
	if peak > m.floor {
		usage.PeakMemory = max(peak-m.idle, chargeBatch)
		if peak >= g.limits.Memory { // the command pushed the older page cache out
			usage.PeakMemory = g.limits.Memory
		}
	}

	was, now := g.events, g.events
	now.oomKills, now.pidsRefused = number(g.gauges[memoryEvents], "\noom_kill "), number(g.gauges[pidsEvents], "max ")
	if now.oomKills > was.oomKills {
		now.ownOOMs = number(g.gauges[memoryEvents], "\noom ") // v1 has no such count
		usage.OutOfMemory = bite(now.ownOOMs > was.ownOOMs || !g.tree.V2 && peak+nearLimit >= g.limits.Memory)
	}
	if now.pidsRefused > was.pidsRefused {
		most := g.number("pids.peak") // from Linux 6.1
		usage.OutOfPids = bite(most == 0 || most >= int64(g.limits.Pids))
	} else if number(g.tree.refusals, "max ") > m.refusals {
		usage.OutOfPids = Shared
	}
	g.events = now
	return usage
}

func bite(own bool) Bite {
	if own {
		return Own
	}
	return Shared
}

// CPU is all the time that the group has used.
func (g *Group) CPU() time.Duration {
	switch {
	case g == nil:
		return 0
	case g.tree.V2:
		return time.Duration(number(g.gauges[cpuUsed], "usage_usec ")) * time.Microsecond
	}
	return time.Duration(number(g.gauges[cpuUsed], ""))
}

func (g *Group) open(file string, mode int) int {
	fd, _ := unix.Openat(g.dir(file).FD, g.name+"/"+file, mode|unix.O_CLOEXEC, 0)
	return fd
}

func (g *Group) number(file string) int64 {
	fd := g.open(file, unix.O_RDONLY)
	defer unix.Close(fd)
	return number(fd, "")
}

// number reads the figure that follows key.
func number(fd int, key string) int64 {
	if fd < 0 {
		return 0
	}
	var buf [256]byte
	n, _ := unix.Pread(fd, buf[:], 0)
	_, rest, _ := bytes.Cut(buf[:max(n, 0)], []byte(key))
	digits, _, _ := bytes.Cut(rest, []byte("\n"))
	value, _ := strconv.ParseInt(string(digits), 10, 64)
	return value
}

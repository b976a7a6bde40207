package cgroups

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"runtime"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// cpuPeriod is the kernel's default, in microseconds.
const cpuPeriod = 100000

// Limits are a group's. A zero field is left as it is.
type Limits struct {
	Memory int64
	CPUs   float64
	Pids   int
}

// Group is one sandbox's cgroup.
type Group struct {
	tree   *Tree
	name   string
	limits Limits
	gauges gauges
	events events // as at the end of the last Meter
}

// New makes a group with no limits yet.
func (t *Tree) New(name string) (*Group, error) {
	if t == nil {
		return nil, nil
	}
	g := &Group{tree: t, name: name, gauges: noGauges}
	for _, dir := range t.Dirs {
		if err := unix.Mkdirat(dir.FD, name, 0o755); err != nil {
			return nil, errors.Join(fmt.Errorf("make a cgroup in %s: %w", dir.Path, err), g.Remove())
		}
	}
	g.openGauges()
	return g, nil
}

// Path is where on v2 the group lies below Mountpoint. On v1 it is empty, and Enter does the placing.
func (g *Group) Path() string {
	if g == nil || !g.tree.V2 {
		return ""
	}
	return filepath.Join(strings.TrimPrefix(g.tree.Dirs[0].Path, Mountpoint), g.name)
}

// Enter calls start so that, on v1, the processes that it forks are born in the group.
//
// Moving a process waits for an RCU grace period, some 10 ms. A thread that moves itself does not,
// and v1 lets threads part. So start runs on a thread that joins the group, and ends afterwards.
func (g *Group) Enter(start func() error) error {
	if g == nil || g.tree.V2 {
		return start()
	}
	done := make(chan error, 1)
	go func() {
		runtime.LockOSThread()
		for _, dir := range g.tree.Dirs {
			if err := g.writeIn(dir, "tasks", "0"); err != nil {
				done <- err
				return
			}
		}
		done <- start()
	}()
	return <-done
}

// Set changes the limits that differ from the present ones.
func (g *Group) Set(want Limits) error {
	if g == nil {
		return nil
	}
	if want.Memory != 0 && want.Memory != g.limits.Memory {
		if err := g.setMemory(want.Memory); err != nil {
			return err
		}
		g.limits.Memory = want.Memory
	}
	if want.CPUs != 0 && want.CPUs != g.limits.CPUs {
		file, value := "cpu.cfs_quota_us", strconv.Itoa(max(int(math.Round(want.CPUs*cpuPeriod)), 1000))
		if g.tree.V2 {
			file = "cpu.max"
		}
		if err := g.write(file, value); err != nil {
			return err
		}
		g.limits.CPUs = want.CPUs
	}
	if want.Pids != 0 && want.Pids != g.limits.Pids {
		if err := g.write("pids.max", strconv.Itoa(want.Pids)); err != nil {
			return err
		}
		g.limits.Pids = want.Pids
	}
	return nil
}

// setMemory forbids swap too: with swap, a job at its limit pages out instead of ending.
func (g *Group) setMemory(limit int64) error {
	value := strconv.FormatInt(limit, 10)
	if g.tree.V2 {
		err := g.write("memory.swap.max", "0")
		if errors.Is(err, unix.ENOENT) {
			err = needNoSwap()
		}
		return errors.Join(err, g.write("memory.max", value))
	}
	// The limit on memory and swap together may never be below that on memory.
	files := []string{"memory.limit_in_bytes", "memory.memsw.limit_in_bytes"}
	if g.limits.Memory != 0 && limit > g.limits.Memory {
		files[0], files[1] = files[1], files[0]
	}
	for _, file := range files {
		err := g.write(file, value)
		if errors.Is(err, unix.ENOENT) && strings.Contains(file, "memsw") {
			err = needNoSwap()
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func needNoSwap() error {
	if swaps, _ := os.ReadFile("/proc/swaps"); bytes.Count(swaps, []byte("\n")) > 1 {
		return errors.New("the host has swap, and its cgroups cannot limit that (fix: boot with swapaccount=1, or run swapoff -a)")
	}
	return nil
}

// Remove deletes a group whose processes have ended.
func (g *Group) Remove() error {
	if g == nil {
		return nil
	}
	g.closeGauges()
	var errs []error
	for _, dir := range g.tree.Dirs {
		err := unix.Unlinkat(dir.FD, g.name, unix.AT_REMOVEDIR)
		// A task leaves its group a moment after it can be reaped.
		for pause := 100 * time.Microsecond; err == unix.EBUSY && pause < 4*time.Second; pause *= 2 {
			time.Sleep(pause)
			err = unix.Unlinkat(dir.FD, g.name, unix.AT_REMOVEDIR)
		}
		if err != nil && err != unix.ENOENT {
			errs = append(errs, fmt.Errorf("remove cgroup %s/%s: %w", dir.Path, g.name, err))
		}
	}
	return errors.Join(errs...)
}

// dir returns the hierarchy that has a file: its name starts with its controller's.
func (g *Group) dir(file string) Dir {
	controller, _, _ := strings.Cut(file, ".")
	return g.tree.Dirs[g.tree.Controllers[controller]]
}

func (g *Group) write(file, value string) error { return g.writeIn(g.dir(file), file, value) }

func (g *Group) writeIn(dir Dir, file, value string) error {
	fd, err := unix.Openat(dir.FD, g.name+"/"+file, unix.O_WRONLY|unix.O_CLOEXEC, 0)
	if err == nil {
		// The kernel gives up on lowering a limit at any signal.
		for _, err = unix.Write(fd, []byte(value)); err == unix.EINTR; {
			_, err = unix.Write(fd, []byte(value))
		}
		_ = unix.Close(fd)
	}
	if err != nil {
		return fmt.Errorf("write %s to %s: %w", value, filepath.Join(dir.Path, g.name, file), err)
	}
	return nil
}

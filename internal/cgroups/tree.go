// Package cgroups limits and meters sandboxes, on cgroup v2 and v1. It makes groups only below our own.
//
// A nil Tree, and the nil Groups that it makes, are valid: they limit nothing.
package cgroups

import (
	"crypto/rand"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"strings"

	oci "github.com/opencontainers/cgroups"
	"golang.org/x/sys/unix"
)

// Mountpoint is where the host has its cgroups.
const Mountpoint = "/sys/fs/cgroup"

// treePrefix starts the name of every tree, so that one left by a killed process can be told and removed.
const treePrefix = "sandboxd-tree-"

// Tree is the group that holds all of one process's sandboxes. It passes from launcher to supervisor as JSON.
type Tree struct {
	V2 bool
	// Dirs has an entry for each hierarchy, and Controllers says which of them serves a controller.
	Dirs        []Dir
	Controllers map[string]int

	// Set by SetCeiling, which must come before New.
	all      *Group
	refusals int // the file that counts forks refused at the ceiling, on v2 from Linux 6.11
}

// Dir is a tree's directory in one hierarchy. Its descriptor is inherited, and holds a lock while we live.
type Dir struct {
	Path string
	FD   int
}

// Acquire runs in the launcher. It makes a tree, and removes those whose processes are gone.
func Acquire() (*Tree, error) {
	if _, err := os.Stat(Mountpoint); err != nil {
		return nil, fmt.Errorf("%w (fix: mount cgroup2 there)", err)
	}
	t := &Tree{V2: oci.IsCgroup2UnifiedMode(), Controllers: map[string]int{}}
	acquire := t.acquireV1
	if t.V2 {
		acquire = t.acquireV2
	}
	if err := acquire(treePrefix + strings.ToLower(rand.Text()[:10])); err != nil {
		t.Release()
		return nil, err
	}
	return t, nil
}

// Version is 1 or 2, or 0 with no cgroups.
func (t *Tree) Version() int {
	switch {
	case t == nil:
		return 0
	case t.V2:
		return 2
	}
	return 1
}

func (t *Tree) acquireV1(name string) error {
	index := map[string]int{} // cpu and cpuacct often share a hierarchy
	var parents []string
	for _, controller := range []string{"memory", "cpu", "cpuacct", "pids"} {
		parent, err := oci.GetOwnCgroupPath(controller)
		if err != nil {
			return fmt.Errorf("cgroup v1 has no %s controller: %w (fix: boot with systemd.unified_cgroup_hierarchy=1)", controller, err)
		}
		if _, ok := index[parent]; !ok {
			index[parent] = len(parents)
			parents = append(parents, parent)
		}
		t.Controllers[controller] = index[parent]
	}
	for _, parent := range parents {
		if err := t.add(parent, name); err != nil {
			return fmt.Errorf("%w (cgroup v1 needs root once for each shell or service; fix: "+
				`for d in %s; do sudo install -d -o %d "$d/sandboxd" && echo $$ | sudo tee "$d/sandboxd/cgroup.procs"; done)`,
				err, strings.Join(parents, " "), os.Geteuid())
		}
	}
	return nil
}

// add makes and locks the tree's directory in parent.
func (t *Tree) add(parent, name string) error {
	// With the parent locked, nobody sweeps a tree between its making and its locking.
	guard, err := lock(parent, unix.LOCK_EX)
	if err != nil {
		return err
	}
	defer unix.Close(guard)
	stale, _ := filepath.Glob(filepath.Join(parent, treePrefix+"*"))
	for _, path := range stale {
		if fd, err := lock(path, unix.LOCK_EX|unix.LOCK_NB); err == nil {
			removeTree(path)
			_ = unix.Close(fd)
		}
	}

	path := filepath.Join(parent, name)
	if err := os.Mkdir(path, 0o755); err != nil {
		return err
	}
	fd, err := lock(path, unix.LOCK_EX)
	if err != nil {
		return errors.Join(err, os.Remove(path))
	}
	t.Dirs = append(t.Dirs, Dir{path, fd})
	return nil
}

func lock(dir string, how int) (int, error) {
	fd, err := unix.Open(dir, unix.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return -1, &os.PathError{Op: "open", Path: dir, Err: err}
	}
	if err := unix.Flock(fd, how); err != nil {
		_ = unix.Close(fd)
		return -1, &os.PathError{Op: "lock", Path: dir, Err: err}
	}
	return fd, nil
}

// removeTree is best effort: a group whose processes are still dying is left to the next start.
func removeTree(path string) {
	if unix.Rmdir(path) == nil {
		return
	}
	entries, _ := os.ReadDir(path)
	for _, entry := range entries {
		if entry.IsDir() {
			_ = unix.Rmdir(filepath.Join(path, entry.Name()))
		}
	}
	_ = unix.Rmdir(path)
}

// Inherit runs in the supervisor, and keeps the tree's descriptors from the programs that it starts.
func (t *Tree) Inherit() {
	if t == nil {
		return
	}
	for _, dir := range t.Dirs {
		unix.CloseOnExec(dir.FD)
	}
}

// Release runs in the launcher once the supervisor is gone, and removes the tree.
func (t *Tree) Release() {
	if t == nil {
		return
	}
	for _, dir := range t.Dirs {
		removeTree(dir.Path)
		_ = unix.Close(dir.FD)
	}
}

// SetCeiling limits all sandboxes together, so that the host outlives them.
func (t *Tree) SetCeiling(memory int64, pids int) error {
	if t == nil {
		return nil
	}
	t.all = &Group{tree: t, name: "."}
	t.refusals = t.all.open("pids.events.local", unix.O_RDONLY)
	return t.all.Set(Limits{Memory: memory, Pids: pids})
}

// FreePids is how many more processes the ceiling allows.
func (t *Tree) FreePids() int {
	if t == nil {
		return math.MaxInt
	}
	return t.all.limits.Pids - int(t.all.number("pids.current"))
}

package faults

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"
)

// stage is where the supervisor puts sandboxes' roots together.
const stage = "/dev/pts"

// check is what must hold after every fault: the next job works, no acknowledged file is lost, and nothing is left.
func (r *rig) check() {
	r.t.Helper()
	must(r.t, r.answers(r.t.Context(), "keeper", r.rand.IntN(1000)))
	for _, lost := range r.lostFiles() {
		r.t.Error(lost)
	}
	r.awaitNone("once the server is idle", r.leftovers)
}

// finish is check, and that a stop then takes away the rest.
func (r *rig) finish() {
	r.t.Helper()
	r.check()
	if code := r.Stop(); code != 0 {
		r.t.Errorf("the server stopped with exit code %d", code)
	}
	r.supervisor, r.atRest = 0, inventory{}
	r.awaitNone("after the stop", r.leftovers)
}

func (r *rig) awaitNone(when string, find func() []string) {
	r.t.Helper()
	deadline := time.Now().Add(*patience)
	for left := find(); len(left) > 0; left = find() {
		if time.Now().After(deadline) {
			r.t.Fatalf("left %s:\n%s", when, strings.Join(left, "\n"))
		}
		time.Sleep(10 * time.Millisecond)
	}
}

func (r *rig) lostFiles() (lost []string) {
	for f, content := range r.acked {
		if err := r.holds(r.t.Context(), f, content); err != nil {
			lost = append(lost, "lost file: "+err.Error())
		}
	}
	return lost
}

// inventory is what a supervisor holds even with no sandbox.
type inventory struct{ descriptors, mounts []string }

func (r *rig) inventory() (now inventory) {
	r.Client.CloseIdleConnections()
	for _, target := range descriptors(r.supervisor) {
		kind, _, _ := strings.Cut(target, ":[")
		now.descriptors = append(now.descriptors, kind)
	}
	// The host's other mounts may change for reasons of their own.
	now.mounts = slices.DeleteFunc(mountPoints(r.supervisor), func(point string) bool {
		return !strings.HasPrefix(point, stage) && !strings.HasPrefix(point, r.env.DataDir)
	})
	return now
}

// rest waits for a new server to be done with its start, and returns what it then holds.
func (r *rig) rest() (held inventory) {
	r.t.Helper()
	r.awaitNone("after the start", func() []string {
		left := slices.Concat(r.processes(), r.cgroups(), r.temporaryFiles())
		held = r.inventory()
		if sockets := surplus(held.descriptors, []string{"socket"}); slices.Contains(sockets, "socket") {
			left = append(left, "descriptor: a socket besides the listener")
		}
		return left
	})
	if len(held.descriptors) == 0 || len(held.mounts) == 0 {
		r.t.Fatalf("cannot look into the supervisor: %+v", held)
	}
	return held
}

func (r *rig) leftovers() []string {
	now := r.inventory()
	return slices.Concat(r.processes(), r.cgroups(), r.temporaryFiles(),
		label("mount", surplus(now.mounts, r.atRest.mounts)), label("descriptor", surplus(now.descriptors, r.atRest.descriptors)))
}

func (r *rig) processes() (left []string) {
	own := []int{r.env.Within}
	if !r.Ended() {
		own = append(own, r.Cmd.Process.Pid, r.supervisor)
	}
	for _, p := range descendants(os.Getpid()) {
		if !slices.Contains(own, p.pid) {
			left = append(left, fmt.Sprintf("process: %d %s", p.pid, p.name))
		}
	}
	return left
}

func (r *rig) cgroups() (left []string) {
	open := descriptors(r.supervisor)
	for _, tree := range r.trees {
		if slices.Contains(open, tree) {
			left = append(left, glob(tree+"/*/cgroup.procs")...)
		} else {
			left = append(left, glob(tree)...)
		}
	}
	return label("cgroup", left)
}

// seenBy is the way into a process's mount namespace.
func seenBy(pid int) string {
	if pid == 0 {
		return ""
	}
	return fmt.Sprintf("/proc/%d/root", pid)
}

func (r *rig) temporaryFiles() []string {
	data := seenBy(r.env.Within) + r.env.DataDir
	left := glob(r.tmp+"/*", data+"/images/staging/*", data+"/run/*/*")
	runs := glob(data + "/run/*")
	if r.supervisor != 0 {
		staged := seenBy(r.supervisor) + stage
		left, runs = append(left, glob(staged+"/[0-9]*", staged+"/state/*")...), runs[min(1, len(runs)):] // one is its own
	}
	return label("temporary file", append(left, runs...))
}

func glob(patterns ...string) (paths []string) {
	for _, pattern := range patterns {
		matches, _ := filepath.Glob(pattern)
		paths = append(paths, matches...)
	}
	return paths
}

// surplus returns what is in now more often than in before.
func surplus(now, before []string) []string {
	now = slices.Clone(now)
	for _, item := range before {
		if i := slices.Index(now, item); i >= 0 {
			now = slices.Delete(now, i, i+1)
		}
	}
	return now
}

func label(kind string, items []string) (labelled []string) {
	for _, item := range items {
		labelled = append(labelled, kind+": "+item)
	}
	return labelled
}

func TestTheCheckFindsEachKindOfLeftover(t *testing.T) {
	r := newRig(t, "").start()
	mount := func(args ...string) {
		r.runIn(r.supervisor, args[0], append(args[1:], "--no-mtab", stage+"/base/tmp")...)
	}
	ctx, leave := context.WithCancel(t.Context())
	running := background(func() error { return r.prints(ctx, "a", request{Command: "touch files/up; sleep 1000"}, "") })
	r.awaitFile(file{"a", "up"})
	mount("mount", "--types", "tmpfs", "planted")
	must(t, r.upload(ctx, file{"a", "gone"}, "acknowledged"))
	if got := r.Do(http.MethodDelete, "/v1/path?path=files/gone", "a", nil); got.Status != http.StatusOK {
		t.Fatalf("%s", got.Body)
	}

	found := "\n" + strings.Join(append(r.leftovers(), r.lostFiles()...), "\n")
	for _, kind := range []string{"process", "cgroup", "mount", "descriptor", "temporary file", "lost file"} {
		if !strings.Contains(found, "\n"+kind+": ") {
			t.Errorf("no %s is among:%s", kind, found)
		}
	}

	leave()
	<-running
	mount("umount")
	delete(r.acked, file{"a", "gone"})
	r.finish()
}

package faults

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"

	it "github.com/sandboxd/sandboxd/internal/imagefs/imagetest"
	"github.com/sandboxd/sandboxd/internal/sandboxtest"
)

func sleepers(count int) string {
	return fmt.Sprintf("for i in $(seq %d); do sleep 1000 & done", count)
}

func (r *rig) awaitSleepers(count int) {
	r.t.Helper()
	sandboxtest.WaitFor(r.t, fmt.Sprint(count, " sleepers"), func() bool {
		return len(slices.DeleteFunc(descendants(r.supervisor), func(p process) bool { return p.name != "sleep" })) >= count
	})
}

// Each hog wants several times its limit, and no more even if nothing stops it.
var hogs = []struct {
	job    request
	reason string
}{
	{shell(sleepers(500)), "pids"},
	{shell("exec dd if=/dev/zero of=/dev/null bs=512M count=1"), "memory"},
	{shell("dd if=/dev/zero bs=1M count=200; dd if=/dev/zero bs=1M count=200 >&2"), "exited"},
	{shell("for i in $(seq 64); do dd if=/dev/zero of=$i bs=1M count=1; done; sleep 1000"), "disk"},
	{shell("mkdir d; cd d; seq 16000 | xargs touch; sleep 1000"), "disk"},
	{request{Language: "sh", Code: "for i in 1 2 3 4; do while :; do :; done & done; wait", CPUSeconds: 0.3}, "cpu_time"},
}

func TestHogsDoNotDisturbOthers(t *testing.T) {
	r := newRig(t, "memory: 128m\npids_limit: 64\nquota_bytes: 8MiB\ndisk_limit: 8MiB\nmax_concurrency: 32\ndefault_timeout: 300s").start()
	ctx := t.Context()
	hogging := background(func() error {
		return together(2*len(hogs), func(i int) work {
			hog, identity := hogs[i/2], []string{"", fmt.Sprint("hog-", i)}[i%2]
			return func(ctx context.Context) (err error) {
				for n := 0; n < 2 && err == nil; n++ {
					if err = r.ends(ctx, identity, hog.job, hog.reason, ""); err == nil && identity != "" {
						err = r.delete(ctx, identity, "/v1/workspace")
					}
				}
				return err
			}
		})(ctx)
	})
	n := 0
	for ; len(hogging) == 0; n++ {
		f, content := file{"good", fmt.Sprint(n % 20)}, fmt.Sprint("content ", n)
		must(t, errors.Join(r.upload(ctx, f, content), r.prints(ctx, "good", request{Command: "cat files/" + f.name}, content), r.answers(ctx, "good", n)))
	}
	must(t, <-hogging)
	t.Logf("%d rounds of right answers meanwhile", n)
	if peak := memory(r.supervisor, "VmHWM"); peak > 190*mib {
		t.Errorf("the supervisor grew to %d MiB, as if it kept a hog's output", peak/mib)
	}
	r.finish()
}

func TestCeilingOfMemory(t *testing.T) {
	r := newRig(t, "memory: 128m\ntotal_memory: 200m\ndefault_timeout: 300s").start()
	must(t, r.prints(t.Context(), "", shell("dd if=/dev/zero of=/dev/null bs=90M count=1"), ""))

	// Each is within its own limit, and keeps its memory as nobody reads the pipe.
	holder := shell("mkfifo p; sleep 1000 <p & exec dd if=/dev/zero of=p bs=90M count=1")
	ctx, leave := context.WithCancel(t.Context())
	ended := make(chan error)
	for range 3 {
		go func() { ended <- r.ends(ctx, "", holder, "memory", "total_memory") }()
	}
	if err := <-ended; err != nil {
		t.Error(err)
	}
	leave()
	_, _ = <-ended, <-ended
	r.finish()
}

func TestCeilingOfProcesses(t *testing.T) {
	r := newRig(t, "pids_limit: 80\ntotal_pids: 100\nstart_ahead: 0\ndefault_timeout: 300s").start()
	must(t, r.prints(t.Context(), "", shell(sleepers(60)), ""))
	r.check()

	ctx, leave := context.WithCancel(t.Context())
	hold := func(identity, line string) <-chan error {
		return background(func() error { return r.prints(ctx, identity, shell(line), "") })
	}
	first := hold("first", sleepers(60)+"; wait")
	r.awaitSleepers(60)
	if err := r.ends(ctx, "", shell(sleepers(60)), "pids", "total_pids"); err != nil {
		t.Error(err)
	}

	t.Log("with not one to spare, a new job is told why")
	sandboxtest.WaitFor(t, "the last sandbox to go", func() bool { return len(children(r.supervisor)) == 1 })
	second := hold("second", "("+sleepers(60)+"); : >files/full; exec sleep 1000")
	r.awaitFile(file{"second", "full"})
	if got := r.Run("", shell("echo a | cat | cat")); got.Status == http.StatusInternalServerError || !strings.Contains(got.Message, "total_pids") {
		t.Errorf("got %v, want total_pids named, and no internal error", got)
	}
	leave()
	_, _ = <-first, <-second
	r.awaitNone("once the jobs are gone", r.leftovers)
	r.finish()
}

func TestLimitOfNamespacesIsNotTakenForAFullDisk(t *testing.T) {
	r := newRig(t, "start_ahead: 0").start()
	// The limits are those of the supervisor's own user namespace.
	limit := func(kind string, most int) {
		line := fmt.Sprintf("echo %d >/proc/sys/user/max_%s_namespaces", most, kind)
		r.runIn(r.supervisor, "sh", "-c", line)
	}
	job := shell("true")
	for _, kind := range []string{"user", "mnt", "pid", "ipc", "cgroup", "net"} {
		limit(kind, 0)
		if got := r.Run("", job); got.Status != http.StatusInternalServerError || !strings.Contains(got.Message, "the disk has room") {
			t.Errorf("with no %s namespace: %v", kind, got)
		}
		limit(kind, 1000)
	}

	limit("net", 1) // for the sandbox, and none for its gateway
	job.Network = "bridge"
	sandboxtest.WaitFor(t, "earlier sandboxes' namespaces to go, and the gateway's to be refused", func() bool {
		got := r.Run("", job)
		if got.Status != http.StatusInternalServerError {
			t.Fatalf("got %v, want an internal error", got)
		}
		return strings.Contains(got.Message, "create a network namespace") && strings.Contains(got.Message, "the disk has room")
	})
}

// An image can bring any program as its interpreter, and that is started before there is a job to answer for it.
func TestInterpretersStartedAheadAreWatched(t *testing.T) {
	r, registry := newRig(t, "disk_limit: 8MiB\nquota_bytes: 6MiB"), it.NewRegistry(t)
	r.start("--resident-idle", "1h")
	for i, hog := range []string{"while :; do :; done", "for i in 1 2 3 4; do head -c 4000000 /dev/zero >/workspace/$i; done"} {
		program := it.File("usr/bin/python3", "#!/bin/sh\n[ $SANDBOXD_AHEAD ] || exit 0\nsleep 1000 & sleep 0.5; "+hog+"; wait").WithMode(0o755)
		job := python("0")
		job.Image = registry.Add(fmt.Sprint("app:", i), it.New(append(r.shellLayers(), it.Tar(program, it.File("etc/passwd", "app:x:1000:1000::/:/bin/sh\n")))...))
		for _, identity := range []string{"", "a"} {
			must(t, r.prints(t.Context(), identity, job, ""))
			r.awaitSleepers(1)
			r.awaitNone("long after the job", r.processes)
		}
	}
}

// Between commands no watchdog looks, so whatever stays must count toward the quota.
func TestNothingPilesUpOutsideTheWorkspace(t *testing.T) {
	r := newRig(t, "")
	r.start("--resident-idle", "1h")
	const places = "/code /dev/shm /var/tmp"
	for _, place := range strings.Fields(places) {
		must(t, r.prints(t.Context(), "a", request{Command: "touch " + place + "/pile 2>/dev/null; true"}, ""))
		must(t, r.prints(t.Context(), "a", request{Command: "find " + places + " -name pile"}, ""))
	}
}

package faults

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/sandboxd/sandboxd/internal/sandboxtest"
)

// onSmallDisk puts the data directory on a file system of its own, and returns the path by which we reach that.
func (r *rig) onSmallDisk(options string) string {
	disk := filepath.Dir(r.env.DataDir)
	r.env.Within = sandboxtest.NewNamespace(r.t).Pid
	r.runIn(r.env.Within, "mount", "--no-mtab", "-t", "tmpfs", "-o", options, "small", disk)
	return seenBy(r.env.Within) + disk
}

// fillBytes and fillInodes are some other program that takes the disk, all but what is to be spared.
func fillBytes(dir string, spare int64) error {
	var disk unix.Statfs_t
	ballast, err := os.CreateTemp(dir, "")
	if err != nil {
		return err
	}
	defer ballast.Close()
	if err := unix.Statfs(dir, &disk); err != nil {
		return err
	}
	return unix.Fallocate(int(ballast.Fd()), 0, 0, int64(disk.Bavail)*int64(disk.Bsize)-spare)
}

func fillInodes(dir string, _ int64) (err error) {
	for i := 0; err == nil; i++ {
		err = unix.Mknod(fmt.Sprint(dir, "/", i), unix.S_IFREG, 0)
	}
	if errors.Is(err, unix.ENOSPC) {
		return nil
	}
	return err
}

func TestFullDisk(t *testing.T) {
	r := newRig(t, "disk_reserve: 0")
	ballast := r.onSmallDisk("size=600m,nr_inodes=40000") + "/ballast"
	ctx, install, pull := t.Context(), installs(r), pulls(r)
	r.start()
	for n, fill := range []struct {
		name  string
		with  func(string, int64) error
		spare int64
	}{{"no bytes", fillBytes, 0}, {"a few bytes", fillBytes, 256 << 10}, {"no inodes", fillInodes, 0}} {
		t.Log(fill.name)
		older, doomed := file{"a", "older"}, file{"a", "doomed"}
		must(t, r.upload(ctx, older, fill.name))
		_, err := r.succeed(ctx, r.uploadRequest(doomed, ""))
		must(t, errors.Join(err, os.Mkdir(ballast, 0o700), fill.with(ballast, fill.spare)))

		const write = "dd if=/dev/zero of=big bs=1M count=1 && rm big"
		big := strings.Repeat("x", mib)
		works := []work{
			func(ctx context.Context) error { return r.upload(ctx, older, big) },
			func(ctx context.Context) error { return r.upload(ctx, file{fmt.Sprint("new-", n), "a"}, big) },
			func(ctx context.Context) error { return r.prints(ctx, "", shell(write), "") },
			pull(n),
			install(n),
			func(ctx context.Context) error { return r.prints(ctx, "a", request{Command: write}, "") },
		}
		for i, do := range works {
			err := do(ctx)
			if text := strings.ToLower(fmt.Sprint(err)); !strings.Contains(text, "no space") && !strings.Contains(text, "disk") {
				t.Errorf("with %s, work %d gave %v; want the disk named", fill.name, i, err)
			} else if strings.Contains(text, fmt.Sprint(" ", http.StatusInternalServerError, " {")) {
				t.Errorf("with %s, work %d gave an internal error: %.300v", fill.name, i, err)
			}
		}
		for _, lost := range r.lostFiles() {
			t.Error(lost)
		}
		must(t, r.delete(ctx, "a", "/v1/path?path=files/doomed"))

		must(t, os.RemoveAll(ballast))
		for _, do := range works {
			must(t, do(ctx))
		}
		r.check()
	}
	r.finish()
}

func TestJobsTogetherLeaveTheReserve(t *testing.T) {
	r := newRig(t, "disk_reserve: 192MiB\nquota_bytes: 0")
	r.onSmallDisk("size=256m")
	r.start()
	// Unstopped, each would reach the disk's end and exit by itself.
	filler := shell("i=0; while dd if=/dev/zero of=$((i += 1)) bs=1M count=1; do sleep 0.01; done")
	must(t, together(3, func(i int) work {
		return func(ctx context.Context) error {
			return r.ends(ctx, []string{"", "", "a"}[i], filler, "disk", "reserve")
		}
	})(t.Context()))
	must(t, r.delete(t.Context(), "a", "/v1/workspace"))
	r.awaitNone("once the jobs are gone", r.leftovers)
	r.finish()
}

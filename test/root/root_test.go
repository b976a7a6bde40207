// Package root holds the tests that run as root.
package root

import (
	"io/fs"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/sandboxd/sandboxd/internal/sandboxtest"
)

func TestRootsSandboxesAreNotRoot(t *testing.T) {
	sandboxtest.NeedRoot(t)
	env := sandboxtest.NewFresh(t, "memory: 32m\nexec_image: "+sandboxtest.Image(t, "shell"))
	look := `grep CapEff /proc/self/status; awk '{ print $1, ($2 > 0), $3 }' /proc/self/uid_map`
	if got := env.Run(look+"; exec tail /dev/zero", "run", "--language", "sh", "-"); got.Stdout != "CapEff:\t0000000000000000\n0 1 65536\n" || got.Code != 137 {
		t.Errorf("a one-off gave %v", got)
	}

	if reply := env.Serve().Exec(sandboxtest.Identity(t), sandboxtest.Request{Command: "touch mine"}); reply.ExitCode != 0 {
		t.Fatal(reply)
	}
	found := 0
	err := filepath.WalkDir(env.DataDir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil || entry.Name() != "mine" && entry.Name() != "busybox" {
			return nil // a sandbox's directory may be going
		}
		found++
		info, err := entry.Info()
		if err == nil && info.Sys().(*syscall.Stat_t).Uid == 0 {
			t.Errorf("%s is root's", path)
		}
		return err
	})
	if err != nil || found != 2 {
		t.Errorf("found %d of the workspace's file and the image's: %v", found, err)
	}
}

package container

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/sandboxd/sandboxd/internal/fstree"
)

// eachProcess lists a file of every process in the sandbox.
func (s *Sandbox) eachProcess(pattern string) []string {
	paths, _ := filepath.Glob(fmt.Sprintf("/proc/%d/root/proc/[0-9]*/%s", s.Pid, pattern))
	return paths
}

// WrittenBytes counts all that the sandbox has written to a disk, wherever that is now. A process inherits the count of each child that it reaps.
func (s *Sandbox) WrittenBytes() (total int64) {
	for _, path := range s.eachProcess("io") {
		text, _ := os.ReadFile(path)
		_, rest, _ := bytes.Cut(text, []byte("\nwrite_bytes:"))
		var written int64
		_, _ = fmt.Sscan(string(rest), &written) // it stays zero for a process that has gone
		total += written
	}
	return total
}

// DeletedBytes is the disk space of the files that the sandbox has deleted but holds open, which no walk finds.
func (s *Sandbox) DeletedBytes() (total int64) {
	var disk unix.Statfs_t
	if unix.Statfs(s.Scratch, &disk) != nil {
		return 0
	}
	seen := map[[2]uint64]bool{}
	for _, path := range s.eachProcess("fd/*") {
		var stat unix.Stat_t
		var on unix.Statfs_t
		if unix.Stat(path, &stat) != nil || stat.Nlink != 0 || stat.Blocks == 0 || seen[[2]uint64{stat.Dev, stat.Ino}] {
			continue
		}
		if unix.Statfs(path, &on) == nil && (on.Fsid == disk.Fsid || on.Type == unix.OVERLAYFS_SUPER_MAGIC) {
			seen[[2]uint64{stat.Dev, stat.Ino}] = true
			total += fstree.Charge(&stat)
		}
	}
	return total
}

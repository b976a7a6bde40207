package fstree_test

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/sandboxd/sandboxd/internal/fstree"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func write(t *testing.T, path string, size int) {
	t.Helper()
	must(t, os.MkdirAll(filepath.Dir(path), 0o755))
	must(t, os.WriteFile(path, []byte(strings.Repeat("x", size)), 0o644))
}

// chain makes depth directories, each inside the one before and with an empty sibling.
func chain(t *testing.T, root string, depth int) {
	t.Helper()
	fd, err := unix.Open(root, unix.O_DIRECTORY, 0)
	must(t, err)
	for range depth {
		must(t, errors.Join(unix.Mkdirat(fd, "d", 0o755), unix.Mkdirat(fd, "sibling", 0o755)))
		next, err := unix.Openat(fd, "d", unix.O_DIRECTORY, 0)
		must(t, errors.Join(err, unix.Close(fd)))
		fd = next
	}
	must(t, unix.Close(fd))
}

func descriptors(t *testing.T) int {
	t.Helper()
	entries, err := os.ReadDir("/proc/self/fd")
	must(t, err)
	return len(entries)
}

func wantGone(t *testing.T, path string) {
	t.Helper()
	if _, err := os.Lstat(path); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("%s is still there (%v)", path, err)
	}
}

func TestWalkVisitsEachEntryOnceAndFollowsNoLink(t *testing.T) {
	root, outside := t.TempDir(), t.TempDir()
	write(t, outside+"/canary", 1)
	write(t, root+"/a/b/file", 1)
	write(t, root+"/skipped/file", 1)
	must(t, os.Symlink(outside, root+"/a/link"))
	var seen, left []string
	must(t, fstree.Walk(unix.AT_FDCWD, root, fstree.Visitor{
		Visit: func(n *fstree.Node) error {
			if seen = append(seen, n.Path()); n.Name == "skipped" {
				return fs.SkipDir
			}
			return nil
		},
		Leave: func(n *fstree.Node) error { left = append(left, n.Path()); return nil },
	}))
	slices.Sort(seen)
	if got, want := fmt.Sprint(seen, left), "[a a/b a/b/file a/link skipped] [a/b a]"; got != want {
		t.Errorf("got %s, want %s", got, want)
	}
}

func TestAnyDepthTakesFewDescriptors(t *testing.T) {
	const depth = 5000
	root := t.TempDir()
	chain(t, root, depth)
	before, most, count := descriptors(t), 0, 0
	must(t, fstree.Walk(unix.AT_FDCWD, root, fstree.Visitor{Visit: func(*fstree.Node) error {
		if count++; count%500 == 0 {
			most = max(most, descriptors(t))
		}
		return nil
	}}))
	if count != 2*depth || most > before+20 || descriptors(t) != before {
		t.Errorf("saw %d of %d entries; descriptors went from %d to %d to %d", count, 2*depth, before, most, descriptors(t))
	}
	must(t, fstree.RemoveAll(root))
	wantGone(t, root)
}

func TestWalkDoesNotClimbOutOfAMovedDirectory(t *testing.T) {
	root, outside := t.TempDir(), t.TempDir()
	chain(t, root, 60)
	write(t, outside+"/sibling/canary", 1)
	siblings := 0
	must(t, fstree.Walk(unix.AT_FDCWD, root, fstree.Visitor{
		Visit: func(n *fstree.Node) error {
			if n.Depth == 60 && n.Name == "d" {
				must(t, os.Rename(root+strings.Repeat("/d", 10), outside+"/d"))
			}
			return nil
		},
		Leave: func(n *fstree.Node) error {
			if err := unix.Access(fmt.Sprintf("/proc/self/fd/%d/sibling/canary", n.Dir), unix.F_OK); err == nil {
				t.Errorf("the walk reached the directory outside, as %s", n.Path())
			}
			if n.Name == "sibling" && n.Depth <= 10 {
				siblings++
			}
			return nil
		},
	}))
	if siblings != 10 {
		t.Errorf("the walk finished %d of the 10 directories that stayed in place", siblings)
	}
}

func TestRemoveAllTakesModeZeroAndLeavesLinkTargets(t *testing.T) {
	root, outside := t.TempDir(), t.TempDir()
	write(t, outside+"/canary", 1)
	write(t, root+"/a/b/file", 1)
	must(t, errors.Join(os.Symlink(outside, root+"/a/link"), unix.Mkfifo(root+"/a/fifo", 0)))
	for _, path := range []string{"/a/b/file", "/a/b", "/a", ""} {
		must(t, os.Chmod(root+path, 0))
	}
	must(t, fstree.RemoveAll(root))
	wantGone(t, root)
	must(t, fstree.RemoveAll(root))

	must(t, os.Symlink(outside, root))
	must(t, fstree.RemoveAll(root))
	wantGone(t, root)
	_, err := os.Stat(outside + "/canary")
	must(t, err)
}

func TestUsageCountsBlocksAndInodes(t *testing.T) {
	const size = 1 << 20
	root := t.TempDir()
	last, err := fstree.Usage(root)
	must(t, err)
	for _, step := range []struct {
		name      string
		change    func() error
		low, high int64
	}{
		{"a file", func() error { return os.WriteFile(root+"/file", slices.Repeat([]byte("x"), size), 0o644) }, size, size + size/8},
		{"a hard link", func() error { return os.Link(root+"/file", root+"/again") }, 0, 0},
		{"an empty file", func() error { return os.WriteFile(root+"/empty", nil, 0o644) }, fstree.InodeCharge, size / 8},
		{"a hole", func() error { return os.Truncate(root+"/empty", 1<<30) }, 0, size / 8},
		{"a link to a directory", func() error { return os.Symlink("/usr", root+"/link") }, fstree.InodeCharge, size / 8},
	} {
		must(t, step.change())
		now, err := fstree.Usage(root)
		must(t, err)
		if added := now - last; added < step.low || added > step.high {
			t.Errorf("%s added %d bytes, want %d to %d", step.name, added, step.low, step.high)
		}
		last = now
	}
}

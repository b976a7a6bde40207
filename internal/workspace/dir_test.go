package workspace

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	"pgregory.net/rapid"
)

func must(t rapid.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Errorf("got error %v, want %v", err, want)
	}
}

func newDir(t *testing.T) (*Dir, string) {
	t.Helper()
	root := t.TempDir()
	dir, err := OpenDir(root, -1, -1)
	must(t, err)
	t.Cleanup(func() { must(t, dir.Close()) })
	return dir, root
}

func put(t rapid.TB, dir *Dir, name, content string) {
	t.Helper()
	must(t, dir.WriteFile(name, strings.NewReader(content), 0o644))
}

func wantContent(t *testing.T, dir *Dir, name, want string) {
	t.Helper()
	if got, err := dir.ReadFile(name, 1<<20); err != nil || string(got) != want {
		t.Errorf("%q holds %.40q (%v), want %.40q", name, got, err, want)
	}
}

func paths(entries []Entry) string {
	var names []string
	for _, entry := range entries {
		names = append(names, entry.Path)
	}
	return strings.Join(names, " ")
}

func TestLinksAreFollowedOnlyInside(t *testing.T) {
	dir, root := newDir(t)
	put(t, dir, "a/file", "inside")
	for link, target := range map[string]string{
		"relative": "a/file", "a/up": "../a/file", "absolute": "/workspace/a/file", "home": "/workspace", "chain": "home/relative",
		"out": "..", "etc": "/etc", "prefix": "/workspace2/a/file", "through": "/workspace/../etc", "host": root + "/a/file", "loop": "loop", "far": "/workspace/far",
	} {
		must(t, os.Symlink(target, filepath.Join(root, link)))
	}
	for _, name := range []string{"relative", "a/up", "absolute", "home/a/file", "home/home/chain", "./a//file"} {
		wantContent(t, dir, name, "inside")
	}
	for _, name := range []string{"out/x", "etc/passwd", "prefix", "through/passwd", "host", "loop", "far", "home/out/x", "/a/file", "a/../a/file"} {
		_, err := dir.Open(name)
		wantError(t, err, ErrBadPath)
	}
	must(t, unix.Mkfifo(root+"/fifo", 0o644))
	for _, name := range []string{"fifo", "a", "a/file/x", "missing", "home/missing"} {
		_, err := dir.Open(name)
		wantError(t, err, fs.ErrNotExist)
	}
}

// Whatever links a tree holds, no method touches the canary beside it.
func TestNothingReachesOutside(t *testing.T) {
	base := t.TempDir()
	rapid.Check(t, func(t *rapid.T) {
		root, canary := base+"/root", base+"/outside/a"
		must(t, errors.Join(os.RemoveAll(root), os.MkdirAll(root+"/b", 0o755), os.MkdirAll(base+"/outside", 0o755), os.WriteFile(canary, []byte("canary"), 0o600)))
		dir, err := OpenDir(root, -1, -1)
		must(t, err)
		defer dir.Close()
		targets := rapid.SampledFrom([]string{"..", "../outside", "../../outside/a", canary, base + "/outside", "/workspace/../outside", "/workspace/b", "a", "b/a", "."})
		for _, link := range []string{"a", "b/a", "b/b"} {
			must(t, os.Symlink(targets.Draw(t, link), root+"/"+link))
		}
		name := strings.Join(rapid.SliceOfN(rapid.SampledFrom([]string{"a", "b", "outside", ".", ".."}), 1, 4).Draw(t, "path"), "/")

		content, _ := dir.ReadFile(name, 100)
		listed, _ := dir.List(name)
		files, _ := dir.Files(name)
		if len(content) > 0 || len(files) > 0 || slices.ContainsFunc(listed, func(e Entry) bool { return e.Mode == 0o600 }) {
			t.Fatalf("saw %q, %v, %v", content, listed, files)
		}
		_, _, _ = dir.WriteFile(name, strings.NewReader("changed"), 0o644), dir.Mkdir(name+"/new"), dir.Remove(name)
		content, err = os.ReadFile(canary)
		if beside, _ := filepath.Glob(base + "/[^r]*/*"); string(content) != "canary" || len(beside) != 1 {
			t.Fatalf("the canary is %q (%v), among %v", content, err, beside)
		}
	})
}

func TestChangedIsExact(t *testing.T) {
	dir, root := newDir(t)
	for _, name := range []string{"out/same", "out/old/moved", "out/gone"} {
		put(t, dir, name, "1")
	}
	// Rewrites follow one another within a tick of the clock, and keep the size and the modification time.
	for range 20 {
		put(t, dir, "out/rewritten", "1")
		info, err := os.Stat(root + "/out/rewritten")
		must(t, err)
		before, err := dir.Snapshot("out")
		must(t, errors.Join(err, os.WriteFile(root+"/out/rewritten", []byte("2"), 0), os.Chtimes(root+"/out/rewritten", info.ModTime(), info.ModTime())))
		if changed, err := dir.Changed("out", before, 9); paths(changed) != "out/rewritten" {
			t.Fatalf("changed: %q, %v", paths(changed), err)
		}
	}
	before, err := dir.Snapshot("out")
	must(t, errors.Join(err, os.Rename(root+"/out/old", root+"/out/new"), dir.Remove("out/gone"), os.Symlink("same", root+"/out/link")))
	if changed, err := dir.Changed("out", before, 9); paths(changed) != "out/new/moved" {
		t.Errorf("changed: %q, %v", paths(changed), err)
	}
	must(t, errors.Join(dir.Remove("out"), os.Symlink("/etc", root+"/out")))
	if changed, err := dir.Changed("out", before, 9); len(changed) > 0 || err != nil {
		t.Errorf("through a link out: %q, %v", paths(changed), err)
	}
}

func TestChangedHoldsOnlyTheFirstOfManyFiles(t *testing.T) {
	dir, root := newDir(t)
	for i := range maxSnapshot/50_000 + 1 {
		put(t, dir, fmt.Sprint("out/", i), "1")
		for link := range 50_000 {
			must(t, os.Link(fmt.Sprint(root, "/out/", i), fmt.Sprint(root, "/out/", i, "-", link)))
		}
	}
	if changed, err := dir.Changed("out", Snapshot{}, 2); paths(changed) != "out/0 out/0-0" {
		t.Errorf("the first two are %q, %v", paths(changed), err)
	}
	before, err := dir.Snapshot("out")
	must(t, err)
	put(t, dir, "out/new", "1")
	if changed, err := dir.Changed("out", before, 2); paths(changed) != "out/new" || len(before.files) > maxSnapshot {
		t.Errorf("changed: %q, %v, after a snapshot of %d", paths(changed), err, len(before.files))
	}
}

func TestEndlessListsAreRefused(t *testing.T) {
	dir, root := newDir(t)
	deep := strings.Repeat(strings.Repeat("d", 250)+"/", 14)
	put(t, dir, deep+"first", "1")
	for link := range maxListing / len(deep) {
		must(t, os.Link(root+"/"+deep+"first", fmt.Sprint(root, "/", deep, link)))
	}
	if _, err := dir.Files("."); !errors.Is(err, ErrTooManyFiles) {
		t.Errorf("Files: %v", err)
	}
	if _, err := dir.List(deep); !errors.Is(err, ErrTooManyFiles) {
		t.Errorf("List: %v", err)
	}
}

func TestCopyFromKeepsModesAndLinks(t *testing.T) {
	source, from := newDir(t)
	target, to := newDir(t)
	must(t, errors.Join(source.WriteFile("bin/run", strings.NewReader("code"), 0o750), source.Mkdir("empty"), os.Symlink("/etc/passwd", from+"/link")))
	put(t, source, "caf\xe9", "latin")
	put(t, target, "bin/run", "older")
	must(t, target.CopyFrom(source))

	wantContent(t, target, "bin/run", "code")
	wantContent(t, target, Display("caf\xe9"), "latin")
	files, err := target.Files("bin")
	link, _ := os.Readlink(to + "/link")
	if _, missing := target.List("empty"); err != nil || files[0].Mode != 0o750 || link != "/etc/passwd" || missing != nil {
		t.Errorf("files %v (%v), link %q, empty directory: %v", files, err, link, missing)
	}
}

func TestTarFailsIfAFileShrank(t *testing.T) {
	dir, _ := newDir(t)
	put(t, dir, "file", "long content")
	files, err := dir.Files(".")
	must(t, errors.Join(err, dir.Tar(io.Discard, files)))
	put(t, dir, "file", "short")
	if err := dir.Tar(io.Discard, files); err == nil {
		t.Error("the archive was completed")
	}
}

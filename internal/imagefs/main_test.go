package imagefs

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	it "github.com/sandboxd/sandboxd/internal/imagefs/imagetest"
	"github.com/sandboxd/sandboxd/internal/sandboxtest"
)

func TestMain(m *testing.M) { sandboxtest.Supervised(m) }

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Fatalf("error = %v, want one with %q", err, text)
	}
}

func wantIs(t *testing.T, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Fatalf("error = %v, want %v", err, want)
	}
}

// newStore opens a store that must be clean, with nothing held, when the test ends.
func newStore(t testing.TB, change ...func(*Options)) *Store {
	t.Helper()
	opts := Options{Dir: t.TempDir(), IDs: sandboxtest.IDs(t), MaxImageBytes: 1 << 30, LayerCacheBytes: 1 << 30}
	for _, apply := range change {
		apply(&opts)
	}
	s, err := Open(opts)
	check(t, err)
	s.retryDelay = time.Millisecond
	s.stallTimeout = sandboxtest.Patience
	t.Cleanup(func() {
		if left := names(t, s.path(stagingDir)); len(left) > 0 || len(s.held) > 0 {
			t.Errorf("left behind: staging %v, and %d held trees", left, len(s.held))
		}
	})
	return s
}

// sibling stands for another process: it shares only the directory, and takes locks of its own.
func sibling(t testing.TB, s *Store) *Store {
	t.Helper()
	return newStore(t, func(o *Options) { *o = s.opts })
}

func names(t testing.TB, dir string) (found []string) {
	t.Helper()
	entries, err := os.ReadDir(dir)
	check(t, err)
	for _, entry := range entries {
		found = append(found, entry.Name())
	}
	return found
}

func wantEmpty(t *testing.T, s *Store) {
	t.Helper()
	for _, dir := range []string{treesDir, namesDir, stagingDir} {
		if left := names(t, s.path(dir)); len(left) > 0 {
			t.Errorf("%s holds %v", dir, left)
		}
	}
}

// saying is an image whose file "f" holds text.
func saying(text string) it.Image { return it.New(it.Tar(it.File("f", text))) }

// fetch returns what the file "f" of an image holds.
func fetch(s *Store, ref string, pull Pull) (string, error) {
	img, err := s.Get(context.Background(), ref, pull)
	if err != nil {
		return "", err
	}
	defer img.Release()
	data, err := os.ReadFile(filepath.Join(img.Root, "f"))
	return string(data), err
}

func wantFetch(t *testing.T, s *Store, ref string, pull Pull, want string) {
	t.Helper()
	if got, err := fetch(s, ref, pull); err != nil || got != want {
		t.Fatalf("%s holds %.40q, %v; want %.40q", ref, got, err, want)
	}
}

func fetchError(s *Store, ref string, pull Pull) error {
	_, err := fetch(s, ref, pull)
	return err
}

// pullLayers pulls an image of these layers, and holds it until the test ends.
func pullLayers(t *testing.T, s *Store, layers ...[]byte) (*Image, error) {
	img, err := s.Get(t.Context(), it.NewRegistry(t).Add("app:1", it.New(layers...)), Pull{})
	if err == nil {
		t.Cleanup(img.Release)
	}
	return img, err
}

// wantTree compares a tree with lines of the forms "dir/", "file=content", "link->target" and "other?".
func wantTree(t *testing.T, root string, want ...string) {
	t.Helper()
	var got []string
	check(t, fs.WalkDir(os.DirFS(root), ".", func(name string, d fs.DirEntry, err error) error {
		switch {
		case err != nil || name == ".":
		case d.IsDir():
			got = append(got, name+"/")
		case d.Type().IsRegular():
			data, _ := os.ReadFile(filepath.Join(root, name))
			got = append(got, name+"="+string(data))
		case d.Type() == fs.ModeSymlink:
			target, _ := os.Readlink(filepath.Join(root, name))
			got = append(got, name+"->"+target)
		default:
			got = append(got, name+"?")
		}
		return err
	}))
	if !slices.Equal(got, want) {
		t.Errorf("tree = %q\nwant   %q", got, want)
	}
}

func otherArch() string {
	if runtime.GOARCH == "riscv64" {
		return "s390x"
	}
	return "riscv64"
}

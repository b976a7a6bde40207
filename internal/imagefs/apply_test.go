package imagefs

import (
	"archive/tar"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	"pgregory.net/rapid"

	"github.com/sandboxd/sandboxd/internal/fstree"
	it "github.com/sandboxd/sandboxd/internal/imagefs/imagetest"
	"github.com/sandboxd/sandboxd/internal/sandboxtest"
	"github.com/sandboxd/sandboxd/internal/userns"
)

type entries = []it.Entry

func TestLayersCombine(t *testing.T) {
	long := strings.Repeat("n", 255)
	for name, c := range map[string]struct {
		lower, upper entries
		want         []string
	}{
		"whiteout": {
			entries{it.File("a", "1"), it.File("d/x/y", "2"), it.File(long, ""), it.File("keep", "3")},
			entries{it.File(".wh.a", ""), it.File(".wh.d", ""), it.File(".wh."+long, ""), it.File("no/.wh.such", "")},
			[]string{"keep=3"},
		},
		"whiteout spares its own layer": {
			entries{it.File("d/old", "1")},
			entries{it.File("a", "2"), it.File("d/new", "3"), it.File(".wh.a", ""), it.File(".wh.d", "")},
			[]string{"a=2", "d/", "d/new=3"},
		},
		"whiteout of a link leaves its target": {
			entries{it.File("d/f", "1"), it.Symlink("l", "d")},
			entries{it.File(".wh.l", "")},
			[]string{"d/", "d/f=1"},
		},
		"opaque marker after its siblings": {
			entries{it.File("d/old", "1"), it.File("d/sub/old", "2"), it.File("e", "3")},
			entries{it.File("d/sub/new", "4"), it.File("d/.wh..wh..opq", ""), it.File("d/late", "5")},
			[]string{"d/", "d/late=5", "d/sub/", "d/sub/new=4", "e=3"},
		},
		"opaque marker after a new implied directory": {
			entries{it.File("d/sub/old", "1")},
			entries{it.File("d/sub/new/f", "2"), it.File("d/.wh..wh..opq", "")},
			[]string{"d/", "d/sub/", "d/sub/new/", "d/sub/new/f=2"},
		},
		"types change": {
			entries{it.File("a/x", "1"), it.File("b", "2"), it.Dir("t"), it.Symlink("c", "t")},
			entries{it.File("a", "3"), it.Dir("b"), it.Dir("c"), it.File("c/x", "4")},
			[]string{"a=3", "b/", "c/", "c/x=4", "t/"},
		},
		"links resolve inside the root": {
			entries{it.Dir("usr/lib"), it.Symlink("lib", "/usr/lib"), it.Symlink("usr/up", "../../../usr/./lib/..")},
			entries{it.File("lib/a", "1"), it.File("usr/up/b", "2"), it.File("/c", "3")},
			[]string{"c=3", "lib->/usr/lib", "usr/", "usr/b=2", "usr/lib/", "usr/lib/a=1", "usr/up->../../../usr/./lib/.."},
		},
		"a link is changed between two entries": {
			entries{it.Dir("a"), it.Dir("b")},
			entries{it.Symlink("l", "a"), it.File("l/x", "1"), it.Symlink("l", "b"), it.File("l/y", "2")},
			[]string{"a/", "a/x=1", "b/", "b/y=2", "l->b"},
		},
		"replacing a file leaves its hard links": {
			entries{it.File("a", "1"), it.Link("b", "a")},
			entries{it.File("a", "2"), it.Link("d/c", "/b"), it.Link("b", "b")},
			[]string{"a=2", "b=1", "d/", "d/c=1"},
		},
		"devices are dropped": {
			entries{it.File("was", "1")},
			entries{it.Special(tar.TypeChar, "was"), it.Special(tar.TypeBlock, "b"), it.Link("l", "b"), it.Special(tar.TypeFifo, "p")},
			[]string{"p?"},
		},
	} {
		t.Run(name, func(t *testing.T) {
			img, err := pullLayers(t, newStore(t), it.Tar(c.lower...), it.Tar(c.upper...), it.Tar())
			check(t, err)
			wantTree(t, img.Root, c.want...)
		})
	}
}

func TestAttributes(t *testing.T) {
	ids := sandboxtest.IDs(t)
	layer := it.Tar(
		it.Dir(".").WithMode(0o700).WithOwner(5, 5),
		it.Dir("tmp").WithMode(0o1777), it.Dir("shut").WithMode(0).WithOwner(7, 8), it.File("shut/f", "x").WithMode(0),
		it.Dir("mail").WithMode(0o2775).WithOwner(0, 8), it.File("mail/implied/f", "").WithMode(0o666),
		it.File("su", "x").WithMode(0o6755).WithOwner(1000, 1001), it.Link("su2", "su"),
		it.File("far", "").WithOwner(70000, 1<<30), it.Symlink("l", "su").WithOwner(3, 4),
		it.Special(tar.TypeFifo, "fifo").WithMode(0o4622))
	for _, c := range []struct {
		ids   userns.IDs
		umask int
	}{{ids, 0o022}, {ids, 0o077}, {userns.IDs{Single: true}, 0}} {
		s := newStore(t, func(o *Options) { o.IDs = c.ids })
		old := unix.Umask(c.umask)
		img, err := pullLayers(t, s, layer)
		unix.Umask(old)
		check(t, err)
		for name, want := range map[string][3]int{
			".": {0o755, 0, 0}, "tmp": {0o1777, 0, 0}, "shut": {0, 7, 8}, "shut/f": {0, 0, 0}, "mail": {0o2775, 0, 8},
			"mail/implied": {0o755, 0, 0}, "mail/implied/f": {0o666, 0, 0}, "su": {0o755, 1000, 1001}, "su2": {0o755, 1000, 1001},
			"far": {0o644, 65534, 65534}, "l": {0o777, 3, 4}, "fifo": {0o622, 0, 0},
		} {
			var st unix.Stat_t
			check(t, unix.Lstat(filepath.Join(img.Root, name), &st))
			want[1], want[2] = c.ids.Owner(want[1], want[2])
			if got := [3]int{int(st.Mode & 0o7777), int(st.Uid), int(st.Gid)}; got != want {
				t.Errorf("umask %o: %s has mode and owner %o, want %o", c.umask, name, got, want)
			}
			if sec, _ := st.Mtim.Unix(); sec != it.ModTime.Unix() && name != "." && name != "mail/implied" {
				t.Errorf("%s has mtime %d", name, sec)
			}
			if name == "su" && st.Nlink != 2 {
				t.Errorf("su has %d links, want 2", st.Nlink)
			}
		}
	}
}

func TestOnlyPlainUserXattrsAreKept(t *testing.T) {
	xattrs := []string{"user.note", "user.overlay.opaque", "user.overlay.redirect", "trusted.overlay.opaque", "security.capability"}
	img, err := pullLayers(t, newStore(t), it.Tar(it.Dir("d").WithXattrs(xattrs...), it.File("f", "").WithXattrs(xattrs...)))
	check(t, err)
	for _, name := range []string{"d", "f"} {
		for _, xattr := range xattrs {
			_, err := unix.Getxattr(filepath.Join(img.Root, name), xattr, nil)
			if kept := err == nil; kept != (xattr == "user.note") && !errors.Is(err, unix.ENOTSUP) {
				t.Errorf("%s: %s kept = %v", name, xattr, kept)
			}
		}
	}
}

// canary is a directory outside the store that the test's process could write.
func canary(t *testing.T) (dir string, verify func()) {
	dir = it.WriteDir(t, it.File("canary", "alive"))
	stat := func() (s string) {
		for _, name := range []string{dir, dir + "/canary"} {
			var st unix.Stat_t
			check(t, unix.Stat(name, &st))
			s += fmt.Sprintln(st.Mode, st.Uid, st.Nlink, st.Mtim, st.Ctim)
		}
		return s
	}
	before := stat()
	return dir, func() {
		wantTree(t, dir, "canary=alive")
		if after := stat(); after != before {
			t.Errorf("the canary changed from\n%sto\n%s", before, after)
		}
	}
}

func TestHostileLayersStayInside(t *testing.T) {
	outside, verify := canary(t)
	climb := strings.Repeat("../", 30) + outside[1:]
	for name, c := range map[string]struct {
		layer   entries
		refusal string
	}{
		"climbing name":            {entries{it.File(climb+"/canary", "x")}, "out of the image"},
		"climbing whiteout":        {entries{it.File(climb+"/.wh.canary", "")}, "out of the image"},
		"climbing hard link":       {entries{it.Link("l", climb+"/canary")}, "out of the image"},
		"absolute hard link":       {entries{it.Link("l", outside+"/canary")}, "hard link"},
		"hard link through a link": {entries{it.Symlink("s", outside), it.Link("l", "s/canary")}, "hard link"},
		"hard link to a directory": {entries{it.Dir("d"), it.Link("l", "d")}, "hard link"},
		"link loop":                {entries{it.Symlink("a", "b"), it.Symlink("b", "a"), it.File("a/f", "")}, "too many levels"},
		"file as a directory":      {entries{it.File("a", ""), it.File("a/f", "")}, "not a directory"},
		"root as a link":           {entries{it.Symlink(".", outside)}, "root is not a directory"},
		"proc as a link":           {entries{it.Symlink("proc", outside)}, "/proc is a link"},
		"dev as a link":            {entries{it.Symlink("dev", outside)}, "/dev is a link"},
		"sys as a hard link":       {entries{it.Symlink("s", outside), it.Link("sys", "s")}, "/sys is a link"},
		"workspace through a link": {entries{it.Symlink("r", "/"), it.Symlink("r/workspace", outside)}, "/workspace is a link"},
		"very deep":                {entries{it.File(strings.Repeat("d/", 600)+"f", "")}, "too deep"},
		"very long name":           {entries{it.File(strings.Repeat("n", 256), "")}, "too long"},
		"unknown type":             {entries{it.Special('Z', "z")}, "unknown entry type"},

		"absolute name":            {layer: entries{it.File(outside+"/canary", "x")}},
		"through an absolute link": {layer: entries{it.Symlink("s", outside), it.File("s/canary", "x"), it.File("s/new", "")}},
		"through a climbing link":  {layer: entries{it.Symlink("s", climb), it.File("s/canary", "x")}},
		"file over a link":         {layer: entries{it.Symlink("s", outside+"/canary"), it.File("s", "x")}},
		"directory over a link":    {layer: entries{it.Symlink("s", outside), it.Dir("s").WithMode(0o777)}},
		"link over a directory":    {layer: entries{it.Dir("s").WithMode(0o777), it.Dir("s/canary"), it.Symlink("s", outside)}},
		"hard link to a link":      {layer: entries{it.Symlink("s", outside+"/canary").WithOwner(9, 9), it.Link("l", "s")}},
		"whiteouts through a link": {layer: entries{it.File("lower/.wh.canary", ""), it.File("lower/.wh..wh..opq", "")}},
		"whiteouts of dots":        {layer: entries{it.File(".wh...", ""), it.File(".wh..", ""), it.File(".wh.", "")}},
	} {
		t.Run(name, func(t *testing.T) {
			s := newStore(t)
			_, err := pullLayers(t, s, it.Tar(it.Symlink("lower", outside)), it.Tar(c.layer...))
			if c.refusal == "" {
				check(t, err)
			} else {
				wantError(t, err, c.refusal)
				wantEmpty(t, s)
			}
		})
		verify()
	}
}

// Whatever layers hold, the outside stays as it is, and the applier's mirror agrees with the disk.
func TestAnyLayersStayInside(t *testing.T) {
	outside, verify := canary(t)
	s := newStore(t)
	element := rapid.SampledFrom([]string{"a", "a", "b", "b", "canary", ".wh.a", ".wh.canary", opaqueWhiteout})
	name := rapid.Map(rapid.SliceOfN(element, 1, 3), func(parts []string) string { return strings.Join(parts, "/") })
	target := rapid.OneOf(name, rapid.SampledFrom([]string{"/", "..", "../..", outside, outside + "/canary", "../../../../../.." + outside}))
	entry := rapid.Custom(func(t *rapid.T) it.Entry {
		n, to := name.Draw(t, "name"), target.Draw(t, "target")
		return rapid.SampledFrom(entries{it.File(n, to), it.Dir(n), it.Symlink(n, to), it.Link(n, to), it.Special(tar.TypeChar, n)}).Draw(t, "entry")
	})
	parent := t.TempDir()
	rapid.Check(t, func(rt *rapid.T) {
		root := filepath.Join(parent, "root")
		defer func() { check(t, fstree.RemoveAll(root)) }()
		a, err := newApplier(root, s.opts.IDs, s.newBudget(root))
		check(t, err)
		defer a.close()
		for _, layer := range rapid.SliceOfN(rapid.SliceOfN(entry, 4, 12), 2, 4).Draw(rt, "layers") {
			a.layer++
			a.lastDir = nil
			for _, e := range layer {
				// Going on after a refusal reaches more states than a pull does.
				_ = a.entry(&e.Header, strings.NewReader(e.Content))
			}
		}
		mirrored, _, err := a.finish()
		if onDisk, walkErr := sealTree(root, 1<<30); err != nil || walkErr != nil || mirrored != onDisk {
			rt.Fatalf("mirror %v, %v; disk %v, %v", mirrored, err, onDisk, walkErr)
		}
		if got := names(t, parent); len(got) != 1 {
			rt.Fatalf("beside the root: %v", got)
		}
	})
	verify()
}

func TestLimits(t *testing.T) {
	zeros := string(make([]byte, 2<<20))
	var empties entries
	for i := range 300 {
		empties = append(empties, it.File(fmt.Sprint(i), ""))
	}
	for name, c := range map[string]struct {
		layers  [][]byte
		refusal string
	}{
		"one large file":        {[][]byte{it.Tar(it.File("f", zeros))}, "max_image_bytes"},
		"large as stored":       {[][]byte{it.Tar(it.File("f", it.Noise(2<<20)))}, "max_image_bytes"},
		"large in sum":          {[][]byte{it.Tar(it.File("f", zeros[:600<<10])), it.Tar(it.File("f", zeros[:600<<10]))}, "max_image_bytes"},
		"padding after the end": {[][]byte{append(it.Tar(it.File("f", "")), zeros...)}, "max_image_bytes"},
		"many files":            {[][]byte{it.Tar(empties...)}, "more than 100 files"},
		"many implied folders":  {[][]byte{it.Tar(it.File(strings.Repeat("d/", 200)+"f", ""))}, "more than 100 files"},
		"many layers":           {make([][]byte, maxLayers+1), "257 layers"},
	} {
		t.Run(name, func(t *testing.T) {
			s := newStore(t, func(o *Options) { o.MaxImageBytes = 1 << 20 })
			s.maxFiles = 100
			_, err := pullLayers(t, s, c.layers...)
			wantError(t, err, c.refusal)
			wantIs(t, err, ErrTooLarge)
			wantEmpty(t, s)
			_, err = pullLayers(t, s, it.Tar(it.File("f", zeros[:900<<10])))
			check(t, err)
		})
	}
}

func TestFullDisk(t *testing.T) {
	var files entries
	for i := range 200 {
		files = append(files, it.File(fmt.Sprint(i), ""))
	}
	for name, c := range map[string]struct {
		reserve int64
		layer   []byte
		refusal string
	}{
		"no space":     {0, it.Tar(it.File("f", it.Noise(9<<20))), "is free"},
		"only reserve": {6 << 20, it.Tar(it.File("f", it.Noise(3<<20))), "disk_reserve keeps 6MiB"},
		"no inodes":    {0, it.Tar(files...), "no space left"},
	} {
		t.Run(name, func(t *testing.T) {
			dir := t.TempDir()
			check(t, unix.Mount("tmpfs", dir, "tmpfs", 0, "size=8m,nr_inodes=100"))
			t.Cleanup(func() { check(t, unix.Unmount(dir, 0)) })
			s := newStore(t, func(o *Options) { o.Dir, o.Reserve = dir, c.reserve })
			_, err := pullLayers(t, s, c.layer)
			wantError(t, err, c.refusal)
			wantIs(t, err, ErrNoSpace)
			wantEmpty(t, s)

			wantFetch(t, s, it.NewRegistry(t).Add("small:1", saying("fits")), Pull{}, "fits")
			// Pruning is the way out of a full disk, so it must need no space itself.
			for i := 0; os.WriteFile(filepath.Join(dir, fmt.Sprint(i)), make([]byte, 100<<10), 0o600) == nil; i++ {
			}
			_, err = s.Prune(Prune{All: true})
			check(t, err)
			wantEmpty(t, s)
		})
	}
}

func TestGarbledLayers(t *testing.T) {
	whole := it.Tar(it.File("f", it.Noise(100<<10)))
	for name, c := range map[string]struct {
		blob    []byte
		refusal string
	}{
		"not a tar":                {[]byte(it.Noise(2000)), "not a valid tar"},
		"tar cut short":            {whole[:50<<10], "not a valid tar"},
		"gzip cut short":           {it.Gzip(whole)[:50<<10], "unexpected EOF"},
		"zstd with a 1 GiB window": {[]byte{0x28, 0xb5, 0x2f, 0xfd, 0, 20 << 3, 1, 0, 0}, "window size exceeded"},
		"zstd cut short":           {it.Zstd(whole)[:50<<10], "unexpected EOF"},
	} {
		t.Run(name, func(t *testing.T) {
			s := newStore(t)
			wantError(t, fetchError(s, it.NewRegistry(t).Add("app:1", it.Build(runtime.GOARCH, "", c.blob)), Pull{}), c.refusal)
			wantEmpty(t, s)
		})
	}
}

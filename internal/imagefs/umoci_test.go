//go:build umoci

package imagefs

import (
	"archive/tar"
	"crypto/sha256"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandboxd/sandboxd/internal/fstree"
	it "github.com/sandboxd/sandboxd/internal/imagefs/imagetest"
	"github.com/sandboxd/sandboxd/internal/sandboxtest"
	"github.com/sandboxd/sandboxd/internal/userns"
)

func TestSameTreeAsUmociForOddEntries(t *testing.T) {
	long := strings.Repeat("n", 250)
	precise := it.File("precise", "x")
	precise.Format, precise.ModTime = tar.FormatPAX, time.Unix(1_600_000_000, 123_456_789)
	gnu := it.Symlink(long+"/gnu", strings.Repeat("target/", 100))
	gnu.Format = tar.FormatGNU
	base := entries{
		it.Dir("."), it.Dir(long), it.Dir(long + "/" + long), it.File(long+"/"+long+"/"+long, "long"), it.File(long+"/"+long+"/gone", ""), gnu, precise,
		it.File("späce \n\t\\ 名", "odd"), it.File("\xff\xfe", "not UTF-8"), it.File("empty", ""), it.File("large", it.Noise(3<<20+1)),
		it.Dir("usr"), it.Dir("usr/lib").WithXattrs("user.note"), it.Symlink("lib", "/usr/lib"), it.Symlink("usr/up", "../../usr/lib").WithOwner(3, 4),
		it.File("linked", "1").WithOwner(1000, 1001).WithXattrs("user.note"), it.Link("usr/link", "linked"), it.Link("usr/link2", "usr/link"),
		it.File("replaced", "old"), it.Link("survivor", "replaced"), it.Symlink("dangling", "/nowhere"), it.Special(tar.TypeFifo, "fifo"),
		it.Dir("opaque"), it.File("opaque/old", ""), it.Dir("opaque/sub"), it.File("opaque/sub/old", ""),
		it.Dir("gone"), it.Dir("gone/deep"), it.File("gone/deep/f", ""), it.Dir("was-dir"), it.File("was-dir/f", ""), it.File("was-file", ""),
		it.Symlink("was-link", "usr"), it.Dir("modes").WithMode(0o1777),
	}
	for _, mode := range []int64{0, 0o001, 0o111, 0o222, 0o400, 0o666, 0o777, 0o1644, 0o2755, 0o4711} {
		file, dir := fmt.Sprintf("modes/f%o", mode), fmt.Sprintf("modes/d%o", mode&^unix.S_ISUID)
		base = append(base, it.File(file, "x").WithMode(mode).WithOwner(7, 65535), it.Dir(dir).WithMode(mode&^unix.S_ISUID).WithOwner(8, 9), it.File(dir+"/f", "x"))
	}
	changes := entries{
		it.Dir("opaque").WithMode(0o750), it.File("opaque/early", ""), it.File("opaque/.wh..wh..opq", ""), it.Dir("opaque/sub"), it.File("opaque/sub/new", ""),
		it.File(".wh.gone", ""), it.File(long+"/"+long+"/.wh.gone", ""), it.File(".wh.never-was", ""), it.File("usr/.wh.link2", ""),
		it.File("was-dir", "file"), it.Dir("was-file"), it.Dir("was-link"), it.File("was-link/f", ""), it.File("replaced", "new"),
		it.File("lib/through-absolute", ""), it.File("usr/up/through-relative", ""), it.Link("across-layers", "large"), it.File("modes/d0/added", ""),
	}
	compareWithUmoci(t, it.New(it.Tar(base...), it.Tar(changes...), it.Tar(it.Dir("gone"), it.File("gone/back", ""))), 60)
}

func TestSameTreeAsUmociForDebian(t *testing.T) {
	tars := it.Tars(t, sandboxtest.Image(t, "debian"))
	compareWithUmoci(t, it.Build(runtime.GOARCH, "", tars...), 1000)
}

func compareWithUmoci(t *testing.T, image it.Image, atLeast int) {
	layout, bundle := it.WriteDir(t, image.Layout("test")...), filepath.Join(t.TempDir(), "bundle")
	if out, err := exec.Command("umoci", "raw", "unpack", "--image", layout+":test", bundle).CombinedOutput(); err != nil {
		t.Fatalf("umoci: %v\n%s", err, out)
	}
	// Like umoci, take the image's ids as this namespace's.
	s := newStore(t, func(o *Options) { o.IDs = userns.IDs{} })
	img, err := s.Get(t.Context(), it.NewRegistry(t).Add("app:1", image), Pull{})
	check(t, err)
	defer img.Release()

	ours, theirs := describeTree(t, img.Root, 0), describeTree(t, bundle, unix.S_ISUID|unix.S_ISGID)
	if len(theirs) < atLeast {
		t.Fatalf("umoci made only %d entries", len(theirs))
	}
	devices := deviceNames(t, image)
	for path, want := range theirs {
		if slices.Contains(devices, path) {
			want = ""
		}
		if ours[path] != want {
			t.Errorf("%.100q:\n ours   %s\n umoci's %s", path, ours[path], want)
		}
		delete(ours, path)
	}
	for path := range ours {
		t.Errorf("%.100q is not in umoci's tree", path)
	}
}

// deviceNames lists what we leave out. In a user namespace umoci makes empty files of them.
func deviceNames(t *testing.T, image it.Image) (devices []string) {
	for _, layer := range image.Layers {
		plain, err := decompress(strings.NewReader(string(layer)))
		check(t, err)
		r := tar.NewReader(plain)
		for hdr, err := r.Next(); err == nil; hdr, err = r.Next() {
			if hdr.Typeflag == tar.TypeChar || hdr.Typeflag == tar.TypeBlock {
				devices = append(devices, filepath.Clean(hdr.Name))
			}
		}
	}
	return devices
}

// describeTree gives all that a program can see of each entry, less ignoredBits of files' modes.
func describeTree(t *testing.T, root string, ignoredBits uint32) map[string]string {
	tree := map[string]string{}
	check(t, fstree.Walk(unix.AT_FDCWD, root, fstree.Visitor{Visit: func(n *fstree.Node) (err error) {
		st, path := n.Stat, filepath.Join(root, n.Path())
		var content []byte
		if n.IsRegular() {
			st.Mode &^= ignoredBits
			content, err = os.ReadFile(path)
		}
		target, _ := os.Readlink(path)
		note := make([]byte, 16)
		_, _ = unix.Lgetxattr(path, "user.note", note)
		tree[n.Path()] = fmt.Sprintf("mode %o, owner %d:%d, %d links, mtime %v, content %.8x, target %q, note %q",
			st.Mode, st.Uid, st.Gid, st.Nlink, st.Mtim, sha256.Sum256(content), target, strings.TrimRight(string(note), "\x00"))
		return err
	}}))
	return tree
}

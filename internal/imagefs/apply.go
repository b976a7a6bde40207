package imagefs

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"io/fs"
	"math"
	"path"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/sandboxd/sandboxd/internal/userns"
)

var errBadTar = errors.New("not a valid tar archive")

// applier applies an image's layers, in order, to one directory that nobody else writes.
type applier struct {
	ids    userns.IDs
	budget *budget
	root   *node
	rootFD int
	layer  int
	// implied is for directories that no entry describes.
	implied attrs
	// keptBits are the mode bits that survive the umask.
	keptBits uint32
	buf      []byte

	lastPath string
	lastDir  *node
	openDir  *node
	openFD   int
}

func newApplier(root string, ids userns.IDs, b *budget) (*applier, error) {
	var made unix.Stat_t
	if err := errors.Join(unix.Mkdir(root, 0o777), unix.Stat(root, &made)); err != nil {
		return nil, &fs.PathError{Op: "mkdir", Path: root, Err: err}
	}
	fd, err := unix.Open(root, unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: root, Err: err}
	}
	a := &applier{ids: ids, budget: b, rootFD: fd, keptBits: made.Mode & 0o777, buf: make([]byte, chunkSize)}
	a.implied = a.attrsOf(&tar.Header{Typeflag: tar.TypeDir, Mode: 0o755})
	a.root = &node{kind: tar.TypeDir, children: map[string]*node{}, attrs: a.implied}
	return a, nil
}

func (a *applier) close() {
	a.closeDir()
	_ = unix.Close(a.rootFD)
}

// apply adds the next layer.
func (a *applier) apply(ctx context.Context, layer io.Reader) error {
	a.layer++
	a.lastDir = nil
	archive := tar.NewReader(layer)
	for ctx.Err() == nil {
		hdr, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return fmt.Errorf("%w: %w", errBadTar, err)
		}
		if err := a.entry(hdr, archive); err != nil {
			return fmt.Errorf("%.200q: %w", hdr.Name, err)
		}
	}
	return context.Cause(ctx)
}

// splitEntry parts an entry's name into its directory and its own name, which is "." for the root.
func splitEntry(unsafeName string) (dir, name string, err error) {
	if len(unsafeName) >= unix.PathMax {
		return "", "", unix.ENAMETOOLONG
	}
	clean := path.Clean(strings.TrimLeft(unsafeName, "/"))
	if clean == ".." || strings.HasPrefix(clean, "../") {
		return "", "", errors.New("the path leads out of the image")
	}
	dir, name = path.Split(clean)
	if len(name) > unix.NAME_MAX+len(whiteoutPrefix) {
		return "", "", unix.ENAMETOOLONG
	}
	return dir, name, nil
}

func (a *applier) entry(hdr *tar.Header, content io.Reader) error {
	if err := a.budget.admit(min(max(hdr.Size, 0), math.MaxInt64/2) + xattrBytes(hdr)); err != nil {
		return err
	}
	if hdr.Typeflag == tar.TypeXGlobalHeader {
		return nil
	}
	dirPath, name, err := splitEntry(hdr.Name)
	switch {
	case err != nil:
		return err
	case name == "." && hdr.Typeflag != tar.TypeDir:
		return errors.New("the root is not a directory")
	case name == ".": // its mode and owner are not the image's to choose
		return nil
	case strings.HasPrefix(name, whiteoutPrefix):
		return a.whiteout(dirPath, name)
	}
	dir, err := a.enter(dirPath)
	if err != nil {
		return err
	}
	switch hdr.Typeflag {
	case tar.TypeDir:
		return a.directory(dir, name, hdr)
	case tar.TypeLink:
		return a.hardLink(dir, name, hdr.Linkname)
	}
	return a.leaf(dir, name, hdr, content)
}

// vacate removes what has that name, and opens dir.
func (a *applier) vacate(dir *node, name string) (int, error) {
	if old := dir.children[name]; old != nil {
		if err := a.remove(old); err != nil {
			return -1, err
		}
	}
	return a.open(dir)
}

func (a *applier) directory(parent *node, name string, hdr *tar.Header) error {
	dir := parent.children[name]
	if dir == nil || dir.kind != tar.TypeDir {
		_, err := a.vacate(parent, name)
		if err == nil {
			dir, err = a.makeDir(parent, name)
		}
		if err != nil {
			return err
		}
	}
	dir.layer, dir.attrs = a.layer, a.attrsOf(hdr)
	if xattrBytes(hdr) == 0 {
		return nil
	}
	fd, err := a.openBeneath(dir, unix.O_RDONLY)
	if err != nil {
		return err
	}
	return errors.Join(setXattrs(fd, hdr), unix.Close(fd))
}

func (a *applier) leaf(dir *node, name string, hdr *tar.Header, content io.Reader) error {
	fd, err := a.vacate(dir, name)
	if err != nil {
		return err
	}
	n, at := &node{kind: hdr.Typeflag}, a.attrsOf(hdr)
	switch hdr.Typeflag {
	case tar.TypeReg, tar.TypeGNUSparse, tar.TypeCont:
		n.kind, n.size = tar.TypeReg, hdr.Size
		n.crc, err = a.regular(fd, name, hdr, content)
	case tar.TypeSymlink:
		if err = unix.Symlinkat(hdr.Linkname, fd, name); err == nil {
			err = unix.Fchownat(fd, name, at.uid, at.gid, unix.AT_SYMLINK_NOFOLLOW)
		}
	case tar.TypeFifo:
		if err = unix.Mkfifoat(fd, name, 0); err == nil {
			err = at.setOwnerAndMode(fd, name)
		}
	case tar.TypeChar, tar.TypeBlock:
		// Left out, but remembered for the hard links that may follow.
		a.record(dir, name, &node{kind: tar.TypeChar})
		return nil
	default:
		return fmt.Errorf("unknown entry type %q", hdr.Typeflag)
	}
	if err != nil {
		return err
	}
	a.record(dir, name, n)
	return at.setTime(fd, name)
}

func (a *applier) regular(dirFD int, name string, hdr *tar.Header, content io.Reader) (crc uint32, err error) {
	at := a.attrsOf(hdr)
	fd, err := unix.Openat(dirFD, name, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, at.mode)
	if err != nil {
		return 0, err
	}
	defer func() { err = errors.Join(err, unix.Close(fd)) }()
	if crc, err = a.write(fd, content, hdr.Size); err != nil {
		return 0, err
	}
	if at.mode&^a.keptBits != 0 {
		err = unix.Fchmod(fd, at.mode)
	}
	return crc, errors.Join(err, setXattrs(fd, hdr), unix.Fchown(fd, at.uid, at.gid))
}

func (a *applier) write(fd int, content io.Reader, size int64) (crc uint32, err error) {
	for size > 0 {
		data := a.buf[:min(size, chunkSize)]
		size -= int64(len(data))
		if _, err := io.ReadFull(content, data); err != nil {
			return 0, fmt.Errorf("%w: %w", errBadTar, err)
		}
		if err := a.budget.keepReserve(int64(len(data))); err != nil {
			return 0, err
		}
		crc = crc32.Update(crc, castagnoli(), data)
		for len(data) > 0 {
			n, err := unix.Write(fd, data)
			if err != nil {
				return 0, err
			}
			data = data[n:]
		}
	}
	return crc, nil
}

func (a *applier) hardLink(dir *node, name, unsafeTarget string) error {
	target, err := a.linkTarget(unsafeTarget)
	if err != nil {
		return fmt.Errorf("hard link to %.200q: %w", unsafeTarget, err)
	}
	if target == dir.children[name] {
		target.layer = a.layer
		return nil
	}
	fd, err := a.vacate(dir, name)
	if err != nil {
		return err
	}
	if target.kind != tar.TypeChar {
		from, err := a.openBeneath(target.parent, unix.O_PATH)
		if err != nil {
			return err
		}
		if err := errors.Join(unix.Linkat(from, target.name, fd, name, 0), unix.Close(from)); err != nil {
			return err
		}
	}
	a.record(dir, name, &node{kind: target.kind, size: target.size, crc: target.crc, hardLink: true})
	return nil
}

func (a *applier) linkTarget(unsafeName string) (*node, error) {
	dirPath, name, err := splitEntry(unsafeName)
	if err != nil {
		return nil, err
	}
	dir, err := a.resolve(dirPath, false)
	if err != nil {
		return nil, err
	}
	target := dir.children[name]
	if target == nil || target.kind == tar.TypeDir {
		return nil, errors.New("no such file in the image")
	}
	return target, nil
}

// finish checks the tree and completes its directories. It returns the tree's seal and disk usage.
func (a *applier) finish() (sum seal, usage int64, err error) {
	// A link here would send one of the sandbox's mounts elsewhere.
	for _, name := range []string{"proc", "dev", "sys", "workspace"} {
		if n := a.root.children[name]; n != nil && n.kind != tar.TypeDir {
			return sum, 0, fmt.Errorf("the image's /%s is a link or a file, and must be a directory", name)
		}
	}
	dirs := []*node{a.root}
	for i := 0; i < len(dirs); i++ {
		for _, n := range dirs[i].children {
			if n.kind == tar.TypeDir {
				dirs = append(dirs, n)
			}
			if n.kind == tar.TypeReg {
				sum.add(n.size, n.crc)
			}
			if n.kind != tar.TypeChar && !n.hardLink {
				usage += onDisk(n.size)
			}
		}
	}
	// Children first, as a parent's mode may shut us out.
	for i := len(dirs) - 1; i >= 0; i-- {
		if err := a.completeDir(dirs[i]); err != nil {
			return sum, 0, fmt.Errorf("%.200q: %w", dirs[i].path(), err)
		}
	}
	return sum, usage, nil
}

func (a *applier) completeDir(dir *node) (err error) {
	fd, name := a.rootFD, "."
	if dir != a.root {
		name = dir.name
		if fd, err = a.open(dir.parent); err != nil {
			return err
		}
	}
	return errors.Join(dir.attrs.setTime(fd, name), dir.attrs.setOwnerAndMode(fd, name))
}

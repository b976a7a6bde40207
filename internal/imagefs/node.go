package imagefs

import (
	"archive/tar"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// node mirrors one file of the tree being unpacked. Paths are resolved against the nodes, so the
// kernel is only ever given real directories and single names, and is asked nothing.
type node struct {
	name   string
	parent *node
	// kind is a tar type flag. Devices are all tar.TypeChar, and are not on the disk.
	kind byte
	// layer is the last layer that made the node or went through it; whiteouts spare their own layer.
	layer int

	// Regular files:
	size     int64
	crc      uint32
	hardLink bool

	// Directories, whose attributes are set last, as making a child changes the mtime:
	children map[string]*node
	attrs    attrs
	// purged is the last layer that removed everything older from it.
	purged  int
	pathLen int
}

const (
	maxSymlinks = 40
	// maxDepth bounds the work for one entry, and is far beyond any real image.
	maxDepth = 512
)

// path is relative to the root, and has no link in it.
func (n *node) path() string {
	names := []string{}
	for ; n.parent != nil; n = n.parent {
		names = append(names, n.name)
	}
	names = append(names, ".")
	slices.Reverse(names)
	return strings.Join(names, "/")
}

func (n *node) depth() (levels int) {
	for ; n.parent != nil; n = n.parent {
		levels++
	}
	return levels
}

// record adds a child to a directory's mirror.
func (a *applier) record(dir *node, name string, n *node) *node {
	// A clone, so that the entry's whole path is not kept.
	n.name, n.parent, n.layer = strings.Clone(name), dir, a.layer
	dir.children[n.name] = n
	return n
}

// resolve finds a directory as a process chrooted into the tree would. With create it makes what is
// missing; without, the error is then fs.ErrNotExist.
func (a *applier) resolve(path string, create bool) (*node, error) {
	links := 0
	return a.walk(a.root, path, create, &links)
}

func (a *applier) walk(dir *node, path string, create bool, links *int) (*node, error) {
	if strings.HasPrefix(path, "/") {
		dir = a.root
	}
	for name := range strings.SplitSeq(path, "/") {
		var err error
		switch child := dir.children[name]; {
		case name == "" || name == "." || name == ".." && dir == a.root:
		case name == "..":
			dir = dir.parent
		case child == nil && create:
			if err = a.budget.admit(0); err == nil {
				dir, err = a.makeDir(dir, name)
			}
		case child == nil:
			err = fs.ErrNotExist
		case child.kind == tar.TypeDir:
			dir = child
		case child.kind == tar.TypeSymlink:
			dir, err = a.follow(child, create, links)
		default:
			err = unix.ENOTDIR
		}
		if err != nil {
			return nil, err
		}
	}
	return dir, nil
}

func (a *applier) follow(link *node, create bool, links *int) (*node, error) {
	if *links++; *links > maxSymlinks {
		return nil, unix.ELOOP
	}
	// Read back rather than mirrored: a million targets could take gigabytes.
	n, err := unix.Readlinkat(a.rootFD, link.path(), a.buf[:unix.PathMax])
	if err != nil {
		return nil, err
	}
	return a.walk(link.parent, string(a.buf[:n]), create, links)
}

// enter resolves the directory that an entry goes into. Archives list a directory's files together,
// so the last answer is kept.
func (a *applier) enter(path string) (*node, error) {
	if a.lastDir != nil && path == a.lastPath {
		return a.lastDir, nil
	}
	dir, err := a.resolve(path, true)
	if err != nil {
		return nil, err
	}
	for n := dir; n != nil; n = n.parent {
		n.layer = a.layer
	}
	a.lastPath, a.lastDir = path, dir
	return dir, nil
}

// open returns a descriptor of dir that is good until the next call.
func (a *applier) open(dir *node) (int, error) {
	if dir == a.openDir {
		return a.openFD, nil
	}
	fd, err := a.openBeneath(dir, unix.O_PATH)
	if err != nil {
		return -1, err
	}
	a.closeDir()
	a.openDir, a.openFD = dir, fd
	return fd, nil
}

// openBeneath has the kernel enforce what the mirror promises, in case the file system folds case.
func (a *applier) openBeneath(dir *node, flags uint64) (int, error) {
	return unix.Openat2(a.rootFD, dir.path(), &unix.OpenHow{
		Flags:   flags | unix.O_DIRECTORY | unix.O_CLOEXEC,
		Resolve: unix.RESOLVE_BENEATH | unix.RESOLVE_NO_SYMLINKS,
	})
}

func (a *applier) closeDir() {
	if a.openDir != nil {
		_ = unix.Close(a.openFD)
		a.openDir = nil
	}
}

func (a *applier) makeDir(parent *node, name string) (*node, error) {
	pathLen := parent.pathLen + 1 + len(name)
	if pathLen >= unix.PathMax-unix.NAME_MAX-2 || parent.depth() >= maxDepth {
		return nil, fmt.Errorf("%w: directories are nested too deep", ErrTooLarge)
	}
	fd, err := a.open(parent)
	if err == nil {
		err = unix.Mkdirat(fd, name, 0o755)
	}
	if err != nil {
		return nil, err
	}
	dir := &node{kind: tar.TypeDir, children: map[string]*node{}, attrs: a.implied, pathLen: pathLen}
	return a.record(parent, name, dir), nil
}

// remove deletes a node and all beneath it.
func (a *applier) remove(n *node) error {
	flags := 0
	if n.kind == tar.TypeDir {
		flags = unix.AT_REMOVEDIR
	}
	for _, child := range n.children {
		if err := a.remove(child); err != nil {
			return err
		}
	}
	if n.kind == tar.TypeDir || n.kind == tar.TypeSymlink {
		a.lastDir = nil
	}
	delete(n.parent.children, n.name)
	if n.kind == tar.TypeChar {
		return nil
	}
	fd, err := a.open(n.parent)
	if err != nil {
		return err
	}
	return unix.Unlinkat(fd, n.name, flags)
}

const (
	whiteoutPrefix = ".wh."
	opaqueWhiteout = ".wh..wh..opq"
)

// whiteout applies a deletion marker. What is not there needs no deleting.
func (a *applier) whiteout(dirPath, marker string) error {
	dir, err := a.resolve(dirPath, false)
	switch {
	case errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENOTDIR):
		return nil
	case err != nil:
		return err
	case marker == opaqueWhiteout:
		return a.purge(dir)
	}
	if n := dir.children[strings.TrimPrefix(marker, whiteoutPrefix)]; n != nil {
		return a.hide(n)
	}
	return nil
}

// hide removes what lower layers put at n.
func (a *applier) hide(n *node) error {
	if n.layer < a.layer {
		return a.remove(n)
	}
	return a.purge(n)
}

// purge removes what lower layers put in dir.
func (a *applier) purge(dir *node) error {
	if dir.purged == a.layer {
		return nil
	}
	dir.purged = a.layer
	for _, child := range dir.children {
		if err := a.hide(child); err != nil {
			return err
		}
	}
	return nil
}

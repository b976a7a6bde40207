// Package fstree walks, measures and removes trees that a sandbox wrote.
//
// It works by descriptors, follows no link, enters no other mount, and takes any depth with a few descriptors.
// If the tree changes during a walk, what moved may be missed or seen twice, but a walk never leaves its tree
// by climbing.
package fstree

import (
	"errors"
	"io/fs"
	"sync"

	"golang.org/x/sys/unix"
)

// maxOpen is how many directories below the root a walk keeps open.
const maxOpen = 16

// Node is one entry of a tree. It is valid only during the call that receives it.
type Node struct {
	// Dir is the open directory that holds Name.
	Dir  int
	Name string
	// Stat is not set for Visitor.Leave.
	Stat unix.Stat_t
	// Depth is 1 for an entry of the root.
	Depth int

	parent []byte
}

// Path is the node's path from the root. It costs as much as it is long, so check PathLen in a deep tree.
func (n *Node) Path() string { return string(n.parent) + n.Name }

// PathLen is the length of Path.
func (n *Node) PathLen() int { return len(n.parent) + len(n.Name) }

// Visitor receives the entries below a root, in no fixed order.
type Visitor struct {
	// Visit gets every entry, a directory before its content. It may return fs.SkipDir for a directory.
	Visit func(*Node) error
	// Leave, if set, gets every directory after its content.
	Leave func(*Node) error
}

// level is a directory on the way from the root to the walk's position.
type level struct {
	fd       int // -1 while closed
	name     string
	dev, ino uint64 // set once it has been closed
	subdirs  []string
}

type walker struct {
	Visitor
	levels []level
	path   []byte
	buffer []byte
	node   Node
}

var buffers = sync.Pool{New: func() any { return new([32 << 10]byte) }}

// Walk visits everything below the directory name in dir, which may be unix.AT_FDCWD.
// Links are followed only in the parents that name spells out, so those must be out of a sandbox's reach.
func Walk(dir int, name string, visitor Visitor) error {
	root, err := unix.Openat(dir, name, openFlags, 0)
	if err != nil {
		return &fs.PathError{Op: "open", Path: name, Err: err}
	}
	buffer := buffers.Get().(*[32 << 10]byte)
	defer buffers.Put(buffer)
	w := walker{Visitor: visitor, levels: []level{{fd: root}}, buffer: buffer[:]}
	defer w.truncate(0)

	for err = w.read(); err == nil; {
		switch {
		case len(w.top().subdirs) > 0:
			err = w.descend()
		case len(w.levels) > 1:
			err = w.ascend()
		default:
			return nil
		}
	}
	return err
}

const openFlags = unix.O_RDONLY | unix.O_DIRECTORY | unix.O_NOFOLLOW | unix.O_CLOEXEC

func openDir(dir int, name string) (int, error) {
	return unix.Openat2(dir, name, &unix.OpenHow{Flags: openFlags, Resolve: unix.RESOLVE_NO_XDEV})
}

// absent reports whether err means that a directory is gone, is something else by now, or is a mount.
func absent(err error) bool {
	return errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR) ||
		errors.Is(err, unix.ELOOP) || errors.Is(err, unix.EXDEV)
}

func (w *walker) top() *level { return &w.levels[len(w.levels)-1] }

func (w *walker) at(name string) *Node {
	w.node = Node{Dir: w.top().fd, Name: name, Depth: len(w.levels), parent: w.path}
	return &w.node
}

// read visits the entries of the deepest directory, and notes its subdirectories for later.
func (w *walker) read() error {
	for {
		n, err := unix.Getdents(w.top().fd, w.buffer)
		if errors.Is(err, unix.ENOENT) || n == 0 {
			return nil
		}
		if err != nil {
			return &fs.PathError{Op: "read directory", Path: w.top().name, Err: err}
		}
		_, _, names := unix.ParseDirent(w.buffer[:n], -1, nil)
		for _, name := range names {
			if err := w.visit(w.at(name)); err != nil {
				return err
			}
		}
	}
}

func (w *walker) visit(node *Node) error {
	err := unix.Fstatat(node.Dir, node.Name, &node.Stat, unix.AT_SYMLINK_NOFOLLOW)
	if errors.Is(err, unix.ENOENT) {
		return nil
	}
	if err != nil {
		return &fs.PathError{Op: "stat", Path: node.Name, Err: err}
	}
	err = w.Visit(node)
	if errors.Is(err, fs.SkipDir) {
		return nil
	}
	if err == nil && node.IsDir() {
		w.top().subdirs = append(w.top().subdirs, node.Name)
	}
	return err
}

// IsDir reports whether the node is a directory.
func (n *Node) IsDir() bool { return n.Stat.Mode&unix.S_IFMT == unix.S_IFDIR }

// IsRegular reports whether the node is a regular file.
func (n *Node) IsRegular() bool { return n.Stat.Mode&unix.S_IFMT == unix.S_IFREG }

func (w *walker) descend() error {
	top := w.top()
	name := top.subdirs[len(top.subdirs)-1]
	top.subdirs = top.subdirs[:len(top.subdirs)-1]
	fd, err := openDir(top.fd, name)
	if absent(err) {
		return nil
	}
	if err != nil {
		return &fs.PathError{Op: "open", Path: name, Err: err}
	}
	w.levels = append(w.levels, level{fd: fd, name: name})
	w.path = append(append(w.path, name...), '/')
	if far := len(w.levels) - 1 - maxOpen; far > 0 && w.levels[far].fd >= 0 {
		w.levels[far].dev, w.levels[far].ino = identify(w.levels[far].fd)
		w.levels[far].close()
	}
	return w.read()
}

func (w *walker) ascend() error {
	depth := len(w.levels) - 1
	name := w.top().name
	parent := &w.levels[depth-1]
	found := parent.fd >= 0 || parent.reopen(w.top().fd, "..")
	w.truncate(depth)
	if !found {
		w.retrace()
		return nil
	}
	if w.Leave == nil {
		return nil
	}
	return w.Leave(w.at(name))
}

// retrace finds the way down from the root again after a directory was moved, and gives up the part that is gone.
func (w *walker) retrace() {
	for i := 1; i < len(w.levels); i++ {
		if !w.levels[i].reopen(w.levels[i-1].fd, w.levels[i].name) {
			w.truncate(i)
			return
		}
		if i > 1 {
			w.levels[i-1].close()
		}
	}
}

func (w *walker) truncate(depth int) {
	for len(w.levels) > depth {
		w.top().close()
		if len(w.levels) > 1 {
			w.path = w.path[:len(w.path)-len(w.top().name)-1]
		}
		w.levels = w.levels[:len(w.levels)-1]
	}
}

// reopen opens a closed level as name in dir, if that is still the same directory.
func (l *level) reopen(dir int, name string) bool {
	fd, err := openDir(dir, name)
	if err != nil {
		return false
	}
	l.fd = fd
	if dev, ino := identify(fd); dev != l.dev || ino != l.ino {
		l.close()
	}
	return l.fd >= 0
}

func (l *level) close() {
	if l.fd >= 0 {
		_ = unix.Close(l.fd)
		l.fd = -1
	}
}

func identify(fd int) (dev, ino uint64) {
	var stat unix.Stat_t
	_ = unix.Fstat(fd, &stat) // it cannot fail on an open directory
	return stat.Dev, stat.Ino
}

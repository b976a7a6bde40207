// Package workspace is the one place that touches files a sandbox can write.
//
// A Dir reaches them only by descriptors resolved beneath it, so no link or race leads outside.
// A Store keeps one persistent Workspace for each identity. It refuses work over the quota,
// but does not stop a command that is already running.
package workspace

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/sandboxd/sandboxd/internal/fstree"
)

// MountPoint is where a sandbox sees its workspace.
const MountPoint = "/workspace"

// Dir is a handle on a directory that a sandbox can write. Its methods take untrusted paths, relative to it and in
// Display's form. They fail with ErrBadPath or fs.ErrNotExist where the path is at fault.
type Dir struct {
	fd        int
	uid, gid  int
	mountedAt string
}

// OpenDir opens a trusted path. What the Dir makes is owned by uid and gid, as chown takes them; -1 is the process's own.
func OpenDir(path string, uid, gid int) (*Dir, error) {
	fd, err := unix.Open(path, dirFlags|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	return &Dir{fd: fd, uid: uid, gid: gid, mountedAt: MountPoint}, nil
}

// Close releases the handle.
func (d *Dir) Close() error {
	fd := d.fd
	d.fd = -1
	return unix.Close(fd)
}

// Sub opens a directory below d.
func (d *Dir) Sub(unsafeName string) (*Dir, error) {
	name, err := Clean(unsafeName)
	if err != nil {
		return nil, err
	}
	fd, err := d.open(name, dirFlags)
	if err != nil {
		return nil, readError(name, err)
	}
	return &Dir{fd: fd, uid: d.uid, gid: d.gid, mountedAt: path.Join(d.mountedAt, name)}, nil
}

// Open opens a regular file for reading. Anything else is fs.ErrNotExist.
func (d *Dir) Open(unsafeName string) (*os.File, error) {
	name, err := Clean(unsafeName)
	if err != nil {
		return nil, err
	}
	return d.openRegular(name)
}

// Lacks reports whether there is surely nothing at a path, wherever a link on it leads.
func (d *Dir) Lacks(name string) bool {
	_, err := d.stat(name)
	return errors.Is(err, unix.ENOENT)
}

func (d *Dir) openRegular(name string) (*os.File, error) {
	fd, err := d.open(name, readFlags)
	if err != nil {
		return nil, readError(name, err)
	}
	var stat unix.Stat_t
	if err := unix.Fstat(fd, &stat); err != nil || !isRegular(&stat) {
		closeFD(fd)
		return nil, notRegular(name)
	}
	return os.NewFile(uintptr(fd), name), nil
}

// ReadFile gives a regular file's content, up to its first limit bytes.
func (d *Dir) ReadFile(unsafeName string, limit int64) ([]byte, error) {
	file, err := d.Open(unsafeName)
	if err != nil {
		return nil, err
	}
	content, err := io.ReadAll(io.LimitReader(file, limit))
	return content, errors.Join(err, file.Close())
}

// Mkdir makes a directory and its parents. One that is there already is no error.
func (d *Dir) Mkdir(unsafeName string) error {
	name, err := Clean(unsafeName)
	if err != nil {
		return err
	}
	fd, err := d.mkdirAll(name)
	if err != nil {
		return writeError(name, err)
	}
	return unix.Close(fd)
}

// mkdirAll opens the directory name, and first makes what is missing of it.
func (d *Dir) mkdirAll(name string) (int, error) {
	fd, err := d.open(name, dirFlags)
	if !errors.Is(err, unix.ENOENT) || name == "." {
		return fd, err
	}
	parent, err := d.mkdirAll(path.Dir(name))
	if err != nil {
		return -1, err
	}
	defer closeFD(parent)
	if err := d.mkdirAt(parent, path.Base(name), 0o755); err != nil && !errors.Is(err, unix.EEXIST) {
		return -1, err
	}
	return d.open(name, dirFlags)
}

func (d *Dir) mkdirAt(parent int, base string, mode uint32) error {
	if err := unix.Mkdirat(parent, base, mode); err != nil {
		return err
	}
	fd, err := unix.Openat(parent, base, dirFlags|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer closeFD(fd)
	return d.own(fd, mode)
}

// own gives a new file its owner, and its mode whatever the umask is.
func (d *Dir) own(fd int, mode uint32) error {
	if err := unix.Fchown(fd, d.uid, d.gid); err != nil {
		return err
	}
	return unix.Fchmod(fd, mode&0o777)
}

// WriteFile makes a file and its parents, in place of any file or link of that name. It is neither atomic nor
// durable, and knows no quota: an Upload is and does.
func (d *Dir) WriteFile(unsafeName string, content io.Reader, mode fs.FileMode) error {
	name, err := Clean(unsafeName)
	if err != nil {
		return err
	}
	return d.writeFile(name, content, uint32(mode.Perm()))
}

func (d *Dir) writeFile(name string, content io.Reader, mode uint32) error {
	parent, err := d.vacate(name)
	if err != nil {
		return writeError(name, err)
	}
	defer closeFD(parent)
	fd, err := unix.Openat(parent, path.Base(name), unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, 0o600)
	if err != nil {
		return writeError(name, err)
	}
	file := os.NewFile(uintptr(fd), name)
	if err = d.own(fd, mode); err == nil {
		_, err = io.Copy(file, content)
	}
	return errors.Join(err, file.Close())
}

// vacate opens name's parent, made if need be, with no file or link at name.
func (d *Dir) vacate(name string) (int, error) {
	parent, err := d.mkdirAll(path.Dir(name))
	if err != nil {
		return -1, err
	}
	if err := unix.Unlinkat(parent, path.Base(name), 0); err != nil && !errors.Is(err, unix.ENOENT) {
		closeFD(parent)
		return -1, err
	}
	return parent, nil
}

// Remove deletes a file, or a directory with all in it. A link is deleted, not what it leads to.
func (d *Dir) Remove(unsafeName string) error {
	name, err := Clean(unsafeName)
	if err != nil {
		return err
	}
	if name == "." {
		return fmt.Errorf("%w: the root cannot be deleted", ErrBadPath)
	}
	parent, err := d.open(path.Dir(name), dirFlags)
	if err != nil {
		return readError(name, err)
	}
	defer closeFD(parent)
	var stat unix.Stat_t
	if err := unix.Fstatat(parent, path.Base(name), &stat, unix.AT_SYMLINK_NOFOLLOW); err != nil {
		return readError(name, err)
	}
	err = fstree.RemoveAt(parent, path.Base(name))
	if errors.Is(err, unix.ENOTEMPTY) || errors.Is(err, unix.ENOTDIR) {
		return badPath(name, "keeps changing: a running command writes to it")
	}
	return err
}

// Clear deletes all that d holds.
func (d *Dir) Clear() error { return fstree.Clear(d.fd, ".") }

// CopyFrom copies source's directories, regular files and links into d, with their permissions.
// Links are copied as they are. Other kinds of file are left out.
func (d *Dir) CopyFrom(source *Dir) error {
	return fstree.Walk(source.fd, ".", fstree.Visitor{Visit: func(n *fstree.Node) error {
		if n.PathLen() >= unix.PathMax {
			return errTooDeep
		}
		switch name := n.Path(); n.Stat.Mode & unix.S_IFMT {
		case unix.S_IFDIR:
			return d.copyDir(name, n.Stat.Mode)
		case unix.S_IFLNK:
			return d.copyLink(name, n)
		case unix.S_IFREG:
			file, err := source.openRegular(name)
			if err != nil {
				return err
			}
			return errors.Join(d.writeFile(name, file, n.Stat.Mode), file.Close())
		}
		return nil
	}})
}

// CopySize is about the disk space that a copy would take. That has no holes and no hard links.
func (d *Dir) CopySize() (bytes int64, err error) {
	err = fstree.Walk(d.fd, ".", fstree.Visitor{Visit: func(n *fstree.Node) error {
		bytes = min(bytes+min(n.Stat.Size, 1<<60)+blockSize, 1<<61)
		return nil
	}})
	return bytes, err
}

func (d *Dir) copyDir(name string, mode uint32) error {
	fd, err := d.mkdirAll(name)
	if err != nil {
		return writeError(name, err)
	}
	defer closeFD(fd)
	return d.own(fd, mode)
}

func (d *Dir) copyLink(name string, link *fstree.Node) error {
	target, err := readlinkAt(link.Dir, link.Name)
	if err != nil {
		return readError(name, err)
	}
	parent, err := d.vacate(name)
	if err != nil {
		return writeError(name, err)
	}
	defer closeFD(parent)
	if err := unix.Symlinkat(target, parent, link.Name); err != nil {
		return writeError(name, err)
	}
	return unix.Fchownat(parent, link.Name, d.uid, d.gid, unix.AT_SYMLINK_NOFOLLOW)
}

// join is path.Join for a clean directory and a clean path below it.
func join(dir, name string) string { return strings.TrimPrefix(dir+"/", "./") + name }

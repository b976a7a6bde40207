package workspace

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"

	"golang.org/x/sys/unix"

	"github.com/sandboxd/sandboxd/internal/fstree"
)

// The directories that every command finds in its workspace.
const (
	FilesDir = "files"
	OutDir   = "out"
	TmpDir   = "tmp"
)

const (
	homeMode = 0o700
	tmpMode  = unix.S_ISVTX | 0o777
)

func (w *Workspace) owner() (uid, gid int) { return w.store.options.IDs.Owner(w.UID, w.UID) }

// open makes Home the directory that is at HomePath now. The caller holds life, and nobody uses the workspace.
func (w *Workspace) open() error {
	var stat unix.Stat_t
	err := unix.Stat(w.HomePath, &stat)
	if err == nil && w.Home != nil && stat.Ino == w.homeInode {
		return nil
	}
	// Anything still attached has a directory mounted that another process removed.
	w.evictAll()
	w.closeHome()
	fresh := errors.Is(err, unix.ENOENT)
	if err := w.claimDir(w.HomePath, homeMode); err != nil {
		return err
	}
	if err := w.claimDir(w.TmpPath, tmpMode); err != nil {
		return err
	}
	uid, gid := w.owner()
	if w.Home, err = OpenDir(w.HomePath, uid, gid); err != nil {
		return err
	}
	if err = unix.Fstat(w.Home.fd, &stat); err == nil && fresh {
		err = w.restore()
	}
	if err != nil {
		w.closeHome()
		return err
	}
	if fresh || stat.Ino != w.homeInode {
		w.homeInode = stat.Ino
		w.durable.Store(false)
		w.meter.doubt()
	}
	return nil
}

// claimDir makes a directory for the identity, or hands it one that was copied here, with all in it.
func (w *Workspace) claimDir(path string, mode uint32) error {
	if err := unix.Mkdir(path, 0o700); err != nil && !errors.Is(err, unix.EEXIST) {
		return &fs.PathError{Op: "mkdir", Path: path, Err: err}
	}
	uid, gid := w.owner()
	var stat unix.Stat_t
	if err := unix.Stat(path, &stat); err == nil && int(stat.Uid) == uid {
		return nil
	}
	err := fstree.Walk(unix.AT_FDCWD, path, fstree.Visitor{Visit: func(n *fstree.Node) error {
		return unix.Fchownat(n.Dir, n.Name, uid, gid, unix.AT_SYMLINK_NOFOLLOW)
	}})
	if err == nil {
		err = unix.Chmod(path, mode)
	}
	if err == nil {
		err = unix.Chown(path, uid, gid) // last, so that a crash leaves the job visibly undone
	}
	if errors.Is(err, fs.ErrPermission) {
		return fmt.Errorf("take over %s: %w (a copied workspace must belong to the server's user: run chown -hR on it)", path, err)
	}
	return err
}

// restore undoes what an earlier command did to the directories that the next one relies on.
func (w *Workspace) restore() error {
	for _, path := range [...]string{w.HomePath, w.TmpPath} {
		var stat unix.Stat_t
		err := unix.Stat(path, &stat)
		if err == nil && stat.Mode&0o700 != 0o700 {
			err = unix.Chmod(path, stat.Mode&0o7777|0o700)
		}
		if err != nil {
			return &fs.PathError{Op: "restore", Path: path, Err: err}
		}
	}
	for _, name := range [...]string{FilesDir, OutDir, TmpDir} {
		var stat unix.Stat_t
		err := unix.Fstatat(w.Home.fd, name, &stat, unix.AT_SYMLINK_NOFOLLOW)
		if err == nil && isDir(&stat) && stat.Mode&0o700 == 0o700 {
			continue
		}
		w.durable.Store(false)
		if err := w.Home.restoreDir(name); err != nil {
			return writeError(name, err)
		}
	}
	return nil
}

// restoreDir makes name a directory that its owner can use. A link to one inside will do.
// Whatever else is in the way is renamed, not deleted.
func (d *Dir) restoreDir(name string) error {
	fd, err := d.mkdirAll(name)
	if err != nil {
		if err := unix.Renameat2(d.fd, name, d.fd, name+".was-"+rand.Text()[:6], unix.RENAME_NOREPLACE); err != nil && !errors.Is(err, unix.ENOENT) {
			return err
		}
		if fd, err = d.mkdirAll(name); err != nil {
			return err
		}
	}
	defer closeFD(fd)
	var stat unix.Stat_t
	if err := unix.Fstat(fd, &stat); err != nil {
		return err
	}
	return unix.Fchmod(fd, stat.Mode&0o7777|0o700)
}

func (w *Workspace) emptyTmp() error { return fstree.Clear(unix.AT_FDCWD, w.TmpPath) }

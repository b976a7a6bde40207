package imagefs

import (
	"errors"
	"io/fs"

	"golang.org/x/sys/unix"
)

// dirLock is a flock on a directory. The kernel drops it when the process dies.
type dirLock struct{ fd int }

// lockDir locks the directory at path. The error is fs.ErrNotExist if the previous holder took the
// directory away, and unix.EWOULDBLOCK if how has LOCK_NB and it is locked.
func lockDir(path string, how int) (dirLock, error) {
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return dirLock{}, &fs.PathError{Op: "open", Path: path, Err: err}
	}
	lock := dirLock{fd}
	if err = unix.Flock(fd, how); err == nil {
		err = lock.stillAt(path)
	}
	if err != nil {
		lock.unlock()
		return dirLock{}, &fs.PathError{Op: "lock", Path: path, Err: err}
	}
	return lock, nil
}

func (l dirLock) stillAt(path string) error {
	var locked, named unix.Stat_t
	if err := errors.Join(unix.Fstat(l.fd, &locked), unix.Stat(path, &named)); err != nil {
		return err
	}
	if locked.Ino != named.Ino {
		return unix.ENOENT
	}
	return nil
}

func (l dirLock) unlock() {
	// Closing is not enough while a child, between fork and exec, has a copy of the descriptor.
	_ = unix.Flock(l.fd, unix.LOCK_UN)
	_ = unix.Close(l.fd)
}

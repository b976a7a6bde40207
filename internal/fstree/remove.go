package fstree

import (
	"errors"
	"fmt"
	"io/fs"
	"strconv"

	"golang.org/x/sys/unix"
)

// passes bounds the race against a program that keeps adding to a tree.
const passes = 8

// RemoveAll removes path and all below it. A missing path is no error.
func RemoveAll(path string) error { return RemoveAt(unix.AT_FDCWD, path) }

// RemoveAt is RemoveAll for name in the open directory dir. A link is removed, not followed.
func RemoveAt(dir int, name string) error {
	var err error
	for range passes {
		if err = unix.Unlinkat(dir, name, 0); errors.Is(err, unix.EISDIR) {
			if err = Clear(dir, name); err == nil {
				err = unix.Unlinkat(dir, name, unix.AT_REMOVEDIR)
			}
		}
		if err == nil || errors.Is(err, unix.ENOENT) {
			return nil
		}
		if !changed(err) {
			break
		}
	}
	return fmt.Errorf("remove %s: %w", name, err)
}

// Clear removes what the directory name in dir holds. What is added meanwhile may stay.
func Clear(dir int, name string) error {
	var stat unix.Stat_t
	if err := unix.Fstatat(dir, name, &stat, unix.AT_SYMLINK_NOFOLLOW); err == nil {
		permit(dir, name, stat.Mode)
	}
	return Walk(dir, name, Visitor{
		Visit: func(n *Node) error {
			if n.IsDir() {
				permit(n.Dir, n.Name, n.Stat.Mode)
				return nil
			}
			return unlink(n, 0)
		},
		Leave: func(n *Node) error { return unlink(n, unix.AT_REMOVEDIR) },
	})
}

func unlink(n *Node, flags int) error {
	if err := unix.Unlinkat(n.Dir, n.Name, flags); err != nil && !changed(err) {
		return &fs.PathError{Op: "remove", Path: n.Name, Err: err}
	}
	return nil
}

// changed reports whether err means that an entry is no longer what it was just seen to be.
func changed(err error) bool {
	return errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTEMPTY) || errors.Is(err, unix.EISDIR) ||
		errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.ELOOP)
}

// permit lets an owner without capabilities into a directory. If it fails, the removal reports the refusal.
func permit(dir int, name string, mode uint32) {
	if mode&0o700 == 0o700 {
		return
	}
	fd, err := unix.Openat(dir, name, openFlags|unix.O_PATH, 0)
	if err != nil {
		return
	}
	// Before Linux 6.6, this is the only chmod that neither follows a link nor needs the directory to be readable.
	_ = unix.Chmod("/proc/self/fd/"+strconv.Itoa(fd), 0o700)
	_ = unix.Close(fd)
}

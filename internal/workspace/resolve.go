package workspace

import (
	"errors"
	"fmt"
	"io/fs"
	"path"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	// readFlags never block, whatever the name turns out to be.
	readFlags = unix.O_RDONLY | unix.O_NONBLOCK | unix.O_NOCTTY
	dirFlags  = unix.O_RDONLY | unix.O_DIRECTORY
	// maxLinks is the kernel's own limit for one path.
	maxLinks = 40
)

// open is the only way from a path to a descriptor. The kernel keeps it beneath d.
func (d *Dir) open(name string, flags int) (int, error) {
	fd, err := d.beneath(name, flags)
	if errors.Is(err, unix.EXDEV) {
		if inside, ok := d.followAbsolute(name); ok {
			return d.beneath(inside, flags)
		}
	}
	return fd, err
}

func (d *Dir) beneath(name string, flags int) (fd int, err error) {
	how := unix.OpenHow{Flags: uint64(flags | unix.O_CLOEXEC), Resolve: unix.RESOLVE_BENEATH | unix.RESOLVE_NO_MAGICLINKS}
	// Any rename on the host while a link's ".." is resolved makes the kernel ask for another try.
	for range 128 {
		if fd, err = unix.Openat2(d.fd, name, &how); !errors.Is(err, unix.EAGAIN) && !errors.Is(err, unix.EINTR) {
			break
		}
	}
	return fd, err
}

// followAbsolute rewrites a path whose links are absolute but, seen from the sandbox, stay inside d.
// The answer is only a name, to be opened beneath d like any other, so a race gains nothing.
func (d *Dir) followAbsolute(name string) (string, bool) {
	done, rest := ".", name
	for links := 0; rest != ""; {
		var segment string
		segment, rest, _ = strings.Cut(rest, "/")
		next := path.Join(done, segment)
		if next == ".." || len(next)+len(rest) >= unix.PathMax {
			return "", false
		}
		target, isLink := d.readlink(next)
		if !isLink {
			done = next
			continue
		}
		if path.IsAbs(target) {
			var inside bool
			if target, inside = strings.CutPrefix(target+"/", d.mountedAt+"/"); !inside {
				return "", false
			}
			done = "."
		}
		if links++; links > maxLinks {
			return "", false
		}
		rest = target + "/" + rest
	}
	return done, true
}

func (d *Dir) readlink(name string) (target string, ok bool) {
	fd, err := d.beneath(name, unix.O_PATH|unix.O_NOFOLLOW)
	if err != nil {
		return "", false
	}
	defer closeFD(fd)
	target, err = readlinkAt(fd, "")
	return target, err == nil
}

func readlinkAt(dir int, name string) (string, error) {
	var buffer [unix.PathMax]byte
	n, err := unix.Readlinkat(dir, name, buffer[:])
	return string(buffer[:max(n, 0)]), err
}

// stat follows links that stay inside.
func (d *Dir) stat(name string) (stat unix.Stat_t, err error) {
	fd, err := d.open(name, unix.O_PATH)
	if err != nil {
		return stat, err
	}
	defer closeFD(fd)
	return stat, unix.Fstat(fd, &stat)
}

// readError words a failure to find name for the caller.
func readError(name string, err error) error {
	switch {
	case errors.Is(err, unix.EXDEV):
		return badPath(name, "goes through a link that leads out of the workspace")
	case errors.Is(err, unix.ELOOP):
		return badPath(name, "goes through too many links")
	case errors.Is(err, unix.ENAMETOOLONG):
		return badPath(name, "is too long")
	case errors.Is(err, unix.EAGAIN):
		return badPath(name, "is leased to a running command, or keeps changing")
	case errors.Is(err, unix.ENOENT), errors.Is(err, unix.ENOTDIR):
		return fmt.Errorf("%.300q: %w", name, fs.ErrNotExist)
	case errors.Is(err, unix.ENXIO):
		return notRegular(name)
	case errors.Is(err, unix.ENOSPC), errors.Is(err, unix.EDQUOT):
		return fmt.Errorf("%w: the server's disk is full", ErrQuota)
	}
	return fmt.Errorf("%.300q: %w", name, err)
}

// writeError words a failure to make name for the caller.
func writeError(name string, err error) error {
	switch {
	case errors.Is(err, unix.EISDIR):
		return badPath(name, "is a directory")
	case errors.Is(err, unix.ENOTDIR), errors.Is(err, unix.ENOENT):
		return badPath(name, "needs a directory where something else is")
	}
	return readError(name, err)
}

func notRegular(name string) error {
	return fmt.Errorf("%.300q is not a regular file: %w", name, fs.ErrNotExist)
}

func isDir(stat *unix.Stat_t) bool     { return stat.Mode&unix.S_IFMT == unix.S_IFDIR }
func isRegular(stat *unix.Stat_t) bool { return stat.Mode&unix.S_IFMT == unix.S_IFREG }

// closeFD is for descriptors that nothing was written to.
func closeFD(fd int) { _ = unix.Close(fd) }

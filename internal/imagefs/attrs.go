package imagefs

import (
	"archive/tar"
	"errors"
	"fmt"
	"iter"
	"strings"

	"golang.org/x/sys/unix"
)

// attrs is what a file keeps of its tar header.
type attrs struct {
	uid, gid int
	mode     uint32
	mtime    unix.Timespec
}

func (a *applier) attrsOf(hdr *tar.Header) attrs {
	at := attrs{mode: uint32(hdr.Mode & 0o1777)}
	if hdr.Typeflag == tar.TypeDir {
		// On a directory this bit grants nothing: it only picks the group of new files.
		at.mode |= uint32(hdr.Mode & unix.S_ISGID)
	}
	at.uid, at.gid = a.ids.Owner(hdr.Uid, hdr.Gid)
	if !hdr.ModTime.IsZero() {
		// A time that does not fit becomes 1970.
		at.mtime, _ = unix.TimeToTimespec(hdr.ModTime)
	}
	return at
}

// setOwnerAndMode is for a name that is known not to be a link.
func (at attrs) setOwnerAndMode(dirFD int, name string) error {
	return errors.Join(
		unix.Fchownat(dirFD, name, at.uid, at.gid, unix.AT_SYMLINK_NOFOLLOW),
		unix.Fchmodat(dirFD, name, at.mode, 0))
}

// setTime keeps the mtime, which Python's bytecode and Go's build cache are checked against.
func (at attrs) setTime(dirFD int, name string) error {
	return unix.UtimesNanoAt(dirFD, name, []unix.Timespec{{Nsec: unix.UTIME_OMIT}, at.mtime}, unix.AT_SYMLINK_NOFOLLOW)
}

// keptXattrs yields the extended attributes that are only data. The others hold capabilities, labels,
// ids or instructions to overlayfs.
func keptXattrs(hdr *tar.Header) iter.Seq2[string, string] {
	return func(yield func(string, string) bool) {
		for key, value := range hdr.PAXRecords {
			name, isXattr := strings.CutPrefix(key, "SCHILY.xattr.")
			keep := isXattr && strings.HasPrefix(name, "user.") && !strings.HasPrefix(name, "user.overlay.")
			if keep && !yield(name, value) {
				return
			}
		}
	}
}

func xattrBytes(hdr *tar.Header) (n int64) {
	for name, value := range keptXattrs(hdr) {
		n += int64(len(name) + len(value))
	}
	return n
}

func setXattrs(fd int, hdr *tar.Header) error {
	for name, value := range keptXattrs(hdr) {
		// Some file systems have none, which is no reason to refuse the image.
		if err := unix.Fsetxattr(fd, name, []byte(value), 0); err != nil && !errors.Is(err, unix.ENOTSUP) {
			return fmt.Errorf("set attribute %.100q: %w", name, err)
		}
	}
	return nil
}

package datadir

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/sandboxd/sandboxd/internal/fstree"
)

// ErrNothingToReset means that the directory is absent or empty.
var ErrNothingToReset = errors.New("nothing to delete")

// Reset deletes a data directory, whatever its format and ids, if confirm returns nil.
// It refuses one that is not ours, or that a process is using.
func Reset(path string, confirm func() error) error {
	// The lock is not held during the question, where it would hold up every start.
	if err := whileUnused(path, func() error { return nil }); err != nil {
		return err
	}
	if err := confirm(); err != nil {
		return err
	}
	return whileUnused(path, func() error { return remove(path) })
}

func whileUnused(path string, do func() error) error {
	lock, err := lockDir(path, unix.LOCK_EX|unix.LOCK_NB)
	switch {
	case errors.Is(err, errRemoved):
		return ErrNothingToReset
	case errors.Is(err, unix.EWOULDBLOCK):
		return fmt.Errorf("another sandboxd is using %s: stop it first", path)
	case err != nil:
		return err
	}
	defer lock.Close()
	if _, err := os.Lstat(filepath.Join(path, markerName)); errors.Is(err, fs.ErrNotExist) {
		if checkAdoptable(path) == nil {
			return ErrNothingToReset
		}
		return fmt.Errorf("%s is not a sandboxd data directory (it has no %s), so it is left as it is", path, markerName)
	}
	return do()
}

// remove takes the marker last, so that a reset that was cut short can be repeated.
func remove(path string) error {
	path, err := filepath.EvalSymlinks(path)
	if err != nil {
		return err
	}
	entries, err := os.ReadDir(path)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		if name := entry.Name(); name != markerName && name != lostAndFound {
			err = errors.Join(err, fstree.RemoveAll(filepath.Join(path, name)))
		}
	}
	if errors.Is(err, fs.ErrPermission) {
		return foreignOwner(path, err)
	}
	if err != nil {
		return err
	}
	if err := os.Remove(filepath.Join(path, markerName)); err != nil {
		return err
	}
	// A mount point, or a directory that systemd made in /var/lib, stays behind empty.
	_ = os.Remove(path)
	return nil
}

func foreignOwner(path string, cause error) error {
	owners := "ids"
	if m, err := readMarker(path); err == nil {
		owners = m.String()
	}
	return fmt.Errorf("%w\nthe files were made with %s, which this user no longer has, so only root can delete them: "+
		"sudo sandboxd reset --data-dir %q", cause, owners, path)
}

// Package datadir owns the directory that holds images, workspaces and each process's scratch files.
//
// Several processes share one. Each holds a shared lock on the directory, which keeps Reset out,
// and an exclusive one on a run directory of its own, which keeps the others' clean-up out.
// The kernel drops both however the process ends.
package datadir

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/sandboxd/sandboxd/internal/fstree"
	"github.com/sandboxd/sandboxd/internal/userns"
)

// Dir is an open data directory.
type Dir struct {
	// Path is the directory. Images live in Path/images and workspaces in Path/workspaces.
	Path string
	// Run is a directory beneath it for this process alone. It goes at Close, or at a later Open.
	Run string

	lock, runLock *os.File
	sweeping      sync.WaitGroup
	sweepErr      error
}

// Open makes or checks the data directory at path, and gives this process a run directory in it.
func Open(path string, ids userns.IDs) (*Dir, error) {
	d := &Dir{Path: path}
	if err := d.open(ids); err != nil {
		return nil, fmt.Errorf("data directory %s: %w", path, errors.Join(err, d.Close()))
	}
	d.sweeping.Go(func() { d.sweepErr = d.sweep() })
	return d, nil
}

func (d *Dir) open(ids userns.IDs) (err error) {
	for d.lock == nil {
		if err := os.MkdirAll(d.Path, 0o700); err != nil {
			return fmt.Errorf("%w (choose another with --data-dir)", err)
		}
		if d.lock, err = lockDir(d.Path, unix.LOCK_SH); err != nil && !errors.Is(err, errRemoved) {
			return err
		}
	}
	// Mount sources must not be reached through a link.
	if d.Path, err = filepath.EvalSymlinks(d.Path); err != nil {
		return err
	}
	if err := d.claim(ids); err != nil {
		return err
	}
	return d.makeRun()
}

func (d *Dir) runs() string { return filepath.Join(d.Path, "run") }

func (d *Dir) makeRun() error {
	if err := os.MkdirAll(d.runs(), 0o700); err != nil {
		return err
	}
	for {
		run, err := os.MkdirTemp(d.runs(), "")
		if err != nil {
			return err
		}
		// Until it is locked, another process may take it for a dead one's.
		d.runLock, err = lockDir(run, unix.LOCK_EX|unix.LOCK_NB)
		if err == nil {
			d.Run = run
		}
		if !isTaken(err) {
			return err
		}
	}
}

// sweep removes the run directories of processes that have ended.
func (d *Dir) sweep() error {
	entries, err := os.ReadDir(d.runs())
	for _, entry := range entries {
		run := filepath.Join(d.runs(), entry.Name())
		lock, lockErr := lockDir(run, unix.LOCK_EX|unix.LOCK_NB)
		if lockErr == nil {
			err = errors.Join(err, fstree.RemoveAll(run), lock.Close())
		} else if !isTaken(lockErr) {
			err = errors.Join(err, lockErr)
		}
	}
	return err
}

// Close waits for the clean-up that Open began, removes Run and releases the directory.
func (d *Dir) Close() error {
	d.sweeping.Wait()
	err := d.sweepErr
	if d.runLock != nil {
		err = errors.Join(err, fstree.RemoveAll(d.Run), d.runLock.Close())
	}
	if d.lock != nil {
		err = errors.Join(err, d.lock.Close())
	}
	d.lock, d.runLock = nil, nil
	return err
}

var errRemoved = errors.New("removed by another process")

// isTaken reports whether lockDir failed because another process has, or had, the directory.
func isTaken(err error) bool { return errors.Is(err, unix.EWOULDBLOCK) || errors.Is(err, errRemoved) }

// lockDir opens and flocks the directory that is at path once the lock is held.
func lockDir(path string, how int) (_ *os.File, err error) {
	dir, err := os.OpenFile(path, os.O_RDONLY|unix.O_DIRECTORY, 0)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, errRemoved
	}
	if err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			_ = dir.Close() // nothing was written
		}
	}()
	for err = unix.EINTR; errors.Is(err, unix.EINTR); {
		err = unix.Flock(int(dir.Fd()), how)
	}
	if err != nil {
		return nil, fmt.Errorf("lock %s: %w", path, err)
	}
	locked, err := dir.Stat()
	if err != nil {
		return nil, err
	}
	if current, err := os.Stat(path); err != nil || !os.SameFile(locked, current) {
		return nil, errRemoved
	}
	return dir, nil
}

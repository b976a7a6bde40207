package imagefs

import (
	"context"
	"crypto/rand"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandboxd/sandboxd/internal/fstree"
)

// staging is a directory for work in progress. Only one process can have a given name, so it is
// also what makes processes take turns at one pull or build.
type staging struct {
	dir  string
	lock dirLock
}

// claimPoll is how often a process asks for a name that another has; flock cannot be cancelled.
const claimPoll = 10 * time.Millisecond

// claim waits until it has an empty staging directory of that name.
func (s *Store) claim(ctx context.Context, name string) (*staging, error) {
	dir := s.path(stagingDir, name)
	for {
		made := os.Mkdir(dir, 0o700)
		if made != nil && !errors.Is(made, fs.ErrExist) {
			return nil, made
		}
		lock, err := lockDir(dir, unix.LOCK_EX|unix.LOCK_NB)
		switch {
		case err == nil && made == nil:
			return &staging{dir, lock}, nil
		case err == nil: // left by a killed process
			err = (&staging{dir, lock}).close()
		case errors.Is(err, unix.EWOULDBLOCK):
			err = sleep(ctx, claimPoll)
		default:
			err = ignoreMissing(err)
		}
		if err != nil {
			return nil, err
		}
	}
}

// scratch claims a staging directory that nobody else asks for.
func (s *Store) scratch() (*staging, error) {
	return s.claim(context.Background(), rand.Text())
}

func (w *staging) path(elem ...string) string {
	return filepath.Join(w.dir, filepath.Join(elem...))
}

func (w *staging) close() error {
	defer w.lock.unlock()
	return fstree.RemoveAll(w.dir)
}

// discard is close for work whose outcome stands either way: a later sweep gets what is left.
func (w *staging) discard() { _ = w.close() }

// sweep removes the staging directories that no process has.
func (s *Store) sweep() {
	left, _ := os.ReadDir(s.path(stagingDir))
	for _, entry := range left {
		dir := s.path(stagingDir, entry.Name())
		if lock, err := lockDir(dir, unix.LOCK_EX|unix.LOCK_NB); err == nil {
			(&staging{dir, lock}).discard()
		}
	}
}

func sleep(ctx context.Context, d time.Duration) error {
	select {
	case <-time.After(d):
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

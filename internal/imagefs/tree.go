package imagefs

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// meta describes a published tree. It never changes.
type meta struct {
	Kind        string    `json:"kind"`
	Created     time.Time `json:"created"`
	Size        int64     `json:"size"`
	Seal        seal      `json:"seal"`
	Boot        string    `json:"boot"`
	Env         []string  `json:"env,omitempty"`
	User        string    `json:"user,omitempty"`
	Image       string    `json:"image,omitempty"`
	Description string    `json:"description,omitempty"`
	Expires     time.Time `json:"expires,omitzero"`
}

// tree is a published image or layer that this process holds. All its holders share one lock, which
// keeps every process from removing it.
type tree struct {
	meta
	store    *Store
	id, root string
	lock     dirLock
	refs     int // guarded by store.mu
}

// errDamaged marks a tree that a power cut left incomplete.
var errDamaged = errors.New("damaged")

// hold takes a reference to a published tree. The error is fs.ErrNotExist if there is none.
func (s *Store) hold(id string) (*tree, error) {
	if t := s.share(id, nil); t != nil {
		return t, nil
	}
	lock, err := lockDir(s.path(treesDir, id), unix.LOCK_SH)
	if err != nil {
		return nil, err
	}
	m, err := s.readMeta(id)
	if err == nil {
		err = s.checkSurvived(id, m)
	}
	if err != nil {
		lock.unlock()
		if errors.Is(err, errDamaged) {
			// If this fails, another process has found the same and removes it.
			_ = s.evict(id, time.Time{})
			return nil, fs.ErrNotExist
		}
		return nil, err
	}
	return s.adopt(id, m, lock), nil
}

// adopt makes a holder of a locked tree, or joins one that came first.
func (s *Store) adopt(id string, m meta, lock dirLock) *tree {
	mine := &tree{meta: m, store: s, id: id, root: s.path(treesDir, id, rootDir), lock: lock}
	mine.touch()
	t := s.share(id, mine)
	if t != mine {
		lock.unlock()
	}
	return t
}

// share adds a reference to the tree held under id, or else to fallback, which may be nil.
func (s *Store) share(id string, fallback *tree) *tree {
	s.mu.Lock()
	defer s.mu.Unlock()
	t := s.held[id]
	if t == nil {
		if t = fallback; t == nil {
			return nil
		}
		s.held[id] = t
	}
	t.refs++
	return t
}

// Hold adds a reference, to be given up by one more Release.
func (t *tree) Hold() { t.store.share(t.id, nil) }

// Release gives up a reference. After the last one the files may go at any time.
func (t *tree) Release() {
	t.store.mu.Lock()
	t.refs--
	last := t.refs == 0
	if last {
		delete(t.store.held, t.id)
	}
	t.store.mu.Unlock()
	if last {
		t.touch()
		t.lock.unlock()
	}
}

// touch records a use in the directory's mtime. Losing one only makes the tree look older.
func (t *tree) touch() {
	_ = os.Chtimes(t.store.path(treesDir, t.id), time.Time{}, time.Now())
}

func (s *Store) readMeta(id string) (meta, error) {
	var m meta
	data, err := os.ReadFile(s.path(treesDir, id, metaFile))
	if ignoreMissing(err) != nil {
		return m, err
	}
	if json.Unmarshal(data, &m) != nil {
		return m, errDamaged
	}
	return m, nil
}

// pendingDir is where a staging directory keeps the tree that is being made.
const pendingDir = "tree"

// newRoot returns where the files of a tree go before it is published. The last element is not made.
func (w *staging) newRoot() (string, error) {
	return w.path(pendingDir, rootDir), os.Mkdir(w.path(pendingDir), 0o755)
}

// publish moves the finished tree in work into the store, and holds it. If the store has one of that
// id already, that one is held instead.
func (s *Store) publish(work *staging, id string, m meta) (*tree, error) {
	boot, err := s.bootID()
	if err != nil {
		return nil, err
	}
	m.Boot = string(boot)
	data, err := json.Marshal(m)
	if err != nil {
		return nil, err
	}
	if err := os.WriteFile(work.path(pendingDir, metaFile), data, 0o600); err != nil {
		return nil, err
	}
	// Locked before it is visible, so that no prune takes it before it has a name.
	lock, err := lockDir(work.path(pendingDir), unix.LOCK_SH)
	if err != nil {
		return nil, err
	}
	for range 3 {
		err = unix.Rename(work.path(pendingDir), s.path(treesDir, id))
		if err == nil {
			return s.adopt(id, m, lock), nil
		}
		if !errors.Is(err, fs.ErrExist) {
			break
		}
		if t, err := s.hold(id); !errors.Is(err, fs.ErrNotExist) {
			lock.unlock()
			return t, err
		}
	}
	lock.unlock()
	return nil, fmt.Errorf("publish %s: %w", id, err)
}

// evict deletes a tree. The error is ErrInUse if it is held, or if lastUsed is set and it was used since.
func (s *Store) evict(id string, lastUsed time.Time) error {
	dir := s.path(treesDir, id)
	lock, err := lockDir(dir, unix.LOCK_EX|unix.LOCK_NB)
	if errors.Is(err, unix.EWOULDBLOCK) {
		return ErrInUse
	} else if err != nil {
		return ignoreMissing(err)
	}
	// A rename needs no free space, unlike a new staging directory; the lock moves along.
	trash := &staging{s.path(stagingDir, "trash-"+newID()), lock}
	info, err := os.Stat(dir)
	if err == nil && !lastUsed.IsZero() && info.ModTime().After(lastUsed) {
		err = ErrInUse
	}
	if err == nil {
		err = os.Rename(dir, trash.dir)
	}
	if err != nil {
		lock.unlock()
		return err
	}
	return trash.close()
}

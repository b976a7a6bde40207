package workspace

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandboxd/sandboxd/internal/fstree"
)

// Delete waits for the identity's turn and deletes its files. The identity keeps its uid.
func (s *Store) Delete(ctx context.Context, id Identity) error {
	w, err := s.Get(id)
	if err != nil {
		return err
	}
	if err := w.takeTurn(ctx); err != nil {
		w.Release()
		return err
	}
	w.addPin()
	defer w.unpin()
	defer w.yieldTurn()
	w.Release()

	removed, err := w.removeIfUnused(func() (bool, error) { return true, nil })
	if removed || err != nil {
		return err
	}
	// A transfer or a waiting command holds the directories, so they stay and are emptied.
	if err := w.use(); err != nil {
		return err
	}
	defer w.Release()
	defer w.meter.doubt()
	w.evictAll()
	return errors.Join(w.Home.Clear(), w.emptyTmp(), w.restore())
}

// Sweep removes the workspaces that nobody uses and that are past the retention, and counts them.
func (s *Store) Sweep(ctx context.Context) (removed int, err error) {
	if s.options.Retention <= 0 {
		return 0, nil
	}
	entries, err := os.ReadDir(s.options.Dir)
	for _, entry := range entries {
		id, ok := parseKey(entry.Name())
		if !ok || ctx.Err() != nil {
			continue
		}
		gone, failure := s.sweepOne(id)
		if err = errors.Join(err, failure); gone {
			removed++
		}
	}
	return removed, err
}

func (s *Store) sweepOne(id Identity) (bool, error) {
	w, err := s.pin(id)
	if err != nil {
		return false, err
	}
	defer w.unpin()
	return w.removeIfUnused(w.expired)
}

// expired also looks at the directory, so that one just copied here starts a full retention.
func (w *Workspace) expired() (bool, error) {
	var stat unix.Stat_t
	if err := unix.Stat(w.HomePath, &stat); errors.Is(err, unix.ENOENT) {
		return false, nil
	} else if err != nil {
		return false, &fs.PathError{Op: "stat", Path: w.HomePath, Err: err}
	}
	last, _, err := w.store.ledger.lastUse(w.record)
	cutoff := time.Now().Add(-w.store.options.Retention)
	return err == nil && last.Before(cutoff) && time.Unix(stat.Ctim.Unix()).Before(cutoff), err
}

// removeIfUnused removes the directories if no process uses them and wanted agrees.
func (w *Workspace) removeIfUnused(wanted func() (bool, error)) (bool, error) {
	trash, err := w.moveToTrash(wanted)
	if trash == "" {
		return false, err
	}
	return err == nil, errors.Join(err, fstree.RemoveAll(trash))
}

// moveToTrash takes the directories away by rename, so that the next caller does not wait for the deletion.
func (w *Workspace) moveToTrash(wanted func() (bool, error)) (trash string, err error) {
	w.life.Lock()
	defer w.life.Unlock()
	if w.users > 0 {
		return "", nil
	}
	lock := w.record.offset(useLock)
	if ok, err := w.store.ledger.tryLock(lock); !ok {
		return "", err
	}
	defer w.store.ledger.unlock(lock)
	if ok, err := wanted(); !ok {
		return "", err
	}
	w.evictAll()
	w.closeHome()
	if trash, err = os.MkdirTemp(w.store.options.Run, "deleted-"); err != nil {
		// A disk too full for one more directory is when deleting matters most.
		return "", errors.Join(fstree.RemoveAll(w.TmpPath), fstree.RemoveAll(w.HomePath))
	}
	for _, move := range [][2]string{{w.TmpPath, "tmp"}, {w.HomePath, "home"}} {
		if err := os.Rename(move[0], filepath.Join(trash, move[1])); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return trash, err
		}
	}
	return trash, nil
}

package workspace

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// Workspace is one identity's files.
type Workspace struct {
	Key string
	// UID is the identity's uid inside a sandbox, and also its gid.
	UID int
	// HomePath and TmpPath are the mount sources for /workspace and /tmp.
	HomePath, TmpPath string
	// Home is open from Get until Release. Do not close it.
	Home *Dir

	store  *Store
	record record
	turn   chan struct{}
	meter  meter
	// durable says that the directories above an upload are known to be on disk.
	durable atomic.Bool
	// landing goes with landLock, which keeps only other processes out.
	landing sync.Mutex

	// Users and attachments each hold a pin, which keeps Home open. Guarded by store.mu.
	pins     int
	attached []*func()

	// life is held to make, check or remove the directories.
	life      sync.Mutex
	users     int
	homeInode uint64
}

func (w *Workspace) addPin() {
	w.store.mu.Lock()
	defer w.store.mu.Unlock()
	w.pins++
}

func (w *Workspace) unpin() {
	w.store.mu.Lock()
	defer w.store.mu.Unlock()
	if w.pins--; w.pins == 0 {
		w.closeHome()
	}
}

func (w *Workspace) closeHome() {
	if w.Home != nil {
		_ = w.Home.Close()
		w.Home = nil
	}
}

// use keeps the directories in place, against every process, until Release.
func (w *Workspace) use() error {
	w.life.Lock()
	defer w.life.Unlock()
	if w.users == 0 {
		lock := w.record.offset(useLock)
		if err := w.store.ledger.lock(unix.F_OFD_SETLKW, unix.F_RDLCK, lock); err != nil {
			return err
		}
		w.stamp()
		if err := w.open(); err != nil {
			w.store.ledger.unlock(lock)
			return err
		}
	}
	w.users++
	w.addPin()
	return nil
}

// Release ends the use that Get began.
func (w *Workspace) Release() {
	defer w.unpin()
	w.life.Lock()
	defer w.life.Unlock()
	if w.users--; w.users == 0 {
		w.stamp()
		w.store.ledger.unlock(w.record.offset(useLock))
	}
}

// stamp records a use. If the one before was another process's, what we know of the usage is out of date.
func (w *Workspace) stamp() {
	if !w.store.ledger.stamp(w.record) {
		w.meter.doubt()
	}
}

// Begin waits for the identity's turn to run a command, behind those that asked before and any other process's.
// It restores the standard directories, and fails with ErrQuota if emptying /tmp leaves the workspace over its quota.
// The workspace stays in use until end is called, even if it is released before.
func (w *Workspace) Begin(ctx context.Context) (end func(), err error) {
	if err := w.takeTurn(ctx); err != nil {
		return nil, err
	}
	if err := w.use(); err != nil {
		w.yieldTurn()
		return nil, err
	}
	leave := func() {
		w.yieldTurn()
		w.Release()
	}
	if err = w.restore(); err == nil {
		err = w.admit(&claim{}, w.emptyTmp)
	}
	if err != nil {
		leave()
		return nil, err
	}
	account := w.watch()
	return sync.OnceFunc(func() {
		account()
		leave()
	}), nil
}

func (w *Workspace) takeTurn(ctx context.Context) error {
	select {
	case w.turn <- struct{}{}:
	case <-ctx.Done():
		return ctx.Err()
	}
	// A wait for a file lock cannot be cancelled, hence the polling.
	for {
		if ok, err := w.lockTurn(); ok {
			return nil
		} else if err != nil {
			<-w.turn
			return fmt.Errorf("lock workspace %s: %w", w.Key, err)
		}
		select {
		case <-time.After(5 * time.Millisecond):
		case <-ctx.Done():
			<-w.turn
			return ctx.Err()
		}
	}
}

func (w *Workspace) tryTurn() bool {
	select {
	case w.turn <- struct{}{}:
	default:
		return false
	}
	ok, _ := w.lockTurn()
	if !ok {
		<-w.turn
	}
	return ok
}

func (w *Workspace) lockTurn() (bool, error) {
	ok, err := w.store.ledger.tryLock(w.record.offset(turnLock))
	if ok {
		w.stamp()
	}
	return ok, err
}

func (w *Workspace) yieldTurn() {
	w.store.ledger.unlock(w.record.offset(turnLock))
	<-w.turn
}

// Attach says that an idle sandbox has the workspace mounted. Call it while the workspace is in use.
//
// evict is called at most once, while no command has the turn, and must destroy that sandbox: before this process
// deletes or sweeps the workspace, or on the next Get after another process did. It may call detach, but not Begin.
func (w *Workspace) Attach(evict func()) (detach func()) {
	w.store.mu.Lock()
	defer w.store.mu.Unlock()
	w.pins++
	w.attached = append(w.attached, &evict)
	return func() {
		w.store.mu.Lock()
		i := slices.Index(w.attached, &evict)
		if i >= 0 {
			w.attached = slices.Delete(w.attached, i, i+1)
		}
		w.store.mu.Unlock()
		if i >= 0 {
			w.unpin()
		}
	}
}

func (w *Workspace) evictAll() {
	w.store.mu.Lock()
	attached := w.attached
	w.attached = nil
	w.store.mu.Unlock()
	for _, evict := range attached {
		(*evict)()
		w.unpin()
	}
}

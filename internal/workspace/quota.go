package workspace

import (
	"context"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandboxd/sandboxd/internal/fstree"
)

// meter knows a workspace's usage well enough to let most calls in without a walk.
// Only a fresh walk ever refuses one.
type meter struct {
	walking sync.Mutex
	// judging keeps uploads from landing during a walk that may refuse someone, which would count them twice.
	judging sync.RWMutex

	mu       sync.Mutex
	measured int64
	walkTime time.Duration
	// added is what uploads and commands are thought to have added since the walk.
	added int64
	// staged is what uploads still on their way hold.
	staged int64
	// doubts counts the reasons since the walk to distrust all of the above.
	doubts int
}

func (m *meter) update(change func()) {
	m.mu.Lock()
	defer m.mu.Unlock()
	change()
}

func (m *meter) doubt() { m.update(func() { m.doubts++ }) }

// Usage is the last known usage, /tmp included. It errs high when others write to the same disk.
func (w *Workspace) Usage() int64 {
	w.meter.mu.Lock()
	defer w.meter.mu.Unlock()
	return w.meter.measured + w.meter.added
}

// Measure walks the workspace and its /tmp now.
func (w *Workspace) Measure() (int64, error) {
	m := &w.meter
	m.walking.Lock()
	defer m.walking.Unlock()
	m.mu.Lock()
	added, doubts := m.added, m.doubts
	m.mu.Unlock()

	start := time.Now()
	var total int64
	for _, path := range [...]string{w.HomePath, w.TmpPath} {
		bytes, err := fstree.Usage(path)
		if err != nil {
			return 0, fmt.Errorf("measure workspace: %w", err)
		}
		total += bytes
	}
	m.update(func() {
		m.measured, m.walkTime = total, time.Since(start)
		m.added -= added
		m.doubts -= doubts
	})
	return total, nil
}

// claim is one upload's part of the staged bytes, and the size of the files that it replaces.
type claim struct{ held, credit int64 }

// admit fails with ErrQuota if the workspace and the uploads to it are over the quota even after relieve.
// A refused claim is dropped in the same step, so that of two uploads that do not both fit, one does.
func (w *Workspace) admit(c *claim, relieve func() error) error {
	m, quota := &w.meter, w.store.options.Quota
	m.mu.Lock()
	known := m.doubts == 0 && m.measured+m.added+m.staged-c.credit <= quota
	m.mu.Unlock()
	if known || quota == 0 {
		return nil
	}
	m.judging.Lock()
	defer m.judging.Unlock()
	for relieved := false; ; relieved = true {
		used, err := w.Measure()
		if err != nil {
			return err
		}
		m.mu.Lock()
		fits := used+m.staged-c.credit <= quota
		if !fits && relieved {
			m.staged -= c.held
			c.held = 0
		}
		m.mu.Unlock()
		if fits {
			return nil
		}
		if relieved {
			return quotaError(used, quota)
		}
		if err := relieve(); err != nil {
			return err
		}
	}
}

func quotaError(used, quota int64) error {
	if used <= quota {
		return fmt.Errorf("%w: the workspace holds %d bytes of its %d, too many for the upload; delete files first", ErrQuota, used, quota)
	}
	return fmt.Errorf("%w: the workspace holds %d bytes, over its %d; delete files first", ErrQuota, used, quota)
}

// watch begins to account for a command. The function that it returns books what the command may have written.
//
// What the whole file system lost meanwhile tells that at no cost. Someone else's deletion can hide it, so a command
// that ran long enough to write much, and much longer than a walk takes, is followed by a walk in any case.
func (w *Workspace) watch() func() {
	if w.store.options.Quota == 0 {
		return func() {}
	}
	start := time.Now()
	before, _ := w.Home.free()
	return func() {
		after, _ := w.Home.free()
		m, ran := &w.meter, time.Since(start)
		m.update(func() {
			m.added += max(0, before.bytes-after.bytes) + max(0, before.inodes-after.inodes)*fstree.InodeCharge
			if ran > 2*time.Millisecond && ran > 8*m.walkTime {
				m.doubts++
			}
		})
		w.store.surveyor.schedule(w)
	}
}

type space struct{ bytes, inodes int64 }

func (d *Dir) free() (space, error) { return freeSpace(d.fd) }

func freeSpace(fd int) (space, error) {
	var stat unix.Statfs_t
	err := unix.Fstatfs(fd, &stat)
	return space{bytes: int64(stat.Bavail) * int64(stat.Frsize), inodes: int64(stat.Ffree)}, err //nolint:unconvert // the types differ by architecture
}

// surveyor walks the workspaces that commands ran in, one at a time and with a twentieth of a core at most.
type surveyor struct {
	stopped context.Context
	stop    context.CancelFunc
	running sync.WaitGroup

	mu      sync.Mutex
	pending map[*Workspace]bool // nil while no goroutine runs
}

func (s *surveyor) schedule(w *Workspace) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.pending == nil {
		s.pending = map[*Workspace]bool{}
		s.running.Go(s.run)
	}
	s.pending[w] = true
}

func (s *surveyor) run() {
	for s.rest(250 * time.Millisecond) {
		round := s.nextRound()
		if len(round) == 0 {
			return
		}
		for w := range round {
			start := time.Now()
			if _, err := w.Measure(); err != nil {
				w.meter.doubt() // the next caller walks, and gets the error
			}
			if !s.rest(19 * time.Since(start)) {
				return
			}
		}
	}
}

func (s *surveyor) nextRound() map[*Workspace]bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	round := s.pending
	if s.pending = nil; len(round) > 0 {
		s.pending = map[*Workspace]bool{}
	}
	return round
}

func (s *surveyor) rest(d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-s.stopped.Done():
		return false
	}
}

package workspace

import (
	"context"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/sandboxd/sandboxd/internal/userns"
)

// Beside the workspaces, which are named by their keys, the store's directory holds these.
const (
	ledgerName = ".identities"
	tmpName    = ".tmp"
)

// minRemembered is how many workspaces keep their known usage in memory however idle they are.
const minRemembered = 1024

// Options configures a Store.
type Options struct {
	// Dir holds the workspaces, and may be shared by several processes.
	Dir string
	// Run is this process's own directory on the same file system. Whoever finds it abandoned must clear it.
	Run string
	IDs userns.IDs
	// UIDMin and UIDMax bound the uids that new identities get.
	UIDMin, UIDMax int
	// Quota bounds each workspace; 0 is none. Reserve is the free space that uploads leave on the disk.
	Quota, Reserve int64
	// Retention is how long after its last use a workspace is swept; 0 is never.
	Retention time.Duration
}

// Store holds the workspaces of all identities.
type Store struct {
	options  Options
	ledger   *ledger
	surveyor surveyor

	mu         sync.Mutex
	workspaces map[Identity]*Workspace
	forgetAt   int
}

// Open makes the store's directory if need be, and opens it.
func Open(options Options) (*Store, error) {
	if options.UIDMin < 1 || options.UIDMax < options.UIDMin || options.UIDMax >= userns.Size {
		return nil, fmt.Errorf("the uid range %d to %d is not within 1 to %d", options.UIDMin, options.UIDMax, userns.Size-1)
	}
	if err := os.MkdirAll(filepath.Join(options.Dir, tmpName), 0o711); err != nil {
		return nil, err
	}
	ledger, err := openLedger(filepath.Join(options.Dir, ledgerName), options.UIDMin, options.UIDMax)
	if err != nil {
		return nil, err
	}
	s := &Store{options: options, ledger: ledger, workspaces: map[Identity]*Workspace{}}
	s.surveyor.stopped, s.surveyor.stop = context.WithCancel(context.Background())
	return s, nil
}

// Close ends the store's background work. Every workspace must have been released.
func (s *Store) Close() error {
	s.surveyor.stop()
	s.surveyor.running.Wait()
	return s.ledger.file.Close()
}

// Get gives an identity's workspace, and makes it on first use. It is not swept until it is released.
func (s *Store) Get(id Identity) (*Workspace, error) {
	w, err := s.pin(id)
	if err != nil {
		return nil, err
	}
	defer w.unpin()
	if err := w.use(); err != nil {
		return nil, fmt.Errorf("open workspace %s: %w", w.Key, err)
	}
	return w, nil
}

// pin gives the one Workspace that stands for id until it is unpinned.
func (s *Store) pin(id Identity) (*Workspace, error) {
	record, err := s.ledger.find(id)
	if err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	w := s.workspaces[id]
	if w == nil {
		if len(s.workspaces) >= s.forgetAt {
			maps.DeleteFunc(s.workspaces, func(_ Identity, w *Workspace) bool { return w.pins == 0 })
			s.forgetAt = minRemembered + 2*len(s.workspaces)
		}
		key := id.String()
		w = &Workspace{
			Key: key, UID: int(record.uid), store: s, record: record, turn: make(chan struct{}, 1),
			HomePath: filepath.Join(s.options.Dir, key), TmpPath: filepath.Join(s.options.Dir, tmpName, key),
		}
		s.workspaces[id] = w
	}
	w.pins++
	return w, nil
}

// Writable checks that the store can take a new file.
func (s *Store) Writable() error {
	file, err := os.CreateTemp(s.options.Run, "probe-")
	if err != nil {
		return err
	}
	defer func() { _, _ = file.Close(), os.Remove(file.Name()) }()
	_, err = file.WriteString("probe")
	return err
}

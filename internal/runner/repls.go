package runner

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandboxd/sandboxd/internal/workspace"
)

// idleCPU is what a REPL may use between two calls, although its processes are stopped.
const idleCPU = 200 * time.Millisecond

type replID struct{ workspace, name string }

// repl is a live interpreter, in a sandbox of its own.
type repl struct {
	id  replID
	box *box
	// untold is why the interpreter before this one ended, until a reply has said so.
	untold string

	// Guarded by repls.mu.
	setup    replSetup
	busy     bool
	deleted  bool
	lastUsed time.Time
	expiry   *time.Timer
}

// repls holds the live REPLs of all identities. Calls to one come in turn, as they are its identity's.
type repls struct {
	runner  *Runner
	records replRecords

	mu   sync.Mutex
	live map[replID]*repl
}

func newREPLs(r *Runner) *repls {
	return &repls{runner: r, live: map[replID]*repl{}, records: replRecords{filepath.Join(r.Data.Path, "repls"), r.Config.Retention}}
}

// recall returns how a REPL was set up, whether or not it still lives.
func (rs *repls) recall(w *workspace.Workspace, name string) replSetup {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	if live := rs.live[replID{w.Key, name}]; live != nil {
		return live.setup
	}
	return rs.records.read(w.Key, name).replSetup
}

// claim returns a live REPL, now busy, or nil.
func (rs *repls) claim(w *workspace.Workspace, name string) *repl {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	live := rs.live[replID{w.Key, name}]
	if live == nil {
		return nil
	}
	if !live.box.Alive() {
		rs.drop(live, "the interpreter ended while it was idle")
		return nil
	}
	live.busy = true
	live.expiry.Stop()
	live.box.unwatch()
	return live
}

// add takes in a new, busy REPL. At the cap, the one that has been idle longest goes.
func (rs *repls) add(fresh *repl) error {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	if limit := rs.runner.Config.MaxREPLs; len(rs.live) >= limit {
		var oldest *repl
		for _, live := range rs.live {
			if !live.busy && (oldest == nil || live.lastUsed.Before(oldest.lastUsed)) {
				oldest = live
			}
		}
		if oldest == nil {
			return refusal{ErrBusy, fmt.Sprintf("all %d REPLs that max_repls allows are busy", limit)}
		}
		rs.drop(oldest, "it had been idle longest when max_repls was reached")
	}
	if err := rs.record(fresh, restarted); err != nil {
		return err
	}
	fresh.busy, fresh.lastUsed, rs.live[fresh.id] = true, time.Now(), fresh
	limit := rs.runner.Config.REPLIdle
	fresh.expiry = time.AfterFunc(limit, func() {
		rs.dropIdle(fresh, fmt.Sprintf("it was idle for longer than repl_idle, which is %v", limit))
	})
	fresh.box.detach = fresh.box.workspace.Attach(func() {
		rs.mu.Lock()
		fresh.setup = replSetup{}
		rs.drop(fresh, "the workspace was deleted")
		rs.mu.Unlock()
		fresh.box.destroy()
	})
	return nil
}

// restarted is what a live REPL's record says, for a later process to find.
const restarted = "the server was restarted"

func (rs *repls) record(live *repl, lost string) error {
	return rs.records.write(live.id.workspace, live.id.name, replRecord{live.setup, lost})
}

func (rs *repls) update(live *repl, setup replSetup) error {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	live.setup = setup
	return rs.record(live, restarted)
}

// release ends a call. Lost says why the interpreter is gone, if it is.
func (rs *repls) release(live *repl, lost string) {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	live.busy, live.lastUsed = false, time.Now()
	if lost != "" || live.deleted {
		rs.drop(live, lost)
		return
	}
	live.box.waiting.Signal(unix.SIGSTOP, true)
	live.box.unwatch = live.box.watchIdle(idleCPU, func(why string) { rs.dropIdle(live, why) })
	live.expiry.Reset(rs.runner.Config.REPLIdle)
}

func (rs *repls) dropIdle(live *repl, lost string) {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	if !live.busy {
		rs.drop(live, lost)
	}
}

// drop ends a REPL, and notes what its next call is to be told. The caller holds mu.
func (rs *repls) drop(live *repl, lost string) {
	if rs.live[live.id] != live {
		return
	}
	delete(rs.live, live.id)
	live.expiry.Stop()
	live.box.unwatch()
	live.box.Kill()
	rs.runner.background.Go(live.box.destroy)
	if !live.deleted {
		_ = rs.record(live, lost) // the older record then stands, which also says that the state is lost
	}
}

func (rs *repls) close() {
	rs.mu.Lock()
	defer rs.mu.Unlock()
	for _, live := range rs.live {
		rs.drop(live, restarted)
	}
}

// REPLs lists an identity's live REPLs, by name.
func (r *Runner) REPLs(w *workspace.Workspace) []REPLInfo {
	r.repls.mu.Lock()
	defer r.repls.mu.Unlock()
	infos := []REPLInfo{}
	for id, live := range r.repls.live {
		if id.workspace == w.Key && !live.deleted {
			infos = append(infos, REPLInfo{id.name, live.setup.Language, append([]string{}, live.setup.Packages...), live.lastUsed.UTC()})
		}
	}
	slices.SortFunc(infos, func(a, b REPLInfo) int { return strings.Compare(a.Name, b.Name) })
	return infos
}

// ForgetREPLs drops what is remembered of the ended REPLs of a workspace that was deleted.
func (r *Runner) ForgetREPLs(id workspace.Identity) {
	r.repls.mu.Lock()
	defer r.repls.mu.Unlock()
	r.repls.records.forget(id.String())
}

// DeleteREPL ends a REPL, in the middle of a call too, and forgets its dependencies.
func (r *Runner) DeleteREPL(w *workspace.Workspace, name string) error {
	if err := checkREPLName(name); err != nil {
		return err
	}
	rs := r.repls
	rs.mu.Lock()
	defer rs.mu.Unlock()
	live, recorded := rs.live[replID{w.Key, name}], rs.records.remove(w.Key, name)
	switch {
	case live == nil && !recorded:
		return refusal{ErrNoREPL, fmt.Sprintf("there is no REPL named %q", name)}
	case live == nil:
	case live.busy:
		live.deleted = true
		live.box.Kill()
	default:
		live.deleted = true
		rs.drop(live, "")
	}
	return nil
}

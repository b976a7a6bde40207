package workspace

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/iotest"
	"time"

	"github.com/sandboxd/sandboxd/internal/sandboxtest"
	"github.com/sandboxd/sandboxd/internal/userns"
)

func TestMain(m *testing.M) { sandboxtest.Supervised(m) }

const mib = 1 << 20

// newStore stands for one process: each has its own locks.
func newStore(t *testing.T, options Options) *Store {
	t.Helper()
	if os.Geteuid() != 0 {
		t.Skip("changing owners needs the namespace that `make test` gives")
	}
	if options.Dir == "" {
		options.Dir = t.TempDir()
	}
	if options.UIDMin == 0 {
		options.UIDMin, options.UIDMax = 20000, 62000
	}
	options.Run, options.IDs = t.TempDir(), userns.IDs{UID: 1, GID: 1}
	store, err := Open(options)
	must(t, err)
	t.Cleanup(func() { must(t, store.Close()) })
	return store
}

func identity(name any) Identity { return hashIdentity(fmt.Sprint(name)) }

// use gets a workspace, hands it to do if that is set, releases it and returns its uid.
func use(t *testing.T, store *Store, name any, do func(*Workspace)) int {
	t.Helper()
	ws, err := store.Get(identity(name))
	must(t, err)
	defer ws.Release()
	if do != nil {
		do(ws)
	}
	return ws.UID
}

func command(ws *Workspace, do func()) error {
	end, err := ws.Begin(context.Background())
	if err == nil {
		defer end()
		do()
	}
	return err
}

func filler(size int) io.Reader { return bytes.NewReader(bytes.Repeat([]byte("x"), size)) }

func TestUIDsAreKeptAndSharedOnlyWhenTheRangeRunsOut(t *testing.T) {
	options := Options{Dir: t.TempDir(), UIDMin: 100, UIDMax: 102}
	stores := []*Store{newStore(t, options), newStore(t, options)}
	want := []int{100, 101, 102, 100, 101}
	for i, uid := range want {
		if got := use(t, stores[i%2], i, nil); got != uid {
			t.Errorf("identity %d got uid %d, want %d", i, got, uid)
		}
	}
	must(t, stores[0].Delete(t.Context(), identity(1)))
	ledger, err := os.OpenFile(options.Dir+"/"+ledgerName, os.O_APPEND|os.O_WRONLY, 0)
	must(t, err)
	_, err = ledger.WriteString("half a record")
	must(t, errors.Join(err, ledger.Close()))

	options.UIDMax = 200
	use(t, newStore(t, options), len(want), nil)
	restarted := newStore(t, options)
	for i, uid := range append(want, 103) {
		if got := use(t, restarted, i, nil); got != uid {
			t.Errorf("after a restart, identity %d has uid %d, want %d", i, got, uid)
		}
	}
}

func TestIdleIdentitiesHoldNoDescriptorsAndBoundedMemory(t *testing.T) {
	store := newStore(t, Options{})
	before, _ := os.ReadDir("/proc/self/fd")
	for i := range minRemembered + 10 {
		use(t, store, i, nil)
	}
	if after, _ := os.ReadDir("/proc/self/fd"); len(after) > len(before) || len(store.workspaces) > minRemembered {
		t.Errorf("descriptors went from %d to %d, and %d workspaces are in memory", len(before), len(after), len(store.workspaces))
	}
}

func TestCommandsTakeTurnsAcrossProcesses(t *testing.T) {
	options := Options{Dir: t.TempDir()}
	var running atomic.Int32
	var all sync.WaitGroup
	for _, store := range []*Store{newStore(t, options), newStore(t, options)} {
		for range 4 {
			all.Go(func() {
				use(t, store, "a", func(ws *Workspace) {
					err := command(ws, func() {
						defer running.Add(-1)
						n := running.Add(1)
						if time.Sleep(5 * time.Millisecond); n > 1 {
							t.Error("two commands ran at once")
						}
					})
					wantError(t, err, nil)
				})
			})
		}
	}
	all.Wait()
}

func TestAWaitForTheTurnCanBeCancelled(t *testing.T) {
	options := Options{Dir: t.TempDir()}
	first, second := newStore(t, options), newStore(t, options)
	use(t, first, "a", func(ws *Workspace) {
		must(t, command(ws, func() {
			for _, store := range []*Store{first, second} {
				ctx, cancel := context.WithTimeout(t.Context(), 20*time.Millisecond)
				wantError(t, store.Delete(ctx, identity("a")), context.DeadlineExceeded)
				cancel()
			}
		}))
	})
	must(t, second.Delete(t.Context(), identity("a")))
}

func TestAnAttachedSandboxIsEvictedWhenItsWorkspaceGoes(t *testing.T) {
	options := Options{Dir: t.TempDir()}
	store, other := newStore(t, options), newStore(t, options)
	for name, remove := range map[string]func(){
		"here":      func() { must(t, store.Delete(t.Context(), identity("a"))) },
		"elsewhere": func() { must(t, other.Delete(t.Context(), identity("a"))) },
		"in use": func() {
			use(t, store, "a", func(*Workspace) { must(t, store.Delete(t.Context(), identity("a"))) })
		},
	} {
		evictions := 0
		use(t, store, "a", func(ws *Workspace) {
			put(t, ws.Home, "files/old", "x")
			must(t, os.WriteFile(ws.TmpPath+"/old", nil, 0o644))
			var detach func()
			detach = ws.Attach(func() { evictions++; detach() })
		})
		remove()
		use(t, store, "a", func(ws *Workspace) {
			root, _ := ws.Home.List(".")
			files, _ := ws.Home.Files(".")
			tmp, err := os.ReadDir(ws.TmpPath)
			if evictions != 1 || paths(root) != "files out tmp" || len(files)+len(tmp) > 0 || err != nil {
				t.Errorf("%s: %d evictions, root %q, files %q, tmp %v (%v)", name, evictions, paths(root), paths(files), tmp, err)
			}
		})
	}
}

func TestSweepSparesWhatIsInUseOrRecent(t *testing.T) {
	options := Options{Dir: t.TempDir(), Retention: time.Hour}
	patient := newStore(t, options)
	options.Retention = time.Nanosecond
	hasty := newStore(t, options)
	sweep := func(store *Store, want int) {
		t.Helper()
		time.Sleep(20 * time.Millisecond)
		if removed, err := store.Sweep(t.Context()); removed != want || err != nil {
			t.Fatalf("swept %d (%v), want %d", removed, err, want)
		}
	}
	use(t, patient, "idle", nil)
	sweep(patient, 0)
	use(t, patient, "busy elsewhere", func(*Workspace) {
		use(t, hasty, "busy", func(*Workspace) { sweep(hasty, 1) })
	})
	sweep(hasty, 2)
	if left, _ := os.ReadDir(options.Dir + "/" + tmpName); len(left) > 0 {
		t.Errorf("left behind: %v", left)
	}
}

func TestBeginRestoresTheDirectoriesAndLosesNothing(t *testing.T) {
	use(t, newStore(t, Options{}), "a", func(ws *Workspace) {
		must(t, errors.Join(ws.Home.Remove("out"), ws.Home.Remove("files"), os.Chmod(ws.HomePath+"/tmp", 0), os.Chmod(ws.HomePath, 0)))
		put(t, ws.Home, "out", "mine")
		must(t, command(ws, func() {}))
		entries, err := ws.Home.List(".")
		must(t, err)
		if len(entries) != 4 || !entries[0].IsDir || !entries[1].IsDir || entries[3].Mode != 0o700 {
			t.Fatalf("the workspace holds %v", entries)
		}
		wantContent(t, ws.Home, entries[2].Path, "mine")
	})
}

func TestTheNextCommandMeetsTheQuotaAtOnce(t *testing.T) {
	use(t, newStore(t, Options{Quota: 8 * mib}), "a", func(ws *Workspace) {
		must(t, command(ws, func() { must(t, os.WriteFile(ws.TmpPath+"/big", make([]byte, 32*mib), 0o644)) }))
		must(t, command(ws, func() { must(t, ws.Home.WriteFile("big", filler(32*mib), 0o644)) }))
		_, err := os.Stat(ws.TmpPath + "/big")
		wantError(t, err, fs.ErrNotExist)
		wantError(t, command(ws, func() {}), ErrQuota)
		_, err = ws.Put("files/a", filler(1))
		wantError(t, err, ErrQuota)
		must(t, ws.Home.Remove("big"))
		must(t, command(ws, func() {}))
	})
}

func TestUploadsShareTheQuota(t *testing.T) {
	options := Options{Dir: t.TempDir(), Quota: 8 * mib}
	store := newStore(t, options)
	use(t, store, "a", func(ws *Workspace) {
		first := ws.NewUpload()
		defer first.Discard()
		_, err := first.Add("files/a", filler(5*mib))
		must(t, err)
		_, err = ws.Put("files/b", filler(5*mib))
		wantError(t, err, ErrQuota)
		must(t, first.Commit())
		_, err = ws.Put("files/a", filler(6*mib))
		must(t, err)
	})
	use(t, newStore(t, options), "a", func(ws *Workspace) {
		_, err := ws.Put("files/c", filler(mib))
		must(t, err)
	})
	use(t, store, "a", func(ws *Workspace) {
		_, err := ws.Put("files/d", filler(mib+mib/2))
		wantError(t, err, ErrQuota)
	})
}

func TestUploadsThroughTwoProcessesShareTheQuota(t *testing.T) {
	options := Options{Dir: t.TempDir(), Quota: 8 * mib}
	use(t, newStore(t, options), "a", func(ws *Workspace) {
		_, err := ws.Put("files/a", filler(5*mib))
		must(t, err)
		slow := ws.NewUpload()
		defer slow.Discard()
		_, err = slow.Add("files/a", filler(5*mib))
		must(t, err)
		use(t, newStore(t, options), "a", func(ws *Workspace) {
			must(t, ws.Home.Remove("files/a"))
			_, err := ws.Put("files/b", filler(5*mib))
			must(t, err)
		})
		wantError(t, slow.Commit(), ErrQuota)
		if !ws.Home.Lacks("files/a") || ws.Home.Lacks("files/b") {
			t.Error("the refused file is there, or the other is not")
		}
	})
}

func TestAFailedUploadLeavesTheOlderFileAndNothingElse(t *testing.T) {
	store := newStore(t, Options{})
	use(t, store, "a", func(ws *Workspace) {
		_, err := ws.Put("files/new/a", strings.NewReader("older"))
		must(t, err)
		_, err = ws.Put("files/new/a", io.MultiReader(filler(mib), iotest.ErrReader(io.ErrUnexpectedEOF)))
		wantError(t, err, io.ErrUnexpectedEOF)
		store.options.Reserve = 1 << 60
		_, err = ws.Put("files/new/a", filler(1))
		wantError(t, err, ErrQuota)

		wantContent(t, ws.Home, "files/new/a", "older")
		if left, _ := os.ReadDir(store.options.Run); len(left) > 0 || ws.meter.staged != 0 {
			t.Errorf("still staged: %v, %d bytes", left, ws.meter.staged)
		}
	})
}

func TestUploadsOfAnySizeArriveIntact(t *testing.T) {
	content := make([]byte, directFrom+2*chunkSize+777)
	_, _ = rand.NewChaCha8([32]byte{}).Read(content)
	use(t, newStore(t, Options{}), "a", func(ws *Workspace) {
		for _, size := range []int{0, 1, chunkSize, directFrom, directFrom + chunkSize, len(content)} {
			n, err := ws.Put("files/a", iotest.HalfReader(bytes.NewReader(content[:size])))
			must(t, err)
			if got, err := ws.Home.ReadFile("files/a", 1<<30); n != int64(size) || !bytes.Equal(got, content[:size]) {
				t.Errorf("of %d bytes, %d were reported and %d read back (%v), or not the same", size, n, len(got), err)
			}
		}
	})
}

func BenchmarkTurn(b *testing.B) {
	store, err := Open(Options{Dir: b.TempDir(), Run: b.TempDir(), IDs: userns.IDs{Single: true}, UIDMin: 1, UIDMax: 2, Quota: 1 << 30})
	must(b, err)
	defer store.Close()
	ws, err := store.Get(identity("a"))
	must(b, err)
	defer ws.Attach(func() {})()
	ws.Release()
	for id := identity("a"); b.Loop(); {
		ws, err := store.Get(id)
		must(b, errors.Join(err, command(ws, func() {})))
		ws.Release()
	}
}

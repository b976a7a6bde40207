package datadir

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/sandboxd/sandboxd/internal/userns"
)

var someIDs = userns.IDs{UID: 1, GID: 1, HostUID: 100000, HostGID: 100000}

func open(t *testing.T, path string) *Dir {
	t.Helper()
	d, err := Open(path, someIDs)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { closeDir(t, d) })
	return d
}

func closeDir(t *testing.T, d *Dir) {
	t.Helper()
	if err := d.Close(); err != nil {
		t.Error(err)
	}
}

func write(t *testing.T, path, text string) {
	t.Helper()
	if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(text), 0o644)); err != nil {
		t.Fatal(err)
	}
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return !errors.Is(err, fs.ErrNotExist)
}

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Errorf("error = %v, want %q", err, text)
	}
}

func agree() error { return nil }

func TestOpenMakesAnEmptyDirectoryPrivate(t *testing.T) {
	path := filepath.Join(t.TempDir(), "data")
	if err := os.MkdirAll(filepath.Join(path, lostAndFound), 0o755); err != nil {
		t.Fatal(err)
	}
	open(t, path)
	if info, err := os.Stat(path); err != nil || info.Mode().Perm() != 0o700 {
		t.Errorf("stat = %v, %v, want mode 0700", info, err)
	}
}

func TestOnlyDeadRunDirectoriesAreCleared(t *testing.T) {
	path := t.TempDir()
	live := open(t, path)
	live.sweeping.Wait()
	kept, dead := filepath.Join(live.Run, "file"), filepath.Join(path, "run", "dead", "a", "file")
	write(t, kept, "")
	write(t, dead, "")

	other := open(t, path)
	closeDir(t, other)
	if !exists(kept) || exists(filepath.Join(path, "run", "dead")) || exists(other.Run) {
		t.Errorf("exists: live %t, dead %t, closed %t", exists(kept), exists(dead), exists(other.Run))
	}
}

func TestManyFirstStartsAtOnce(t *testing.T) {
	path := filepath.Join(t.TempDir(), "a", "data")
	var starts sync.WaitGroup
	for range 8 {
		starts.Go(func() {
			for range 25 {
				d, err := Open(path, someIDs)
				if err != nil {
					t.Error(err)
					return
				}
				if err := errors.Join(os.WriteFile(filepath.Join(d.Run, "mine"), nil, 0o600), d.Close()); err != nil {
					t.Error(err)
				}
			}
		})
	}
	starts.Wait()
}

func TestOpenRefusesAndLeavesAlone(t *testing.T) {
	for _, tc := range []struct{ file, content, want string }{
		{"state/runbox.db", "", "it is Runbox's"},
		{"thesis.tex", "", `holds "thesis.tex"`},
		{markerName, `{"format": 2}`, "it has format 2"},
		{markerName, `{"format": 1, "first_uid": 7, "first_gid": 8}`, "made with the subordinate ids from 7:8"},
		{markerName, `{"format": 1, "first_uid": 7, "single_uid": true}`, "made with the single uid 7"},
		{markerName, `{`, "is damaged"},
	} {
		path := t.TempDir()
		write(t, filepath.Join(path, tc.file), tc.content)
		_, err := Open(path, someIDs)
		wantError(t, err, tc.want)
		if entries, _ := os.ReadDir(path); len(entries) != 1 {
			t.Errorf("%s: the directory now holds %v", tc.want, entries)
		}
	}
}

func TestResetDeletesAnyFormatOfOurs(t *testing.T) {
	path := filepath.Join(t.TempDir(), "data")
	write(t, filepath.Join(path, markerName), `{"format": 9, "first_uid": 7}`)
	write(t, filepath.Join(path, "images", "a"), "")
	if err := Reset(path, agree); err != nil || exists(path) {
		t.Errorf("Reset = %v, and the directory exists: %t", err, exists(path))
	}
	if err := Reset(path, agree); !errors.Is(err, ErrNothingToReset) {
		t.Errorf("second Reset = %v", err)
	}
}

func TestResetRefuses(t *testing.T) {
	foreign := filepath.Join(t.TempDir(), "thesis.tex")
	write(t, foreign, "")
	wantError(t, Reset(filepath.Dir(foreign), agree), "not a sandboxd data directory")

	path := t.TempDir()
	d := open(t, path)
	wantError(t, Reset(path, agree), "another sandboxd is using")
	closeDir(t, d)
	wantError(t, Reset(path, func() error { return errors.New("declined") }), "declined")
	wantError(t, Reset(path, func() error { open(t, path); return nil }), "another sandboxd is using")

	if !exists(foreign) || !exists(filepath.Join(path, markerName)) {
		t.Error("a refused Reset deleted something")
	}
}

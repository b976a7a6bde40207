package datadir

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/sandboxd/sandboxd/internal/userns"
)

const (
	markerName = "sandboxd.json"
	format     = 1
)

// marker says that a directory is ours, how it is laid out, and whose ids its files carry.
type marker struct {
	Format    int  `json:"format"`
	HostUID   int  `json:"first_uid"`
	HostGID   int  `json:"first_gid"`
	SingleUID bool `json:"single_uid"`
}

func (m marker) String() string {
	if m.SingleUID {
		return fmt.Sprintf("the single uid %d (insecure: single-uid)", m.HostUID)
	}
	return fmt.Sprintf("the subordinate ids from %d:%d", m.HostUID, m.HostGID)
}

// claim marks an empty directory as ours, or checks that a marked one suits this process.
func (d *Dir) claim(ids userns.IDs) error {
	want := marker{Format: format, HostUID: ids.HostUID, HostGID: ids.HostGID, SingleUID: ids.Single}
	got, err := readMarker(d.Path)
	if errors.Is(err, fs.ErrNotExist) {
		if err := d.mark(want); err != nil {
			return err
		}
		got, err = readMarker(d.Path)
	}
	switch {
	case err != nil:
		return err
	case got.Format != format:
		return fmt.Errorf("it has format %d and this sandboxd reads format %d: use the version that made it, "+
			"choose another with --data-dir, or delete it with `sandboxd reset`", got.Format, format)
	case got != want:
		return fmt.Errorf("it was made with %s, and this process has %s: restore those in /etc/subuid and /etc/subgid, "+
			"choose another with --data-dir, or delete it with `sandboxd reset`", got, want)
	}
	return d.makePrivate()
}

func (d *Dir) makePrivate() error {
	info, err := d.lock.Stat()
	if err != nil || info.Mode().Perm() == 0o700 {
		return err
	}
	return d.lock.Chmod(0o700)
}

func readMarker(dir string) (m marker, err error) {
	data, err := os.ReadFile(filepath.Join(dir, markerName))
	if err != nil {
		return m, err
	}
	if err := json.Unmarshal(data, &m); err != nil {
		return m, fmt.Errorf("%s is damaged: %w", markerName, err)
	}
	return m, nil
}

// mark writes the marker whole or not at all. Of several first starts at once, one's marker stands.
func (d *Dir) mark(m marker) (err error) {
	if err := checkAdoptable(d.Path); err != nil {
		return err
	}
	file, err := os.CreateTemp(d.Path, markerName+".")
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, file.Close(), os.Remove(file.Name())) }()
	if err := errors.Join(json.NewEncoder(file).Encode(m), file.Sync()); err != nil {
		return err
	}
	if err := os.Link(file.Name(), filepath.Join(d.Path, markerName)); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	return d.lock.Sync()
}

// checkAdoptable refuses a directory with someone else's files in it, which Reset would later delete.
func checkAdoptable(dir string) error {
	if _, err := os.Lstat(filepath.Join(dir, "state", "runbox.db")); err == nil {
		return errors.New("it is Runbox's (it holds state/runbox.db), and is left as it is. To move: stop Runbox, " +
			"point --data-dir or RUNBOX_ROOT at a new directory, and copy the workspaces over as docs/migrating.md says")
	}
	entries, err := os.ReadDir(dir)
	if err != nil {
		return err
	}
	// Another first start may have marked it, and begun to fill it, since we looked.
	if _, err := os.Lstat(filepath.Join(dir, markerName)); err == nil {
		return nil
	}
	for _, entry := range entries {
		if name := entry.Name(); name != lostAndFound && !strings.HasPrefix(name, markerName) {
			return fmt.Errorf("it is not sandboxd's (it has no %s) and holds %q: choose a new or empty directory with --data-dir", markerName, name)
		}
	}
	return nil
}

// lostAndFound is in the root of an otherwise empty file system.
const lostAndFound = "lost+found"

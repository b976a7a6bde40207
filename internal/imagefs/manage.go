package imagefs

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// The kinds of Entry.
const (
	KindImage = "image"
	KindLayer = "layer"
)

// minPrefix is how much of an id Remove wants, so that a short name is not taken for one.
const minPrefix = 6

// Entry describes a cached image or derived layer.
type Entry struct {
	Kind string `json:"kind"`
	// ID is an image's digest or a layer's id.
	ID string `json:"id"`
	// Names are the references that stand for an image.
	Names []string `json:"names,omitempty"`
	// Image is the digest of the image under a layer.
	Image       string    `json:"image,omitempty"`
	Description string    `json:"description,omitempty"`
	Size        int64     `json:"size"`
	Created     time.Time `json:"created"`
	LastUsed    time.Time `json:"last_used"`
	Expires     time.Time `json:"expires,omitzero"`
	InUse       bool      `json:"in_use"`

	id       string
	bindings []binding
}

// ShortID is the start of the id, which Remove accepts.
func (e Entry) ShortID() string { return fmt.Sprintf("%.12s", strings.TrimPrefix(e.ID, digestPrefix)) }

// operators reports whether the operator pulled or loaded the image, which keeps it until told.
func (e Entry) operators() bool {
	return slices.ContainsFunc(e.bindings, func(b binding) bool { return b.scope == operatorScope })
}

// List returns the images by name, and then the layers, newest first.
func (s *Store) List() ([]Entry, error) {
	entries, err := s.entries()
	for i, e := range entries {
		if lock, err := lockDir(s.path(treesDir, e.id), unix.LOCK_EX|unix.LOCK_NB); err == nil {
			lock.unlock()
		} else {
			entries[i].InUse = errors.Is(err, unix.EWOULDBLOCK)
		}
	}
	slices.SortFunc(entries, func(a, b Entry) int {
		return cmp.Or(cmp.Compare(a.Kind, b.Kind), slices.Compare(a.Names, b.Names), b.Created.Compare(a.Created))
	})
	return entries, err
}

// entries reads the times of last use before the names. A tree that gets a name in between is used
// later than its entry says, which makes evict spare it.
func (s *Store) entries() ([]Entry, error) {
	dirs, err := os.ReadDir(s.path(treesDir))
	if err != nil {
		return nil, err
	}
	entries := make([]Entry, 0, len(dirs))
	for _, dir := range dirs {
		if e, err := s.describe(dir); err == nil {
			entries = append(entries, e)
		} else if !errors.Is(err, fs.ErrNotExist) {
			return nil, err
		}
	}
	names, err := s.bindings()
	for i := range entries {
		e := &entries[i]
		e.bindings = names[e.id]
		for _, b := range e.bindings {
			if b.scope != layerScope {
				e.Names = append(e.Names, b.name)
			}
		}
		slices.Sort(e.Names)
		e.Names = slices.Compact(e.Names)
	}
	return entries, err
}

func (s *Store) describe(dir fs.DirEntry) (Entry, error) {
	m, err := s.readMeta(dir.Name())
	if errors.Is(err, errDamaged) {
		m.Description = "damaged"
	} else if err != nil {
		return Entry{}, err
	}
	info, err := dir.Info()
	if err != nil {
		return Entry{}, err
	}
	e := Entry{
		Kind: cmp.Or(m.Kind, KindLayer), ID: dir.Name(), Image: m.Image, Description: m.Description, Size: m.Size,
		Created: m.Created, LastUsed: info.ModTime(), Expires: m.Expires, id: dir.Name(),
	}
	if e.Kind == KindImage {
		e.ID = digestPrefix + e.id
	}
	return e, nil
}

// Remove deletes the image or layer with that reference, digest or id, or the start of one, and
// returns what went. An image takes its layers along. One that has other names only loses this one.
func (s *Store) Remove(target string) ([]Entry, error) {
	entries, err := s.entries()
	if err != nil {
		return nil, err
	}
	name, _ := Normalize(target)
	found := filter(entries, func(e Entry) bool { return slices.Contains(e.Names, name) })
	if prefix := strings.TrimPrefix(strings.ToLower(target), digestPrefix); len(found) == 0 && len(prefix) >= minPrefix {
		name, found = "", filter(entries, func(e Entry) bool { return strings.HasPrefix(e.id, prefix) })
		if len(found) > 1 {
			return nil, fmt.Errorf("%d ids start with %s; give more of it", len(found), prefix)
		}
	}
	if len(found) == 0 {
		return nil, fmt.Errorf("remove %q: %w in the cache", target, ErrNotFound)
	}
	var removed []Entry
	for _, e := range found {
		if name != "" && len(e.Names) > 1 {
			err = s.unbindAll(filter(e.bindings, func(b binding) bool { return b.name == name }))
		} else if err = s.drop(e, time.Time{}); err == nil {
			removed = append(removed, e)
		}
		if err != nil {
			return removed, fmt.Errorf("remove %q: %w", target, err)
		}
	}
	return s.dropLayersOf(removed, entries)
}

// Prune says what Store.Prune deletes. By itself that is all layers, and the images that only callers
// have named or that have lost their name.
type Prune struct {
	// All adds the operator's images.
	All bool
	// UnusedFor spares what was used more recently.
	UnusedFor time.Duration
	// Keep spares the images with these references.
	Keep []string
}

// Prune deletes what no process holds, and returns what went.
func (s *Store) Prune(p Prune) ([]Entry, error) {
	s.sweep()
	entries, err := s.entries()
	if err != nil {
		return nil, err
	}
	keep := map[string]bool{}
	for _, ref := range p.Keep {
		name, err := Normalize(ref)
		if err != nil {
			return nil, err
		}
		keep[name] = true
	}
	removed, err := s.dropUnused(filter(entries, func(e Entry) bool {
		return (p.All || !e.operators()) && time.Since(e.LastUsed) >= p.UnusedFor &&
			!slices.ContainsFunc(e.Names, func(name string) bool { return keep[name] })
	}))
	return removed, err
}

// Trim deletes what can no longer be asked for, and then the least recently used of the layers and
// callers' images until the rest fits the cap. It reports no fault, as no job depends on it: Prune does.
func (s *Store) Trim() {
	if !s.trim() && s.opts.Crowded != nil {
		s.opts.Crowded()
		s.trim()
	}
}

func (s *Store) trim() (fits bool) {
	entries, _ := s.entries()
	entries = slices.DeleteFunc(entries, Entry.operators)
	dead := func(e Entry) bool { return len(e.bindings) == 0 || !e.Expires.IsZero() && time.Now().After(e.Expires) }
	slices.SortFunc(entries, func(a, b Entry) int { return a.LastUsed.Compare(b.LastUsed) })
	var total int64
	for _, e := range entries {
		total += e.Size
	}
	for _, e := range append(filter(entries, dead), slices.DeleteFunc(entries, dead)...) {
		if total <= s.opts.LayerCacheBytes && !dead(e) {
			break
		}
		if s.drop(e, e.LastUsed) == nil {
			total -= e.Size
		}
	}
	return total <= s.opts.LayerCacheBytes
}

func (s *Store) dropLayersOf(removed, all []Entry) ([]Entry, error) {
	layers, err := s.dropUnused(filter(all, func(layer Entry) bool {
		return slices.ContainsFunc(removed, func(image Entry) bool { return image.ID == layer.Image })
	}))
	return append(removed, layers...), err
}

func (s *Store) dropUnused(entries []Entry) (removed []Entry, err error) {
	for _, e := range entries {
		if err := s.drop(e, e.LastUsed); err == nil {
			removed = append(removed, e)
		} else if !errors.Is(err, ErrInUse) {
			return removed, err
		}
	}
	return removed, nil
}

func (s *Store) drop(e Entry, lastUsed time.Time) error {
	if err := s.evict(e.id, lastUsed); err != nil {
		return err
	}
	return s.unbindAll(e.bindings)
}

func (s *Store) unbindAll(bindings []binding) (err error) {
	for _, b := range bindings {
		err = errors.Join(err, s.unbind(b))
	}
	return err
}

func filter[T any](items []T, keep func(T) bool) []T {
	return slices.DeleteFunc(slices.Clone(items), func(item T) bool { return !keep(item) })
}

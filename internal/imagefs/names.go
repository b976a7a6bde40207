package imagefs

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"io/fs"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// A scope keeps one kind of names apart from the others.
type scope string

const (
	// operatorScope holds what was pulled with the operator's credentials and network, or loaded.
	operatorScope scope = "operator"
	// callerScope holds what was pulled in full without them.
	callerScope scope = "caller"
	// layerScope holds the keys of derived layers.
	layerScope scope = "layer"
)

// label is a name for a tree.
type label struct {
	scope scope
	name  string
}

// binding says which tree a label stands for.
type binding struct {
	label
	id string
}

func (l label) file() string {
	sum := sha256.Sum256([]byte(l.name))
	return string(l.scope) + "-" + hex.EncodeToString(sum[:])
}

// readBinding reads a link in the names directory. A link is read in one system call, and a power
// cut cannot leave half of one.
func (s *Store) readBinding(file string) (binding, error) {
	text, err := os.Readlink(s.path(namesDir, file))
	kind, _, _ := strings.Cut(file, "-")
	id, name, _ := strings.Cut(text, " ")
	return binding{label{scope(kind), name}, id}, err
}

// lookup holds the tree that l stands for. The error is fs.ErrNotExist if there is none.
func (s *Store) lookup(l label) (*tree, error) {
	b, err := s.readBinding(l.file())
	if err != nil {
		return nil, err
	}
	return s.hold(b.id)
}

// bind points l at a tree, in place of what it stood for.
func (s *Store) bind(l label, t *tree, work *staging) error {
	link := work.path("name")
	if err := os.Symlink(t.id+" "+l.name, link); err != nil {
		return err
	}
	return s.withNamesLocked(func() error { return os.Rename(link, s.path(namesDir, l.file())) })
}

// unbind removes a name, unless it has come to stand for another tree.
func (s *Store) unbind(b binding) error {
	return s.withNamesLocked(func() error {
		now, err := s.readBinding(b.file())
		if err == nil && now.id == b.id {
			err = os.Remove(s.path(namesDir, b.file()))
		}
		return ignoreMissing(err)
	})
}

func (s *Store) withNamesLocked(change func() error) error {
	lock, err := lockDir(s.path(namesDir), unix.LOCK_EX)
	if err != nil {
		return err
	}
	defer lock.unlock()
	return change()
}

// bindings lists every name, by the id of its tree.
func (s *Store) bindings() (map[string][]binding, error) {
	files, err := os.ReadDir(s.path(namesDir))
	if err != nil {
		return nil, err
	}
	byID := map[string][]binding{}
	for _, file := range files {
		if b, err := s.readBinding(file.Name()); err == nil {
			byID[b.id] = append(byID[b.id], b)
		} else if ignoreMissing(err) != nil {
			return nil, err
		}
	}
	return byID, nil
}

func ignoreMissing(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

package workspace

import (
	"cmp"
	"errors"
	"fmt"
	"hash/maphash"
	"io/fs"
	"slices"
	"strings"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/sandboxd/sandboxd/internal/fstree"
)

var errTooDeep = fmt.Errorf("%w: the tree holds a path longer than %d bytes", ErrBadPath, unix.PathMax-1)

// Entry describes a file.
type Entry struct {
	// Path leads to it from the Dir that was asked, and holds the bytes on disk: pass it through Display,
	// once, before it is shown or opened.
	Path     string
	Size     int64
	IsDir    bool
	Mode     fs.FileMode
	Modified time.Time
}

func newEntry(path string, stat *unix.Stat_t) Entry {
	return Entry{
		Path: path, Size: stat.Size, IsDir: isDir(stat),
		Mode: fs.FileMode(stat.Mode).Perm(), Modified: time.Unix(stat.Mtim.Unix()),
	}
}

func sortEntries(entries []Entry) {
	slices.SortFunc(entries, func(a, b Entry) int { return strings.Compare(a.Path, b.Path) })
}

// maxListing bounds a listing's memory. Hard links make files, with long paths, for next to no disk.
const maxListing = 64 << 20

// ErrTooManyFiles means that a listing would be too long.
var ErrTooManyFiles = errors.New("there are too many files")

type listing struct {
	entries []Entry
	bytes   int
}

func (l *listing) add(entry Entry) error {
	if l.bytes += len(entry.Path) + int(unsafe.Sizeof(entry)); l.bytes > maxListing {
		return fmt.Errorf("%w: their list passed %d MiB at %d of them", ErrTooManyFiles, maxListing>>20, len(l.entries))
	}
	l.entries = append(l.entries, entry)
	return nil
}

// List gives one directory's entries by name. A link that stays inside is described as what it leads to.
func (d *Dir) List(unsafeName string) ([]Entry, error) {
	name, err := Clean(unsafeName)
	if err != nil {
		return nil, err
	}
	var found listing
	err = d.walk(name, func(*unix.Stat_t) error { return badPath(name, "is not a directory") }, func(n *fstree.Node) error {
		path, stat := join(name, n.Name), n.Stat
		if stat.Mode&unix.S_IFMT == unix.S_IFLNK {
			if target, err := d.stat(path); err == nil {
				stat = target
			}
		}
		return cmp.Or(found.add(newEntry(path, &stat)), fs.SkipDir)
	})
	sortEntries(found.entries)
	return found.entries, err
}

// walk calls visit for all below name if that is a directory, and otherwise single.
func (d *Dir) walk(name string, single func(*unix.Stat_t) error, visit func(*fstree.Node) error) error {
	fd, err := d.open(name, unix.O_PATH)
	if err != nil {
		return readError(name, err)
	}
	defer closeFD(fd)
	var stat unix.Stat_t
	if err := unix.Fstat(fd, &stat); err != nil {
		return readError(name, err)
	}
	if !isDir(&stat) {
		return single(&stat)
	}
	return fstree.Walk(fd, ".", fstree.Visitor{Visit: visit})
}

// Files gives the regular files at or below a path, sorted. Links below it are not followed.
func (d *Dir) Files(unsafeName string) ([]Entry, error) {
	var found listing
	err := d.EachFile(unsafeName, found.add)
	sortEntries(found.entries)
	return found.entries, err
}

// EachFile is Files in no fixed order, for a caller that may stop early by returning an error.
func (d *Dir) EachFile(unsafeName string, visit func(Entry) error) error {
	name, err := Clean(unsafeName)
	if err != nil {
		return err
	}
	single := func(stat *unix.Stat_t) error {
		if !isRegular(stat) {
			return notRegular(name)
		}
		return visit(newEntry(name, stat))
	}
	return d.walk(name, single, func(n *fstree.Node) error {
		if !n.IsRegular() {
			return nil
		}
		if tooDeep(name, n) {
			return errTooDeep
		}
		return visit(newEntry(join(name, n.Path()), &n.Stat))
	})
}

func tooDeep(root string, n *fstree.Node) bool { return len(root)+1+n.PathLen() >= unix.PathMax }

// maxSnapshot bounds a snapshot's memory. Hard links make files for next to no quota.
const maxSnapshot = 200_000

// Snapshot records the state of the regular files below a directory. The zero value has none.
type Snapshot struct {
	files map[uint64]struct{}
	// newest is the last change to any file. It stands for those that did not fit.
	newest int64
}

var fingerprintSeed = maphash.MakeSeed()

// fingerprint changes with every write, as a program cannot set a ctime.
func fingerprint(path string, stat *unix.Stat_t) uint64 {
	type version struct {
		path  string
		inode uint64
		size  int64
		ctime unix.Timespec
	}
	return maphash.Comparable(fingerprintSeed, version{path, stat.Ino, stat.Size, stat.Ctim})
}

func (s Snapshot) has(path string, stat *unix.Stat_t) bool {
	_, found := s.files[fingerprint(path, stat)]
	return found || len(s.files) == maxSnapshot && stat.Ctim.Nano() <= s.newest
}

// Snapshot records the files below a directory for Changed. A directory that is not there has none.
func (d *Dir) Snapshot(unsafeName string) (Snapshot, error) {
	s := Snapshot{files: map[uint64]struct{}{}}
	err := d.eachOutput(unsafeName, func(path string, stat *unix.Stat_t) {
		if s.newest = max(s.newest, stat.Ctim.Nano()); len(s.files) < maxSnapshot {
			s.files[fingerprint(path, stat)] = struct{}{}
		}
	})
	// Files are stamped from the coarse clock, so a second write within its tick would not show.
	for s.newest == coarseNow() {
		time.Sleep(200 * time.Microsecond)
	}
	return s, err
}

func coarseNow() int64 {
	var now unix.Timespec
	if err := unix.ClockGettime(unix.CLOCK_REALTIME_COARSE, &now); err != nil {
		return time.Now().UnixNano()
	}
	return now.Nano()
}

// Changed gives the first of the regular files below a directory that were made or changed since the snapshot, sorted.
// It leaves out those whose path is too long for anyone to open.
func (d *Dir) Changed(unsafeName string, before Snapshot, most int) ([]Entry, error) {
	var entries []Entry
	err := d.eachOutput(unsafeName, func(path string, stat *unix.Stat_t) {
		if before.has(path, stat) {
			return
		}
		if entries = append(entries, newEntry(path, stat)); len(entries)/2 > most {
			sortEntries(entries)
			entries = entries[:most]
		}
	})
	sortEntries(entries)
	return entries[:min(len(entries), most)], err
}

// eachOutput does not fail over anything that a program can do to its output directory.
func (d *Dir) eachOutput(unsafeName string, visit func(path string, stat *unix.Stat_t)) error {
	name, err := Clean(unsafeName)
	if err != nil {
		return err
	}
	err = d.walk(name, func(*unix.Stat_t) error { return nil }, func(n *fstree.Node) error {
		if tooDeep(name, n) {
			return fs.SkipDir
		}
		if n.IsRegular() {
			visit(join(name, n.Path()), &n.Stat)
		}
		return nil
	})
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, ErrBadPath) {
		return nil
	}
	return err
}

package workspace

import (
	"bufio"
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"path/filepath"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandboxd/sandboxd/internal/userns"
)

// A record is one line: the key, the uid, the last use in Unix milliseconds, and the process that made that use.
// Its size divides a sector, so a power cut cannot tear one.
const (
	recordSize = 128
	uidAt      = 65
	stampAt    = 71
	timeDigits = 15
	stampSize  = timeDigits + 1 + tokenSize
	tokenSize  = 16
)

// Processes lock single bytes of the ledger, so a workspace needs no descriptor for its locks.
// These are offsets in a record.
const (
	useLock    = 0 // shared while a process uses the workspace, exclusive to remove it
	turnLock   = 2 // held while a command runs
	appendLock = 4 // of the first record, held to add one
	landLock   = 6 // held while an upload is put in place
)

// record is an identity's line in the ledger.
type record struct {
	index int32
	uid   int32
}

func (r record) offset(field int64) int64 { return int64(r.index)*recordSize + field }

// ledger is the file that maps identities to uids. Records are only ever added.
type ledger struct {
	file           *os.File
	fd             int
	token          string
	uidMin, uidMax int

	mu      sync.Mutex
	records map[Identity]record
	count   int32
	taken   [userns.Size]bool
	lowest  int // no uid in the range is free below it
}

func openLedger(path string, uidMin, uidMax int) (*ledger, error) {
	file, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|unix.O_NOATIME, 0o600)
	if err != nil {
		return nil, err
	}
	if info, err := file.Stat(); err == nil && info.Size() == 0 {
		if err := syncPath(filepath.Dir(path)); err != nil {
			return nil, errors.Join(err, file.Close())
		}
	}
	return &ledger{
		file: file, fd: int(file.Fd()), token: rand.Text()[:tokenSize],
		uidMin: uidMin, uidMax: uidMax, lowest: uidMin, records: map[Identity]record{},
	}, nil
}

// find gives an identity's record. A new one is on disk before it is returned.
func (l *ledger) find(id Identity) (record, error) {
	found, added, err := l.findOrAdd(id)
	if err == nil && added {
		err = unix.Fdatasync(l.fd)
	}
	if err != nil {
		return record{}, fmt.Errorf("assign a uid in %s: %w", l.file.Name(), err)
	}
	return found, nil
}

func (l *ledger) findOrAdd(id Identity) (found record, added bool, err error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if found, ok := l.records[id]; ok {
		return found, false, nil
	}
	if err := l.lock(unix.F_OFD_SETLKW, unix.F_WRLCK, appendLock); err != nil {
		return record{}, false, err
	}
	defer l.unlock(appendLock)
	if err := l.catchUp(); err != nil {
		return record{}, false, err
	}
	if found, ok := l.records[id]; ok {
		return found, false, nil
	}
	found = record{index: l.count, uid: l.nextUID()}
	line := fmt.Appendf(nil, "%-*s\n", recordSize-1, fmt.Sprintf("%s %05d %0*d", id, found.uid, timeDigits, 0))
	if _, err := l.file.WriteAt(line, found.offset(0)); err != nil {
		return record{}, false, err
	}
	l.note(line)
	return found, true, nil
}

// catchUp reads the records that other processes, or earlier ones, added. Half a record at the end gets overwritten.
func (l *ledger) catchUp() error {
	rest := bufio.NewReader(io.NewSectionReader(l.file, int64(l.count)*recordSize, math.MaxInt64/2))
	line := make([]byte, recordSize)
	for {
		if _, err := io.ReadFull(rest, line); errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
			return nil
		} else if err != nil {
			return err
		}
		l.note(line)
	}
}

// note takes in the next record. An unreadable one was never acknowledged, and only keeps its place.
func (l *ledger) note(line []byte) {
	id, ok := parseKey(string(line[:uidAt-1]))
	if uid, err := strconv.ParseUint(string(line[uidAt:stampAt-1]), 10, 16); ok && err == nil && uid > 0 {
		l.records[id] = record{index: l.count, uid: int32(uid)}
		l.taken[uid] = true
	}
	l.count++
}

// nextUID is the lowest free uid or, once the range has run out, each of them in turn.
func (l *ledger) nextUID() int32 {
	for l.lowest <= l.uidMax && l.taken[l.lowest] {
		l.lowest++
	}
	if l.lowest <= l.uidMax {
		return int32(l.lowest)
	}
	return int32(l.uidMin + int(l.count)%(l.uidMax-l.uidMin+1))
}

// lastUse says when the workspace was last used, and whether by this process.
func (l *ledger) lastUse(r record) (when time.Time, ours bool, err error) {
	var stamp [stampSize]byte
	if _, err := unix.Pread(l.fd, stamp[:], r.offset(stampAt)); err != nil {
		return time.Time{}, false, fmt.Errorf("read %s: %w", l.file.Name(), err)
	}
	digits, token, _ := bytes.Cut(stamp[:], []byte(" "))
	millis, _ := strconv.ParseInt(string(digits), 10, 64) // a damaged stamp reads as no use yet
	return time.UnixMilli(millis), string(token) == l.token, nil
}

// stamp records a use, and reports whether the one before it was this process's too.
func (l *ledger) stamp(r record) (ours bool) {
	last, ours, _ := l.lastUse(r)
	if now := time.Now(); !ours || now.Sub(last).Abs() > 100*time.Millisecond {
		// A disk too full for this must not keep anyone from deleting files.
		_, _ = unix.Pwrite(l.fd, fmt.Appendf(nil, "%0*d %s", timeDigits, now.UnixMilli(), l.token), r.offset(stampAt))
	}
	return ours
}

func (l *ledger) lock(command int, kind int16, offset int64) error {
	for {
		err := unix.FcntlFlock(uintptr(l.fd), command, &unix.Flock_t{Type: kind, Start: offset, Len: 1})
		if !errors.Is(err, unix.EINTR) {
			return err
		}
	}
}

// tryLock takes a byte for this process alone, unless another has it.
func (l *ledger) tryLock(offset int64) (bool, error) {
	err := l.lock(unix.F_OFD_SETLK, unix.F_WRLCK, offset)
	if errors.Is(err, unix.EAGAIN) {
		return false, nil
	}
	return err == nil, err
}

// unlock cannot fail: no two locks are adjacent, so the kernel never has to split one.
func (l *ledger) unlock(offset int64) { _ = l.lock(unix.F_OFD_SETLK, unix.F_UNLCK, offset) }

func syncPath(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(file.Sync(), file.Close())
}

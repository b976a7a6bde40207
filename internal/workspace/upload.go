package workspace

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path"

	"golang.org/x/sys/unix"

	"github.com/sandboxd/sandboxd/internal/fstree"
)

const (
	// stride is how much is written between two looks at the disk's free space, and two starts of write-back.
	stride    = 4 << 20
	blockSize = 4096
	fileMode  = 0o644
)

// Upload gathers files out of any sandbox's reach, and puts them in place only once all have arrived.
// Discard must be called in the end.
type Upload struct {
	store *Store
	ws    *Workspace // nil for a one-off sandbox
	files []stagedFile
	names map[string]bool
	claim
}

type stagedFile struct{ name, temp string }

// NewUpload begins an upload to the workspace, to be ended by Commit.
func (w *Workspace) NewUpload() *Upload { return &Upload{store: w.store, ws: w} }

// NewUpload begins an upload for a one-off sandbox, to be ended by CopyTo.
func (s *Store) NewUpload() *Upload { return &Upload{store: s} }

// Put uploads one file.
func (w *Workspace) Put(unsafeName string, content io.Reader) (size int64, err error) {
	upload := w.NewUpload()
	defer upload.Discard()
	if size, err = upload.Add(unsafeName, content); err != nil {
		return 0, err
	}
	return size, upload.Commit()
}

// Add reads one file to its end. It fails with ErrQuota as soon as the quota or the disk's reserve would be passed.
func (u *Upload) Add(unsafeName string, content io.Reader) (size int64, err error) {
	name, err := Clean(unsafeName)
	if err != nil {
		return 0, err
	}
	if u.names[name] {
		return 0, badPath(name, "is given to two files of this request")
	}
	if err := u.checkTarget(name); err != nil {
		return 0, err
	}
	file, err := os.CreateTemp(u.store.options.Run, "upload-")
	if err != nil {
		return 0, writeError(name, err)
	}
	defer func() { err = errors.Join(err, file.Close()) }()
	if u.names == nil {
		u.names = map[string]bool{}
	}
	u.names[name] = true
	u.files = append(u.files, stagedFile{name: name, temp: file.Name()})
	if size, err = u.receive(file, content); errors.Is(err, unix.ENOSPC) {
		err = writeError(name, err)
	}
	return size, err
}

// checkTarget refuses early what Commit would, and credits the file to be replaced.
func (u *Upload) checkTarget(name string) error {
	if u.ws == nil {
		return nil
	}
	fd, err := u.ws.Home.open(name, unix.O_PATH|unix.O_NOFOLLOW)
	if errors.Is(err, unix.ENOENT) {
		return nil
	}
	if err != nil {
		return writeError(name, err)
	}
	defer closeFD(fd)
	var stat unix.Stat_t
	if err := unix.Fstat(fd, &stat); err != nil {
		return err
	}
	if isDir(&stat) {
		return writeError(name, unix.EISDIR)
	}
	if stat.Nlink == 1 {
		u.credit += fstree.Charge(&stat)
	}
	return nil
}

func (u *Upload) receive(file *os.File, content io.Reader) (size int64, err error) {
	spool := startSpool(file, u.ws != nil)
	defer func() { err = errors.Join(err, spool.finish()) }()
	for charge, ended := int64(fstree.InodeCharge), false; !ended; charge = 0 {
		var n int
		if n, ended, err = fill(spool.buffer(), content); err != nil {
			return 0, err
		}
		if err := u.hold(charge + int64((n+blockSize-1)/blockSize*blockSize)); err != nil {
			return 0, err
		}
		if size%stride == 0 {
			if err := u.checkReserve(spool.fd); err != nil {
				return 0, err
			}
		}
		if size += int64(n); !spool.submit(n) {
			break
		}
	}
	return size, nil
}

// fill is io.ReadFull, except that it tells the end of the content from a reader's own io.ErrUnexpectedEOF.
func fill(buffer []byte, content io.Reader) (n int, ended bool, err error) {
	for n < len(buffer) && err == nil {
		var more int
		more, err = content.Read(buffer[n:])
		n += more
	}
	if err == io.EOF { //nolint:errorlint // a wrapped one is a cut stream
		return n, true, nil
	}
	return n, false, err
}

// hold counts bytes against the quota, where concurrent uploads see them.
func (u *Upload) hold(bytes int64) error {
	w := u.ws
	if w == nil {
		return nil
	}
	u.held += bytes
	w.meter.update(func() { w.meter.staged += bytes })
	return w.admit(&u.claim, func() error {
		if !w.tryTurn() {
			return nil // a running command needs its /tmp
		}
		defer w.yieldTurn()
		return w.emptyTmp()
	})
}

func (u *Upload) checkReserve(fd int) error {
	free, err := freeSpace(fd)
	if err == nil && free.bytes-stride < u.store.options.Reserve {
		return fmt.Errorf("%w: the server's disk is down to its reserve (disk_reserve)", ErrQuota)
	}
	return err
}

// Commit puts the files in place, each in one step and over any older one. When it returns nil they are on disk.
func (u *Upload) Commit() error {
	if len(u.files) == 0 {
		return nil
	}
	w := u.ws
	for _, file := range u.files {
		if err := w.seal(file.temp); err != nil {
			return writeError(file.name, err)
		}
	}
	parents, err := u.land()
	if err != nil {
		return err
	}
	for parent := range parents {
		if err := w.syncUp(parent); err != nil {
			return writeError(parent, err)
		}
	}
	return nil
}

// land renames the files into the workspace, and gives the directories that it changed.
func (u *Upload) land() (parents map[string]bool, err error) {
	w := u.ws
	w.landing.Lock()
	defer w.landing.Unlock()
	lock := w.record.offset(landLock)
	if err := w.store.ledger.lock(unix.F_OFD_SETLKW, unix.F_WRLCK, lock); err != nil {
		return nil, err
	}
	defer w.store.ledger.unlock(lock)
	if err := u.recheck(); err != nil {
		return nil, err
	}
	w.meter.judging.RLock()
	defer w.meter.judging.RUnlock()
	defer w.stamp()
	defer u.settle(true)
	for parents = map[string]bool{}; len(u.files) > 0; u.files = u.files[1:] {
		file := u.files[0]
		if err := w.place(file); err != nil {
			return nil, writeError(file.name, err)
		}
		parents[path.Dir(file.name)] = true
	}
	return parents, nil
}

// recheck meets the quota as it is now: another process's upload may have landed, and a file to be replaced may have gone.
func (u *Upload) recheck() error {
	u.ws.stamp()
	u.credit = 0
	for _, file := range u.files {
		if err := u.checkTarget(file.name); err != nil {
			return err
		}
	}
	return u.hold(0)
}

func (w *Workspace) seal(temp string) error {
	fd, err := unix.Open(temp, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer closeFD(fd)
	if err := w.Home.own(fd, fileMode); err != nil {
		return err
	}
	return unix.Fsync(fd)
}

func (w *Workspace) place(file stagedFile) error {
	parent, err := w.Home.open(path.Dir(file.name), dirFlags)
	if errors.Is(err, unix.ENOENT) {
		w.durable.Store(false)
		w.meter.doubt()
		parent, err = w.Home.mkdirAll(path.Dir(file.name))
	}
	if err != nil {
		return err
	}
	defer closeFD(parent)
	return unix.Renameat(unix.AT_FDCWD, file.temp, parent, path.Base(file.name))
}

// syncUp makes a directory's entries durable, and those of the directories above it if they may be new.
func (w *Workspace) syncUp(name string) error {
	durable := w.durable.Load()
	for ; ; name = path.Dir(name) {
		fd, err := w.Home.open(name, dirFlags)
		if err != nil {
			return err
		}
		if err := errors.Join(unix.Fsync(fd), unix.Close(fd)); err != nil || durable {
			return err
		}
		if name == "." {
			break
		}
	}
	err := syncPath(w.store.options.Dir)
	w.durable.Store(err == nil)
	return err
}

// CopyTo copies the files into a one-off sandbox's directory.
func (u *Upload) CopyTo(dir *Dir) error {
	for _, staged := range u.files {
		file, err := os.Open(staged.temp)
		if err != nil {
			return err
		}
		if err := errors.Join(dir.writeFile(staged.name, file, fileMode), file.Close()); err != nil {
			return err
		}
	}
	return nil
}

// Discard drops what was not committed.
func (u *Upload) Discard() {
	for _, file := range u.files {
		_ = os.Remove(file.temp) // what stays goes with the run directory
	}
	u.files = nil
	u.settle(false)
}

func (u *Upload) settle(kept bool) {
	if u.held == 0 {
		return
	}
	m := &u.ws.meter
	m.update(func() {
		if m.staged -= u.held; kept {
			m.added += u.held
		}
	})
	u.held = 0
}

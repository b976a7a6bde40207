package workspace

import (
	"errors"
	"os"
	"sync"

	"golang.org/x/sys/unix"
)

const (
	chunkSize = 512 << 10
	// Past directFrom a file bypasses the page cache: it must reach the disk anyway, and filling the cache
	// would double the time that takes and push out the images' pages.
	directFrom = 32 << 20
)

type chunk [chunkSize]byte

var chunks = sync.Pool{New: func() any { return new(chunk) }}

// spool writes one chunk of a file while the next one arrives.
type spool struct {
	file *os.File
	fd   int
	// eager has the disk work all along, so that the final fsync is short.
	eager bool

	filling, writing *chunk
	queue            chan []byte
	stopped          chan struct{}
	err              error
}

func startSpool(file *os.File, eager bool) *spool {
	s := &spool{
		file: file, fd: int(file.Fd()), eager: eager, filling: chunks.Get().(*chunk), writing: chunks.Get().(*chunk),
		queue: make(chan []byte), stopped: make(chan struct{}),
	}
	go s.write()
	return s
}

// buffer is where the next chunk goes.
func (s *spool) buffer() []byte { return s.filling[:] }

// submit passes on the first n bytes of the buffer, unless a write has failed.
func (s *spool) submit(n int) bool {
	select {
	case s.queue <- s.filling[:n]:
		s.filling, s.writing = s.writing, s.filling
		return true
	case <-s.stopped:
		return false
	}
}

func (s *spool) write() {
	defer close(s.stopped)
	var size int64
	for data := range s.queue {
		if s.eager && size == directFrom {
			s.setDirect(true)
		}
		if s.err = s.writeChunk(data); s.err != nil {
			return
		}
		if size += int64(len(data)); s.eager && (len(data) < chunkSize || size%stride == 0) {
			_ = unix.SyncFileRange(s.fd, 0, 0, unix.SYNC_FILE_RANGE_WRITE) // the fsync reports any failure
		}
	}
}

func (s *spool) writeChunk(data []byte) error {
	n, err := s.file.Write(data)
	if errors.Is(err, unix.EINVAL) {
		// Direct writes must be aligned, which the last one seldom is.
		s.setDirect(false)
		_, err = s.file.Write(data[n:])
	}
	return err
}

// setDirect has no effect on a file system without direct writes.
func (s *spool) setDirect(on bool) {
	flags := 0
	if on {
		flags = unix.O_DIRECT
	}
	_, _ = unix.FcntlInt(uintptr(s.fd), unix.F_SETFL, flags)
}

// finish waits for the last write.
func (s *spool) finish() error {
	close(s.queue)
	<-s.stopped
	chunks.Put(s.filling)
	chunks.Put(s.writing)
	return s.err
}

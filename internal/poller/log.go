package poller

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/sandboxd/sandboxd/internal/protocol"
)

const (
	minLogBytes = 1 << 10
	// maxLogBytes bounds our memory, whatever a platform allows.
	maxLogBytes = 64 << 20
	maxTail     = 256 << 10
	noticeRoom  = 64
)

// taskLog is a task's output on its way to the platform. A write never waits, so a slow platform does
// not slow the code. The start of the output is sent as it comes. If there is too much, its end is held
// back and sent last, and the middle is dropped.
type taskLog struct {
	tailSize int
	written  chan struct{}
	closed   chan struct{}

	mu      sync.Mutex
	unsent  []byte
	room    int // for output that is sent as it comes
	tail    []byte
	dropped int64
}

func newTaskLog(limit int64) *taskLog {
	size := int(min(limit, maxLogBytes))
	tailSize := min(size/4, maxTail)
	return &taskLog{tailSize: tailSize, room: size - tailSize - noticeRoom, written: make(chan struct{}, 1), closed: make(chan struct{})}
}

func (l *taskLog) Write(p []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	live := min(len(p), l.room)
	l.room -= live
	l.unsent = append(l.unsent, p[:live]...)
	l.tail = append(l.tail, p[live:]...)
	if len(l.tail) > 2*l.tailSize { // not at every write, or each would move the whole tail
		l.trimTail(l.tailSize)
	}
	if live > 0 {
		select {
		case l.written <- struct{}{}:
		default:
		}
	}
	return len(p), nil
}

func (l *taskLog) trimTail(size int) {
	extra := len(l.tail) - size
	l.dropped += int64(extra)
	l.tail = append(l.tail[:0], l.tail[extra:]...)
}

// close releases the end of the output. Nothing is written afterwards.
func (l *taskLog) close() {
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.dropped > 0 || len(l.tail) > l.tailSize+noticeRoom {
		l.trimTail(l.tailSize)
		l.unsent = fmt.Appendf(l.unsent, "\n…(%d bytes truncated)…\n", l.dropped)
	}
	l.unsent = append(l.unsent, l.tail...)
	close(l.closed)
}

func (l *taskLog) take() []byte {
	l.mu.Lock()
	defer l.mu.Unlock()
	unsent := l.unsent
	l.unsent = nil
	return unsent
}

// ship sends the log until it is closed and all is sent.
func (l *taskLog) ship(ctx context.Context, send func(ctx context.Context, offset int64, data []byte) error) error {
	var offset int64
	for open := true; open; {
		open = l.await()
		for unsent := l.take(); len(unsent) > 0; {
			size := min(len(unsent), protocol.MaxLogChunk)
			if err := send(ctx, offset, unsent[:size]); err != nil {
				return err
			}
			offset, unsent = offset+int64(size), unsent[size:]
		}
	}
	return nil
}

// await waits for output to gather, and reports whether the log is still open.
func (l *taskLog) await() bool {
	select {
	case <-l.written:
	case <-l.closed:
		return false
	}
	select {
	case <-time.After(quiet):
		return true
	case <-l.closed:
		return false
	}
}

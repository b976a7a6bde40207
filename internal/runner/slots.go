package runner

import (
	"context"
	"sync/atomic"
	"time"
)

// queuePerSlot bounds the jobs that wait.
const queuePerSlot = 64

// retakeWait is how long a job that lent its slot out waits to have one again.
const retakeWait = 30 * time.Second

// slots bounds the jobs that run at once. Those that wait are served in order.
type slots struct {
	taken   chan struct{}
	waiting atomic.Int64
}

func newSlots(count int) *slots { return &slots{taken: make(chan struct{}, count)} }

func (s *slots) take(ctx context.Context, patience time.Duration) error {
	select {
	case s.taken <- struct{}{}:
		return nil
	default:
	}
	defer s.waiting.Add(-1)
	if !s.joinQueue() || patience <= 0 {
		return ErrBusy
	}
	return s.await(ctx, patience)
}

// await is for one that has joined the queue.
func (s *slots) await(ctx context.Context, patience time.Duration) error {
	select {
	case s.taken <- struct{}{}:
		return nil
	case <-time.After(patience):
		return ErrBusy
	case <-ctx.Done():
		return ctx.Err()
	}
}

// joinQueue counts one more that waits, and reports whether there is room for it.
func (s *slots) joinQueue() bool { return s.waiting.Add(1) <= int64(cap(s.taken))*queuePerSlot }

func (t *task) leaveSlot() {
	if t.hasSlot {
		t.hasSlot = false
		<-t.runner.slots.taken
	}
}

// share gets an image or a layer. If another job is at that already, this one lends its slot out while it waits,
// or a few requests for the same new packages would keep all other work from starting.
func (t *task) share(ctx context.Context, key string, get func() error) error {
	r := t.runner
	if _, begun := r.fetching.LoadOrStore(key, true); !begun {
		defer r.fetching.Delete(key)
		return get()
	}
	defer r.slots.waiting.Add(-1)
	if !r.slots.joinQueue() || !t.hasSlot {
		return get()
	}
	t.leaveSlot()
	if err := get(); err != nil {
		return err
	}
	err := r.slots.await(ctx, retakeWait)
	t.hasSlot = err == nil
	return err
}

func (s *slots) active() int { return len(s.taken) }

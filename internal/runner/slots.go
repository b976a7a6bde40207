package runner

import (
	"context"
	"sync/atomic"
	"time"
)

// queuePerSlot bounds the jobs that wait.
const queuePerSlot = 64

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
	if s.waiting.Add(1) > int64(cap(s.taken))*queuePerSlot || patience <= 0 {
		return ErrBusy
	}
	select {
	case s.taken <- struct{}{}:
		return nil
	case <-time.After(patience):
		return ErrBusy
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (s *slots) give() { <-s.taken }

func (s *slots) active() int { return len(s.taken) }

package imagefs

import (
	"context"
	"sync"
)

// flights lets concurrent callers share one pull or build. Unlike with singleflight, the work ends
// when its last caller leaves, and each caller gets a reference of its own to the result.
type flights struct {
	mu     sync.Mutex
	active map[label]*flight
}

type flight struct {
	cancel  context.CancelFunc
	waiters int // guarded by flights.mu
	done    chan struct{}
	tree    *tree // the flight's own reference, released by the last waiter
	made    bool
	err     error
}

// maker returns a held tree, and whether it had to be made.
type maker func(context.Context) (t *tree, made bool, err error)

func (fs *flights) do(ctx context.Context, l label, work maker) (*tree, bool, error) {
	f := fs.join(ctx, l, work)
	defer fs.leave(l, f)
	select {
	case <-ctx.Done():
		return nil, false, context.Cause(ctx)
	case <-f.done:
		if f.err == nil {
			f.tree.Hold()
		}
		return f.tree, f.made, f.err
	}
}

func (fs *flights) join(ctx context.Context, l label, work maker) *flight {
	fs.mu.Lock()
	defer fs.mu.Unlock()
	f := fs.active[l]
	if f == nil {
		ctx, cancel := context.WithCancel(context.WithoutCancel(ctx))
		f = &flight{cancel: cancel, done: make(chan struct{})}
		fs.active[l] = f
		go func() {
			f.tree, f.made, f.err = work(ctx)
			fs.mu.Lock()
			fs.forget(l, f)
			fs.mu.Unlock()
			close(f.done)
		}()
	}
	f.waiters++
	return f
}

// leave has the last waiter stop the work and see it out, so that a process can exit afterwards.
func (fs *flights) leave(l label, f *flight) {
	fs.mu.Lock()
	f.waiters--
	last := f.waiters == 0
	if last {
		fs.forget(l, f)
	}
	fs.mu.Unlock()
	if !last {
		return
	}
	f.cancel()
	<-f.done
	if f.err == nil {
		f.tree.Release()
	}
}

func (fs *flights) forget(l label, f *flight) {
	if fs.active[l] == f {
		delete(fs.active, l)
	}
}

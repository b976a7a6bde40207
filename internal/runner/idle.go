package runner

import (
	"sync"
	"time"
)

// idleLook is how often a sandbox that should be waiting is looked at.
const idleLook = 250 * time.Millisecond

// watchIdle calls end if a waiting interpreter uses more than budget, or too much disk, before stop is called.
// It may not be waiting at all: an image or a package can bring its own start-up code, and a timer can wake a stopped process.
func (b *box) watchIdle(budget time.Duration, end func(why string)) (stop func()) {
	var mu sync.Mutex
	var timer *time.Timer
	stopped, first := false, b.CPU()
	last, ran := first, time.Time{}
	look := func() (why string) {
		mu.Lock()
		defer mu.Unlock()
		if stopped {
			return ""
		}
		wait, now := idleLook, b.CPU()
		if now-first > budget {
			return "it kept running while it was idle"
		}
		if now-last > time.Millisecond { // less is the agent's runtime
			last, ran = now, time.Now()
		}
		if ran.After(b.disk.walkStart) || b.disk.walk != nil {
			var verdict ending
			if wait, verdict = b.disk.look(); verdict.reason != "" {
				return verdict.message
			}
		}
		timer.Reset(wait)
		return ""
	}
	mu.Lock()
	defer mu.Unlock()
	timer = time.AfterFunc(idleLook, func() {
		if why := look(); why != "" {
			end(why)
		}
	})
	return func() {
		mu.Lock()
		defer mu.Unlock()
		stopped = true
		timer.Stop()
	}
}

package hub

import (
	"sync"
	"time"
)

// contact knows for how long this hub has reached its store without a break. During an outage no
// poller can renew, so afterwards each gets a whole lease to come back with its result.
type contact struct {
	lease time.Duration

	mu          sync.Mutex
	since, last time.Time
}

func newContact(lease time.Duration) *contact {
	now := time.Now()
	return &contact{lease: lease, since: now, last: now}
}

// A poller renews with two thirds of its lease left, so a break of a third costs it nothing.
func (c *contact) longestBreak() time.Duration { return c.lease / 3 }

func (c *contact) probeEvery() time.Duration { return c.lease / 12 }

func (c *contact) made(now time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if now.Sub(c.last) > c.longestBreak() {
		c.since = now
	}
	c.last = now
}

// broken notes a write that failed. A full store still answers the probe, but records no renewal.
func (c *contact) broken(now time.Time) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.since = now
}

// steady reports whether a lease that has run out is its poller's fault.
func (c *contact) steady(now time.Time) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return now.Sub(c.last) <= c.longestBreak() && now.Sub(c.since) >= c.lease
}

package runner

import (
	"maps"
	"sync"
	"time"
)

// Stats counts what a Runner has done.
type Stats struct {
	// Active is the number of jobs that hold a slot.
	Active                 int
	PoolHits, PoolMisses   uint64
	LayerHits, LayerMisses uint64
	AheadHits, AheadMisses uint64
	Ended                  map[Reason]uint64
	// Stages has the keys queue, image, install, sandbox, compile and run.
	Stages map[string]StageTime
}

// StageTime is the time that jobs spent in one stage.
type StageTime struct {
	Count uint64
	Total time.Duration
}

type stats struct {
	mu sync.Mutex
	Stats
}

func (s *stats) update(change func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.Ended == nil {
		s.Ended, s.Stages = map[Reason]uint64{}, map[string]StageTime{}
	}
	change()
}

func (s *stats) count(counter *uint64) { s.update(func() { *counter++ }) }

func (s *stats) ended(reason Reason) { s.update(func() { s.Ended[reason]++ }) }

func (s *stats) spent(stage string, since time.Time) {
	s.update(func() {
		s.Stages[stage] = StageTime{s.Stages[stage].Count + 1, s.Stages[stage].Total + time.Since(since)}
	})
}

// Stats returns the counts so far.
func (r *Runner) Stats() (now Stats) {
	r.stats.update(func() {
		now = r.stats.Stats
		now.Ended, now.Stages = maps.Clone(now.Ended), maps.Clone(now.Stages)
	})
	now.Active = r.slots.active()
	return now
}

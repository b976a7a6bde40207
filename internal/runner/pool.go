package runner

import (
	"container/list"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandboxd/sandboxd/internal/container"
)

const (
	// idleCost is generous for what an idle sandbox holds that the kernel cannot reclaim.
	idleCost = 3 << 20
	// idleFiles is how many of our descriptors it holds.
	idleFiles = 9
	// maxWaiting bounds the one-offs that wait, of all kinds together, and likewise the identities' interpreters.
	maxWaiting = 32
	// interpreterCost is how many idle sandboxes a waiting interpreter is worth, in memory and in pids.
	interpreterCost = 8
	// maxDying bounds the sandboxes that are destroyed after their reply.
	maxDying = 16
	// startBudget is the CPU time that an interpreter may use before its job comes.
	startBudget = 3 * time.Second
	// quietWait is how long a refill waits for running jobs to end, so as not to take their CPU.
	quietWait = 20 * time.Millisecond
)

// pool holds the idle sandboxes: identities' resident ones, and one-offs that were started ahead.
type pool struct {
	runner *Runner
	dying  chan struct{}
	// These leave most of the memory, pids and descriptors to running jobs.
	maxResident, maxPrimed int

	mu    sync.Mutex
	kinds map[spec]*kind
	// Each list has the longest idle box at its front.
	residents, waiting list.List
	// primed are the idle resident sandboxes that have an interpreter started.
	primed map[*box]bool
}

// kind is the idle sandboxes of one spec. It is kept only while it has some, or some are on their way.
type kind struct {
	boxes []*box
	// wanted grows with each job that finds none, and starting counts the refills under way.
	wanted, starting int
}

func newPool(r *Runner) *pool {
	c := r.Config
	var files unix.Rlimit
	_ = unix.Getrlimit(unix.RLIMIT_NOFILE, &files) // fails only on a bad pointer
	room := min(int(c.TotalMemory/4/idleCost), c.TotalPids/4/container.AgentThreads, int(files.Cur/2/idleFiles))
	return &pool{
		runner: r, kinds: map[spec]*kind{}, primed: map[*box]bool{}, dying: make(chan struct{}, maxDying),
		maxResident: min(c.MaxResident, room), maxPrimed: min(maxWaiting, room/interpreterCost),
	}
}

// take returns a sandbox that no other caller's code has run in.
func (p *pool) take(s spec, root *root) (*box, error) {
	r := p.runner
	b := p.pop(s)
	for ; b != nil && !b.ready(); b = p.pop(s) {
		p.discard(b)
	}
	if s.workspace == nil && r.Serving {
		p.refill(s, root, b == nil)
	}
	if b != nil {
		r.stats.count(&r.stats.PoolHits)
		return b, nil
	}
	r.stats.count(&r.stats.PoolMisses)
	b, err := r.startBox(s, root)
	if err == nil && s.workspace != nil {
		b.detach = s.workspace.Attach(func() { p.evict(b, true) })
	}
	return b, err
}

// ready reports whether a sandbox that was idle can take a job.
func (b *box) ready() bool {
	b.priming.Lock()
	defer b.priming.Unlock()
	return b.Alive()
}

func (p *pool) pop(s spec) *box {
	p.mu.Lock()
	defer p.mu.Unlock()
	k := p.kinds[s]
	if k == nil || len(k.boxes) == 0 {
		return nil
	}
	b := k.boxes[0]
	p.remove(b)
	if s.workspace != nil { // a one-off's kind is about to be refilled
		p.forget(s)
	}
	return b
}

// release ends a job's use of a sandbox.
func (p *pool) release(b *box) {
	if b.workspace == nil || !b.reusable() || b.code.Clear() != nil {
		p.discard(b)
		return
	}
	p.put(b)
	if b.ahead != nil {
		p.runner.background.Go(func() { p.prime(b) })
	}
}

// discard destroys a sandbox after the reply, unless too many are waiting for that.
func (p *pool) discard(b *box) {
	select {
	case p.dying <- struct{}{}:
		p.runner.background.Go(func() {
			p.awaitQuiet()
			b.destroy()
			<-p.dying
		})
	default:
		b.destroy()
	}
}

// awaitQuiet lets running jobs finish and send their replies, if they do so soon.
func (p *pool) awaitQuiet() {
	const step = time.Millisecond
	for waited, quiet := time.Duration(0), false; p.runner.Serving && waited < quietWait; waited += step {
		time.Sleep(step)
		wasQuiet := quiet
		if quiet = p.runner.slots.active() == 0; quiet && wasQuiet {
			return
		}
	}
}

// refill starts one-offs until as many wait as were lately needed.
func (p *pool) refill(s spec, root *root, missed bool) {
	r := p.runner
	p.mu.Lock()
	defer p.mu.Unlock()
	k := p.kind(s)
	// Once demand outruns the pool, jobs wait for starts anyway, and a pause would only leave cores idle.
	swamped := missed && k.wanted == r.Config.StartAhead
	if missed || k.wanted == 0 {
		k.wanted = min(k.wanted+1, r.Config.StartAhead)
	}
	for ; len(k.boxes)+k.starting < k.wanted && r.life.Err() == nil; k.starting++ {
		root.hold()
		r.background.Go(func() {
			defer root.release()
			if !swamped {
				p.awaitQuiet()
			}
			p.startAhead(s, root)
			p.mu.Lock()
			defer p.mu.Unlock()
			k.starting--
			p.forget(s)
		})
	}
	p.forget(s)
}

// startAhead reports no failure: the next job's own start will.
func (p *pool) startAhead(s spec, root *root) {
	b, err := p.runner.startBox(s, root)
	if err != nil {
		return
	}
	if s.ahead != nil && b.startInterpreter() != nil {
		b.destroy()
		return
	}
	p.put(b)
}

func (p *pool) put(b *box) {
	c := p.runner.Config
	order, limit := p.order(b), maxWaiting
	if b.workspace != nil {
		limit = p.maxResident
	}
	p.mu.Lock()
	k := p.kind(b.spec)
	k.boxes, b.idle = append(k.boxes, b), order.PushBack(b)
	if b.expiry == nil {
		b.expiry = time.AfterFunc(c.ResidentIdle, func() { p.evict(b, false) })
	}
	b.expiry.Reset(c.ResidentIdle)
	if b.waiting != nil {
		p.watch(b)
	}
	var oldest *box
	if order.Len() > limit {
		oldest = order.Front().Value.(*box)
		p.remove(oldest)
		p.forget(oldest.spec)
	}
	p.mu.Unlock()
	if oldest != nil {
		p.discard(oldest)
	}
}

// evict destroys an idle sandbox. With force it also waits for one that is already on its way out.
func (p *pool) evict(b *box, force bool) {
	p.mu.Lock()
	idle := b.idle != nil
	if idle {
		p.remove(b)
		p.forget(b.spec)
	}
	p.mu.Unlock()
	if idle || force {
		b.destroy()
	}
}

func (p *pool) close() { p.evictAll(true, func(*box) bool { return true }) }

// releaseCache destroys the idle sandboxes that hold what callers brought into the cache.
func (p *pool) releaseCache() {
	p.evictAll(false, func(b *box) bool { return b.root.guest || b.root.hasDeps })
}

func (p *pool) evictAll(force bool, wanted func(*box) bool) {
	p.mu.Lock()
	var all []*box
	for _, k := range p.kinds {
		all = append(all, k.boxes...)
	}
	p.mu.Unlock()
	var group sync.WaitGroup
	for _, b := range all {
		if wanted(b) {
			group.Go(func() { p.evict(b, force) })
		}
	}
	group.Wait()
}

// The rest is called with mu held.

func (p *pool) order(b *box) *list.List {
	if b.workspace != nil {
		return &p.residents
	}
	return &p.waiting
}

func (p *pool) kind(s spec) *kind {
	if p.kinds[s] == nil {
		p.kinds[s] = &kind{}
	}
	return p.kinds[s]
}

func (p *pool) watch(b *box) {
	b.unwatch = b.watchIdle(startBudget, func(string) { p.evict(b, false) })
}

func (p *pool) remove(b *box) {
	delete(p.primed, b)
	k := p.kinds[b.spec]
	k.boxes = slices.DeleteFunc(k.boxes, func(other *box) bool { return other == b })
	p.order(b).Remove(b.idle)
	b.idle = nil
	b.expiry.Stop()
	b.unwatch()
}

func (p *pool) forget(s spec) {
	if k := p.kinds[s]; k != nil && len(k.boxes)+k.starting == 0 {
		delete(p.kinds, s)
	}
}

package runner

import (
	"io"
	"sync"
)

const (
	// maxLogBytes is what a result keeps of a build's output, and maxLiveBytes what is passed on as it happens.
	maxLogBytes  = 64 << 10
	maxLiveBytes = 1 << 20
)

// journals holds the output of the builds that somebody waits for.
type journals struct {
	mu    sync.Mutex
	byKey map[string]*journal
}

// journal lets every caller follow a shared build at its own pace: none can hold the build up.
type journal struct {
	users int // guarded by journals.mu

	mu    sync.Mutex
	grown sync.Cond
	live  []byte
	log   capture
}

func (js *journals) join(key string) *journal {
	js.mu.Lock()
	defer js.mu.Unlock()
	if js.byKey == nil {
		js.byKey = map[string]*journal{}
	}
	j := js.byKey[key]
	if j == nil {
		j = &journal{log: capture{limit: maxLogBytes}}
		j.grown.L, js.byKey[key] = &j.mu, j
	}
	j.users++
	return j
}

// leave returns the log so far.
func (js *journals) leave(key string) string {
	js.mu.Lock()
	j := js.byKey[key]
	if j.users--; j.users == 0 {
		delete(js.byKey, key)
	}
	js.mu.Unlock()
	j.mu.Lock()
	defer j.mu.Unlock()
	log, _ := j.log.text()
	return log
}

func (j *journal) Write(p []byte) (int, error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.live = append(j.live, p[:min(len(p), maxLiveBytes-len(j.live))]...)
	j.grown.Broadcast()
	return j.log.Write(p)
}

// follow copies the journal to w, from its start. Stop returns when all that is there has been written.
func (j *journal) follow(w io.Writer) (stop func()) {
	if w == nil {
		return func() {}
	}
	var follower sync.WaitGroup
	stopped := false
	follower.Go(func() {
		for sent, last := 0, false; !last; {
			j.mu.Lock()
			for sent == len(j.live) && !stopped {
				j.grown.Wait()
			}
			news := j.live[sent:]
			sent, last = len(j.live), stopped
			j.mu.Unlock()
			say(w, string(news))
		}
	})
	return func() {
		j.mu.Lock()
		stopped = true
		j.grown.Broadcast()
		j.mu.Unlock()
		follower.Wait()
	}
}

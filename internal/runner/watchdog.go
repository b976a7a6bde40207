package runner

import (
	"context"
	"fmt"
	"runtime"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandboxd/sandboxd/internal/container"
)

const (
	// firstLook spares short commands every check.
	firstLook = 5 * time.Millisecond
	// grace is how long an interrupted REPL has to answer.
	grace = 2 * time.Second
)

// watchdog enforces from outside the limits that the kernel has no knob for: time, CPU time and disk.
type watchdog struct {
	box      *box
	process  *container.Process
	stage    stage
	deadline time.Time
	unhook   func() bool

	mu           sync.Mutex
	timer        *time.Timer
	verdict      ending
	killed, done bool
}

func startWatchdog(ctx context.Context, b *box, p *container.Process, s stage) *watchdog {
	w := &watchdog{box: b, process: p, stage: s, deadline: time.Now().Add(s.timeout)}
	w.mu.Lock()
	defer w.mu.Unlock()
	w.timer = time.AfterFunc(min(firstLook, s.timeout), func() { w.locked(w.look) })
	if b.role == forREPL { // what it writes piles up over calls, however short
		b.disk.resume()
		w.look()
	} else {
		b.disk = diskWatch{box: b}
	}
	w.unhook = context.AfterFunc(ctx, func() { w.locked(func() { w.end(ending{Signaled, "the job was canceled"}) }) })
	return w
}

func (w *watchdog) locked(do func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if !w.done && !w.killed {
		do()
	}
}

func (w *watchdog) look() {
	wait, verdict := w.box.disk.look()
	left := time.Until(w.deadline)
	switch {
	case verdict.reason != "":
		w.verdict = verdict
		w.kill()
	case left <= 0 && w.verdict.reason != "":
		w.kill()
	case left <= 0:
		w.end(ending{TimedOut, fmt.Sprintf("the time limit of %v was reached (timeout)", w.stage.timeout)})
	case w.stage.cpuTime > 0:
		cpuLeft := w.stage.cpuTime - w.process.CPU()
		if wait = min(wait, cpuLeft/time.Duration(runtime.NumCPU())); cpuLeft <= 0 {
			w.end(outOfCPUTime(w.stage.cpuTime))
		}
	}
	w.timer.Reset(max(min(wait, time.Until(w.deadline)), time.Millisecond))
}

// end kills the sandbox. A REPL is interrupted first, so that it may keep its state.
func (w *watchdog) end(verdict ending) {
	if w.verdict.reason != "" {
		return
	}
	w.verdict = verdict
	if w.box.role != forREPL {
		w.kill()
		return
	}
	w.deadline = time.Now().Add(grace)
	w.process.Signal(unix.SIGINT, false)
}

func (w *watchdog) kill() {
	w.killed = true
	w.box.Kill()
}

// stop returns why the watchdog ended the command, if it did, and whether that took the sandbox.
func (w *watchdog) stop() (verdict ending, killed bool) {
	w.unhook()
	w.mu.Lock()
	defer w.mu.Unlock()
	w.done = true
	w.timer.Stop()
	return w.verdict, w.killed
}

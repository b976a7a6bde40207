package faults

import (
	"context"
	"errors"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandboxd/sandboxd/internal/sandboxtest"
)

// interrupt has a fault come at random moments of fresh work, which must then succeed when it is done again.
// A moment that turns out to be after the work's end is tried again earlier.
func (r *rig) interrupt(next func(int) work, fault func(round int, leave func(), done <-chan error) error) {
	r.t.Helper()
	do, start := next(0), time.Now()
	must(r.t, do(r.t.Context()))
	span := time.Since(start)
	for n, round := 1, 0; round < *rounds; n++ {
		do := next(n)
		ctx, leave := context.WithCancel(r.t.Context())
		moment, done := r.moment(span, round), background(func() error { return do(ctx) })
		time.Sleep(moment)
		if err := fault(round, leave, done); errors.Is(err, errCut) {
			r.t.Logf("seed %d: cut at %v of about %v", *seed, moment, span)
			round++
		} else {
			must(r.t, err)
			span = span * 2 / 3
		}
		leave()
		must(r.t, do(r.t.Context()))
	}
}

func TestKilledServer(t *testing.T) {
	for _, load := range workloads {
		t.Run(load.name, func(t *testing.T) {
			r := newRig(t, "")
			next := load.prepare(r)
			r.start().interrupt(next, func(round int, _ func(), done <-chan error) error {
				r.kill([]string{"launcher", "supervisor"}[round%2])
				err := <-done
				r.start() // which waits for the last server's leftovers to go
				return err
			})
			r.finish()
		})
	}
}

// killAgent kills the one agent that has a descendant of this name, or with no name, any agent.
// It reports whether there was one, and returns once that has ended.
func (r *rig) killAgent(above string) bool {
	for _, agent := range children(r.supervisor) {
		below := slices.ContainsFunc(descendants(agent.pid), func(p process) bool { return p.name == above })
		if agent.name == "sandboxd-agent" && (below || above == "") && unix.Kill(agent.pid, unix.SIGKILL) == nil {
			sandboxtest.WaitFor(r.t, "the agent to end", func() bool {
				threads := status(agent.pid, "Threads")
				return threads == "" || threads == "1" && status(agent.pid, "State") == "Z"
			})
			return true
		}
	}
	return false
}

func (r *rig) awaitAndKillAgent(above string) {
	sandboxtest.WaitFor(r.t, "an agent that runs "+above, func() bool { return r.killAgent(above) })
}

func TestKilledAgent(t *testing.T) {
	ctx, r := t.Context(), newRig(t, "start_ahead: 1")
	x := r.withIndex()
	r.start()

	t.Log("an idle one")
	for killed := false; !killed; killed = r.killAgent("") { // it may have been evicted first
		must(t, r.prints(ctx, "a", request{Command: "echo kept >/tmp/a"}, ""))
	}
	must(t, r.prints(ctx, "a", request{Command: "cat /tmp/a"}, "kept\n"))
	r.check()

	t.Log("a busy one")
	for _, identity := range []string{"a", ""} {
		done := background(func() error {
			return r.ends(ctx, identity, shell("setsid sleep 1000 & wait"), "sandbox_died", "first process")
		})
		r.awaitAndKillAgent("sleep")
		must(t, <-done)
		must(t, r.prints(ctx, identity, shell("echo next"), "next\n"))
	}
	r.check()

	t.Log("one that was started ahead")
	for killed := false; !killed; {
		must(t, r.prints(ctx, "", python("print(1)"), "1\n"))
		for end := time.Now().Add(10 * time.Second); !killed && time.Now().Before(end); time.Sleep(20 * time.Millisecond) {
			killed = r.killAgent("python3")
		}
	}
	must(t, r.prints(ctx, "", python("print(2)"), "2\n"))
	r.check()

	t.Log("an install's")
	path, wheel, job, want := x.add(1)
	stalled := stall(x.Registry, path, wheel)
	done := background(func() error { return r.ends(ctx, "", job, "install_failed", "first process") })
	<-stalled
	r.awaitAndKillAgent("python3")
	must(t, <-done)
	x.Intercept(nil)
	must(t, r.prints(ctx, "", job, want))
	r.finish()
}

func TestKilledAgentOfAREPL(t *testing.T) {
	ctx, r := t.Context(), newRig(t, "").withPython().start()
	call := func(code string) request { return request{Language: "python", REPL: "main", Code: code} }
	wantState := func(code, stdout string, fresh, lost bool) {
		t.Helper()
		got := r.Run("a", call(code))
		if got.REPL == nil || got.Stdout != stdout || got.REPL.Fresh != fresh || got.REPL.StateLost != lost {
			t.Fatalf("got %v, want stdout %q, fresh %v and state_lost %v", got, stdout, fresh, lost)
		}
	}
	const ask = "print('x' in globals()); x = 1"
	wantState(ask, "False\n", true, false)
	wantState(ask, "True\n", false, false)

	r.awaitAndKillAgent("python3")
	wantState(ask, "False\n", true, true)

	done := background(func() error {
		got, err := r.job(ctx, "a", call("import os; os.system('sleep 1000')"))
		if err == nil && (got.Reason != "sandbox_died" || !got.REPL.StateLost) {
			err = errors.New(got.String())
		}
		return err
	})
	r.awaitAndKillAgent("sleep")
	must(t, <-done)
	wantState(ask, "False\n", true, true)
	must(t, r.delete(ctx, "a", "/v1/repls/main"))
	r.finish()
}

package poller_test

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"path"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sandboxd/sandboxd/internal/config"
	"github.com/sandboxd/sandboxd/internal/hub"
	"github.com/sandboxd/sandboxd/internal/hub/hubtest"
	"github.com/sandboxd/sandboxd/internal/poller"
	"github.com/sandboxd/sandboxd/internal/protocol"
	"github.com/sandboxd/sandboxd/internal/runner"
	"github.com/sandboxd/sandboxd/internal/sandboxtest"
	"github.com/sandboxd/sandboxd/internal/workspace"
)

// These tests put faults between a poller and a real hub. test/poll runs real code.

type runFunc = func(context.Context, *runner.Job) (*runner.Result, error)

// fault may answer a poller's request in place of the hub. step is the last word of its path.
type fault func(step string, hub http.Handler, w http.ResponseWriter, r *http.Request) (answered bool)

func options(url string, run runFunc) poller.Options {
	cfg := config.Default()
	cfg.URL, cfg.Token, cfg.DefaultLanguage, cfg.Concurrency, cfg.ShutdownTimeout = url, hubtest.RunnerToken, "python", 1, time.Second
	return poller.Options{Config: cfg, Run: run, Probe: func(context.Context) error { return nil }, Log: slog.New(slog.DiscardHandler)}
}

// start runs a hub and a poller, and returns the hub's submitter.
func start(t *testing.T, lease time.Duration, between fault, run runFunc) hubtest.Client {
	return startWith(t, lease, between, func(url string) poller.Options { return options(url, run) })
}

func startWith(t *testing.T, lease time.Duration, between fault, optionsFor func(url string) poller.Options) hubtest.Client {
	handler, _ := hubtest.Open(t, t.TempDir(), func(o *hub.Options) { o.Lease = lease })
	direct := httptest.NewServer(handler)
	t.Cleanup(direct.Close)
	faulty := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if err := hubtest.CheckRequest(r); err != nil && r.Context().Err() == nil {
			t.Errorf("%s %s is not as the OpenAPI file has it: %v", r.Method, r.URL, err)
		}
		if !between(path.Base(r.URL.Path), handler, w, r) {
			handler.ServeHTTP(w, r)
		}
	}))
	t.Cleanup(faulty.Close)
	var polling sync.WaitGroup
	t.Cleanup(polling.Wait)
	polling.Go(func() {
		if err := poller.Poll(t.Context(), optionsFor(faulty.URL)); err != nil {
			t.Error(err)
		}
	})
	return hubtest.Client{T: t, URL: direct.URL, Token: hubtest.APIKey}
}

var anyTask = protocol.Submission{Task: protocol.Task{Command: "x"}}

// succeed prints a line and leaves one file.
func succeed(t *testing.T, job *runner.Job, content string) (*runner.Result, error) {
	fmt.Fprintln(job.Stdout, "ran")
	dir, err := workspace.OpenDir(t.TempDir(), -1, -1)
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	if err := dir.WriteFile("a", strings.NewReader(content), 0o644); err != nil {
		return nil, err
	}
	result := &runner.Result{Outcome: runner.Outcome{Reason: runner.Exited}}
	return result, job.Collect(dir, result)
}

func TestLostAnswersAndOutagesLoseNothing(t *testing.T) {
	t.Parallel()
	var mu sync.Mutex
	var steps []string
	tries := map[string]int{}
	var runs atomic.Int32
	content := strings.Repeat(rand.Text(), 50_000)
	submitter := start(t, time.Minute, func(step string, hub http.Handler, w http.ResponseWriter, r *http.Request) bool {
		mu.Lock()
		tries[step]++
		try := tries[step]
		steps = append(steps, step)
		mu.Unlock()
		switch {
		case try == 1:
			w.WriteHeader(http.StatusBadGateway)
		case try == 2 && step != "leases" && step != "renew":
			hub.ServeHTTP(httptest.NewRecorder(), r)
			panic(http.ErrAbortHandler)
		case try == 3 && step != "protocol":
			http.NotFound(w, r)
		default:
			return false
		}
		return true
	}, func(_ context.Context, job *runner.Job) (*runner.Result, error) {
		runs.Add(1)
		return succeed(t, job, content)
	})

	state := submitter.Final(submitter.Submit(anyTask))
	if state.Status != protocol.Success || runs.Load() != 1 || submitter.Log(state.ID) != "ran\n" {
		t.Fatalf("after %d runs: %+v, log %q", runs.Load(), state, submitter.Log(state.ID))
	}
	if !strings.Contains(submitter.Get("/v1/artifacts/"+state.ArtifactID), content) {
		t.Error("the artifact is damaged")
	}
	mu.Lock()
	defer mu.Unlock()
	if after := steps[slices.Index(steps, "finish"):]; slices.Contains(after, "log") || slices.Contains(after, "artifact") {
		t.Errorf("the status was not sent last: %v", steps)
	}
}

func TestLostLeaseKillsTheTask(t *testing.T) {
	t.Parallel()
	var cutOff atomic.Bool
	killed := make(chan struct{})
	submitter := start(t, 3*time.Second, func(_ string, _ http.Handler, w http.ResponseWriter, _ *http.Request) bool {
		if !cutOff.Load() {
			return false
		}
		w.WriteHeader(http.StatusServiceUnavailable)
		return true
	}, func(ctx context.Context, _ *runner.Job) (*runner.Result, error) {
		cutOff.Store(true)
		<-ctx.Done()
		close(killed)
		return nil, ctx.Err()
	})
	if state := submitter.Final(submitter.Submit(anyTask)); !strings.Contains(state.Error, "lease ran out") {
		t.Errorf("state = %+v", state)
	}
	cutOff.Store(false)
	select {
	case <-killed:
	case <-time.After(sandboxtest.Patience):
		t.Error("the task still runs")
	}
}

func TestLeaseIsRenewedDuringAnUploadAndNothingElseIsClaimed(t *testing.T) {
	t.Parallel()
	var renewals, claims atomic.Int32
	submitter := start(t, 6*time.Second, func(step string, _ http.Handler, _ http.ResponseWriter, r *http.Request) bool {
		switch step {
		case "leases":
			claims.Add(1)
		case "start":
			claims.Store(0)
		case "renew":
			renewals.Add(1)
		case "artifact":
			for renewals.Load() < 5 && r.Context().Err() == nil { // longer than the lease
				time.Sleep(10 * time.Millisecond)
			}
			if claims.Load() != 0 {
				t.Error("the poller asked for a task with no free slot")
			}
		}
		return false
	}, func(_ context.Context, job *runner.Job) (*runner.Result, error) { return succeed(t, job, "x") })
	if state := submitter.Final(submitter.Submit(anyTask)); state.ArtifactID == "" {
		t.Errorf("state = %+v", state)
	}
}

func TestRefusedStartRunsNoCode(t *testing.T) {
	t.Parallel()
	var runs, starts atomic.Int32
	submitter := start(t, 3*time.Second, func(step string, _ http.Handler, w http.ResponseWriter, _ *http.Request) bool {
		if step != "start" || starts.Add(1) > 1 {
			return false
		}
		w.WriteHeader(http.StatusGone)
		return true
	}, func(_ context.Context, job *runner.Job) (*runner.Result, error) {
		runs.Add(1)
		return succeed(t, job, "x")
	})
	if state := submitter.Final(submitter.Submit(anyTask)); state.Status != protocol.Success || runs.Load() != 1 {
		t.Errorf("after %d runs: %+v", runs.Load(), state)
	}
}

func TestAnotherKindOfServerIsNamedAndGetsNoToken(t *testing.T) {
	t.Parallel()
	for name, answer := range map[string]string{
		"no such route": "HTTP/1.0 404 Not Found\r\n\r\n",
		"a login":       "HTTP/1.0 401 Unauthorized\r\n\r\n",
		"a redirect":    "HTTP/1.0 302 Found\r\nLocation: /login\r\n\r\n",
		"a web page":    "HTTP/1.0 200 OK\r\n\r\n<html>",
		"other JSON":    "HTTP/1.0 200 OK\r\n\r\n{}",
		"version 2":     "HTTP/1.0 200 OK\r\n\r\n" + `{"protocol":"sandboxd-tasks","version":2}`,
		"not HTTP":      "INFO {\"server_id\":\"x\"}\r\n",
	} {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if r.Header.Get("Authorization") != "" {
				t.Errorf("%s: got the token", name)
			}
			conn, _, err := http.NewResponseController(w).Hijack()
			if err == nil {
				defer conn.Close()
				_, err = io.WriteString(conn, answer)
			}
			if err != nil {
				t.Error(err)
			}
		}))
		ctx, cancel := context.WithTimeout(t.Context(), sandboxtest.Patience)
		if err := poller.Poll(ctx, options(server.URL, nil)); err == nil || !strings.Contains(err.Error(), protocol.Page) {
			t.Errorf("%s: %v", name, err)
		}
		cancel()
		server.Close()
	}
}

// A renewal that is waiting learns of the task's end too, and its 410 can overtake the answer to the report.
func TestReportOutlivesTheLeaseThatItEnds(t *testing.T) {
	t.Parallel()
	renewing, reported := make(chan struct{}), make(chan struct{})
	heard := make(chan bool, 1)
	submitter := start(t, time.Minute, func(step string, hub http.Handler, w http.ResponseWriter, r *http.Request) bool {
		switch step {
		case "renew":
			close(renewing)
			<-reported
			w.WriteHeader(http.StatusGone)
		case "finish":
			hub.ServeHTTP(httptest.NewRecorder(), r)
			close(reported)
			select {
			case <-r.Context().Done():
				heard <- false
			case <-time.After(300 * time.Millisecond):
				heard <- true
			}
		default:
			return false
		}
		return true
	}, func(_ context.Context, job *runner.Job) (*runner.Result, error) {
		<-renewing
		return succeed(t, job, "x")
	})
	submitter.Submit(anyTask)
	if !<-heard {
		t.Error("the poller hung up on its own report")
	}
}

func TestBrokenHostLeavesTheQueueToOthers(t *testing.T) {
	t.Parallel()
	var mended atomic.Bool
	var probes atomic.Int32
	host := func(context.Context) error {
		if probes.Add(1); mended.Load() {
			return nil
		}
		return errors.New("the cgroup is gone")
	}
	noFault := func(string, http.Handler, http.ResponseWriter, *http.Request) bool { return false }
	submitter := startWith(t, time.Minute, noFault, func(url string) poller.Options {
		opts := options(url, func(ctx context.Context, job *runner.Job) (*runner.Result, error) {
			if err := host(ctx); err != nil {
				return nil, err
			}
			return succeed(t, job, "x")
		})
		opts.Probe = host
		return opts
	})
	if state := submitter.Final(submitter.Submit(anyTask)); state.Error != "Code did not run: the cgroup is gone" {
		t.Errorf("the first task: %+v", state)
	}
	id := submitter.Submit(anyTask)
	before := probes.Load()
	sandboxtest.WaitFor(t, "more probes", func() bool { return probes.Load() > before+1 || submitter.State(id).Status.Final() })
	if state := submitter.State(id); state.Status != protocol.Pending {
		t.Errorf("while the host is broken: %+v", state)
	}
	mended.Store(true)
	if state := submitter.Final(id); state.Status != protocol.Success {
		t.Errorf("once it is mended: %+v", state)
	}
}

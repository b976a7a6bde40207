// Package api serves sandboxd over HTTP: Runbox's routes, and ours beside them.
//
// It turns requests into jobs and workspace calls, and their errors into replies. Whoever holds the key
// may act as any identity.
package api

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/sandboxd/sandboxd/internal/config"
	"github.com/sandboxd/sandboxd/internal/runner"
	"github.com/sandboxd/sandboxd/internal/workspace"
)

// Options is what a server needs.
type Options struct {
	Config     *config.Config
	Runner     *runner.Runner
	Workspaces *workspace.Store
	// DataDir is where a generated key is kept.
	DataDir string
	// Cgroups is the cgroup version in use, or 0 for none.
	Cgroups int
	Log     *slog.Logger
	// MCP, if set, serves /mcp for a caller who has shown the key and an identity.
	MCP func(http.ResponseWriter, *http.Request, *workspace.Workspace)
}

type server struct {
	Options
	key     apiKey
	started time.Time
	metrics *metrics
	exec    execImage
	// bodies is the budget of heldBody.
	bodies *semaphore.Weighted
	// requests is read-locked by each running request.
	requests sync.RWMutex
}

const (
	// idleTimeout outlasts those of common clients, so that they close first and no request meets a closing connection.
	idleTimeout = 2 * time.Minute
	// lastWords is how long the requests that a shutdown cut short get to say so.
	lastWords = 3 * time.Second
)

var errShutdown = errors.New("the server shut down before the request was done (shutdown_timeout)")

// Serve answers requests until ctx ends, then lets those in progress finish. Nothing of it runs after it returns.
func Serve(ctx context.Context, options Options) error {
	s := &server{Options: options, started: time.Now(), bodies: semaphore.NewWeighted(2 * min(options.Config.MaxRequestBytes, 1<<60))}
	s.metrics = newMetrics(s.started, s.Runner.Stats)
	s.exec.tried = make(chan struct{})
	var err error
	if s.key, err = loadKey(s.Config, s.DataDir, s.Log); err != nil {
		return err
	}
	listener, err := s.listen()
	if err != nil {
		return err
	}

	var background sync.WaitGroup
	defer background.Wait()
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	background.Go(func() { s.prepareExec(ctx) })
	background.Go(func() { s.sweep(ctx) })
	return s.serve(ctx, listener)
}

func (s *server) serve(ctx context.Context, listener net.Listener) error {
	requests, abort := context.WithCancelCause(context.WithoutCancel(ctx))
	defer abort(nil)
	httpServer := &http.Server{
		Handler:           s.routes(),
		ReadHeaderTimeout: s.Config.ClientTimeout,
		IdleTimeout:       idleTimeout,
		ErrorLog:          slog.NewLogLogger(s.Log.Handler(), slog.LevelWarn),
		BaseContext:       func(net.Listener) context.Context { return requests },
		ConnContext:       withConn,
	}
	failed := make(chan error, 1)
	go func() { failed <- httpServer.Serve(listener) }()

	var err error
	select {
	case err = <-failed:
		err = fmt.Errorf("accept connections: %w", err)
	case <-ctx.Done():
	}
	s.Log.Info("draining", "timeout", s.Config.ShutdownTimeout.String())
	if !drain(httpServer, s.Config.ShutdownTimeout) {
		s.Log.Warn("stopping the requests that are still running")
		abort(errShutdown)
		if !drain(httpServer, lastWords) {
			_ = httpServer.Close() // it can only fail to close the listener again
		}
	}
	s.requests.Lock()
	return err
}

func drain(httpServer *http.Server, timeout time.Duration) (done bool) {
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	return !errors.Is(httpServer.Shutdown(ctx), context.DeadlineExceeded)
}

func (s *server) sweep(ctx context.Context) {
	for ok := true; ok; ok = pause(ctx, s.Config.SweepInterval) {
		removed, err := s.Workspaces.Sweep(ctx)
		if err != nil {
			s.Log.Error("sweep failed", "error", err)
		}
		if removed > 0 {
			s.Log.Info("swept expired workspaces", "count", removed)
		}
	}
}

// pause waits, and reports whether ctx outlived the wait.
func pause(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-ctx.Done():
		return false
	}
}

// Package poller takes tasks from a platform, has the runner run them, and reports how they went.
//
// It runs a task's code only after the platform has recorded the start. Results are held in memory,
// so they outlast an outage of the platform but not the end of this process.
package poller

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/sandboxd/sandboxd/internal/config"
	"github.com/sandboxd/sandboxd/internal/protocol"
	"github.com/sandboxd/sandboxd/internal/runner"
	"github.com/sandboxd/sandboxd/internal/version"
)

// claimWait is below the time after which common proxies drop a silent request.
const claimWait = 25 * time.Second

// Options are what a poller works with.
type Options struct {
	Config *config.Config
	// Run is the runner's.
	Run func(context.Context, *runner.Job) (*runner.Result, error)
	// Probe fails if this host cannot start a sandbox.
	Probe func(context.Context) error
	Log   *slog.Logger
}

type poller struct {
	Options
	id     string
	self   protocol.Poller
	client *client
}

// Poll runs tasks until ctx ends, or the platform refuses this poller. It then kills the tasks that are
// running and reports them, for at most the shutdown timeout.
func Poll(ctx context.Context, opts Options) error {
	p, err := newPoller(opts)
	if err != nil {
		return err
	}
	defer p.client.http.CloseIdleConnections()
	if err = p.client.hello(ctx); err == nil {
		err = p.announce(ctx)
	}
	if err == nil {
		p.Log.Info("polling", "url", p.client.current().Redacted(), "poller", p.id, "concurrency", p.self.Concurrency, "tags", p.self.Tags)
		err = p.work(ctx)
	}
	if ctx.Err() != nil {
		return nil
	}
	return err
}

func newPoller(opts Options) (*poller, error) {
	cfg := opts.Config
	if cfg.URL == "" || cfg.Token == "" {
		return nil, errors.New("polling needs `url` and `token`: set them in the config file, or as SANDBOXD_URL and SANDBOXD_TOKEN")
	}
	tags, err := protocol.CleanTags(cfg.Tags)
	if err != nil {
		return nil, fmt.Errorf("tags: %w", err)
	}
	client, err := newClient(cfg.URL, cfg.Token, opts.Log)
	if err != nil {
		return nil, err
	}
	if cfg.Concurrency > cfg.MaxConcurrency {
		opts.Log.Warn("concurrency is held down by max_concurrency", "concurrency", cfg.Concurrency, "max_concurrency", cfg.MaxConcurrency)
	}
	self := protocol.Poller{Description: cfg.Description, Tags: tags, Concurrency: min(cfg.Concurrency, cfg.MaxConcurrency), Version: version.Version}
	return &poller{Options: opts, id: rand.Text()[:12], self: self, client: client}, nil
}

func (p *poller) announce(ctx context.Context) error {
	return p.client.announce(ctx, p.id, p.self)
}

func (p *poller) work(ctx context.Context) error {
	// Reports go on after ctx has ended.
	reporting, giveUp := context.WithCancel(context.WithoutCancel(ctx))
	defer giveUp()
	ctx, stop := context.WithCancel(ctx)
	var running sync.WaitGroup
	running.Go(func() {
		for sleep(ctx, protocol.AnnounceEvery) {
			if err := p.announce(ctx); err != nil && ctx.Err() == nil {
				p.Log.Warn("could not announce this poller", "error", err)
			}
		}
	})

	var err error
	slots := make(chan struct{}, p.self.Concurrency)
	for {
		var lease *protocol.Lease
		if lease, err = p.claim(ctx, slots); err != nil {
			break
		}
		running.Go(func() {
			if suspect := p.attempt(ctx, reporting, lease); suspect {
				p.awaitHost(ctx)
			}
			<-slots
		})
	}
	stop()
	defer time.AfterFunc(p.Config.ShutdownTimeout, giveUp).Stop()
	running.Wait()
	return err
}

// awaitHost returns once a sandbox starts. A broken host fails tasks far faster than the sound ones run
// them, and would otherwise take the whole queue.
func (p *poller) awaitHost(ctx context.Context) {
	err := p.Probe(ctx)
	if err == nil || ctx.Err() != nil {
		return
	}
	p.Log.Error("this host cannot start a sandbox, so a slot takes no tasks until it can: run `sandboxd doctor`", "error", err)
	for pause := quiet; sleep(ctx, pause); pause = min(2*pause, longestPause) {
		if p.Probe(ctx) == nil {
			p.Log.Info("this host starts sandboxes again")
			return
		}
	}
}

// claim takes a slot, and then waits for a task.
func (p *poller) claim(ctx context.Context, slots chan<- struct{}) (*protocol.Lease, error) {
	select {
	case slots <- struct{}{}:
	case <-ctx.Done():
		return nil, ctx.Err()
	}
	for {
		asked := time.Now()
		lease, err := p.client.claim(ctx, protocol.Claim{PollerID: p.id, Tags: p.self.Tags, Wait: protocol.Seconds(claimWait.Seconds())})
		if lease != nil || err != nil {
			return lease, err
		}
		// A platform need not hold the request.
		if !sleep(ctx, time.Second-time.Since(asked)) {
			return nil, ctx.Err()
		}
	}
}

// sleep reports whether d passed before ctx ended.
func sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return ctx.Err() == nil
	case <-ctx.Done():
		return false
	}
}

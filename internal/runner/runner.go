package runner

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/sandboxd/sandboxd/internal/cgroups"
	"github.com/sandboxd/sandboxd/internal/config"
	"github.com/sandboxd/sandboxd/internal/container"
	"github.com/sandboxd/sandboxd/internal/datadir"
	"github.com/sandboxd/sandboxd/internal/egress"
	"github.com/sandboxd/sandboxd/internal/imagefs"
	"github.com/sandboxd/sandboxd/internal/language"
	"github.com/sandboxd/sandboxd/internal/userns"
)

// Options is what a Runner is made from.
type Options struct {
	Config  *config.Config
	IDs     userns.IDs
	Cgroups *cgroups.Tree
	Data    *datadir.Dir
	// Serving says that more jobs will come: sandboxes are started ahead, and warm-ups run in the background.
	Serving bool
	Log     *slog.Logger
}

// Runner runs jobs. A supervisor has one.
type Runner struct {
	Options
	languages *language.Table
	exec      *language.Language // what shell lines run in
	packages  map[*language.Language]language.Deps
	images    *imagefs.Store
	policy    *egress.Policy
	caBundle  func() ([]byte, error)
	engine    *container.Engine

	slots               *slots
	pool                *pool
	repls               *repls
	journals            journals
	warming             sync.Map // keys of the warm-ups that wait or run in the background
	warmTurn, guestTurn chan struct{}
	fetching            sync.Map // the images and layers that a job with a slot is getting
	stats               stats
	leak                atomic.Pointer[error]

	// life ends at Close, which waits for the background work.
	life       context.Context
	end        context.CancelFunc
	background sync.WaitGroup
}

// New checks the settings that name languages, packages and hosts, and prepares the supervisor for sandboxes.
func New(opts Options) (*Runner, error) {
	c := opts.Config
	r := &Runner{Options: opts, caBundle: sync.OnceValues(egress.CABundle), slots: newSlots(c.MaxConcurrency)}
	r.warmTurn, r.guestTurn = make(chan struct{}, 1), make(chan struct{}, 1)
	r.life, r.end = context.WithCancel(context.Background())
	r.pool, r.repls = newPool(r), newREPLs(r)
	if err := r.loadLanguages(); err != nil {
		return nil, err
	}
	var err error
	if r.policy, err = egress.New(egress.Options{Allow: c.EgressAllow, Only: c.EgressOnly, Mirrors: c.Mirrors}); err != nil {
		return nil, err
	}
	r.images, err = imagefs.Open(imagefs.Options{
		Dir: filepath.Join(opts.Data.Path, "images"), IDs: opts.IDs, Mirrors: c.RegistryMirrors,
		MaxImageBytes: c.MaxImageBytes, LayerCacheBytes: c.LayerCacheBytes, Reserve: c.DiskReserve,
		MaxWork: c.MaxConcurrency + 1, Crowded: r.pool.releaseCache, // the one is for a warm-up
	})
	if err != nil {
		return nil, err
	}
	if err := opts.Cgroups.SetCeiling(c.TotalMemory, c.TotalPids); err != nil {
		return nil, fmt.Errorf("limit all sandboxes together: %w", err)
	}
	base, err := r.baseFiles()
	if err != nil {
		return nil, err
	}
	if r.engine, err = container.NewEngine(opts.IDs, opts.Cgroups, opts.Data.Run, base); err != nil {
		return nil, err
	}
	if opts.Serving {
		r.background.Go(r.sweep)
	}
	return r, nil
}

// sweep removes what has expired, until the runner closes.
func (r *Runner) sweep() {
	for {
		r.repls.records.sweep()
		r.images.Trim()
		select {
		case <-time.After(r.Config.SweepInterval):
		case <-r.life.Done():
			return
		}
	}
}

func (r *Runner) loadLanguages() (err error) {
	c := r.Config
	if r.languages, err = language.NewTable(c.Languages, c.Images); err != nil {
		return err
	}
	if c.DefaultLanguage != "" {
		if _, err := r.languages.Lookup(c.DefaultLanguage); err != nil {
			return fmt.Errorf("default_language: %w", err)
		}
	}
	r.exec = r.languages.ForShell(c.ExecImage)
	r.packages = map[*language.Language]language.Deps{}
	for name, lists := range c.Packages {
		lang := r.exec
		if name != r.exec.Name {
			lang, err = r.languages.Lookup(name)
		}
		if err == nil {
			r.packages[lang], err = lang.Resolve(append(r.packages[lang].Packages, lists...), "", nil)
		}
		if err != nil {
			return fmt.Errorf("packages.%s: %w", name, err)
		}
	}
	return nil
}

// Close destroys the idle sandboxes, and reports the first that could not be removed, now or earlier. No job may be running.
func (r *Runner) Close() error {
	r.end()
	r.repls.close()
	r.background.Wait()
	r.pool.close()
	if err := r.leak.Load(); err != nil {
		return fmt.Errorf("remove a sandbox: %w", *err)
	}
	return nil
}

// Images returns the image cache.
func (r *Runner) Images() *imagefs.Store { return r.images }

// Languages returns the table of languages.
func (r *Runner) Languages() *language.Table { return r.languages }

// Run runs a job, once it is its identity's turn and a slot is free. Cancelling ctx ends it.
func (r *Runner) Run(ctx context.Context, job *Job) (*Result, error) {
	if job.Workspace != nil {
		end, err := job.Workspace.Begin(ctx)
		if err != nil {
			return nil, err
		}
		defer end()
	}
	t, err := r.newTask(job)
	if err != nil {
		return nil, err
	}
	start := time.Now()
	if err := r.slots.take(ctx, job.Queue); err != nil {
		return nil, err
	}
	t.hasSlot = true
	defer t.leaveSlot()
	r.stats.spent("queue", start)

	if job.Admitted != nil {
		if err := job.Admitted(); err != nil {
			return nil, err
		}
	}
	run := t.run
	if job.REPL != "" {
		run = t.runInREPL
	}
	err = run(ctx)
	// A job that we were told to end has no result, and whatever failed then is no news.
	if err = cmp.Or(ctx.Err(), err); err != nil {
		return nil, err
	}
	r.stats.ended(t.result.Reason)
	return &t.result, nil
}

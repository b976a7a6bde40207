package main

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"runtime"

	"github.com/urfave/cli/v3"

	"github.com/sandboxd/sandboxd/internal/cgroups"
	"github.com/sandboxd/sandboxd/internal/config"
	"github.com/sandboxd/sandboxd/internal/datadir"
	"github.com/sandboxd/sandboxd/internal/launch"
	"github.com/sandboxd/sandboxd/internal/runner"
	"github.com/sandboxd/sandboxd/internal/userns"
)

const heapFloor = 16 << 20

// mode is what differs between the commands' starts.
type mode struct {
	// serving is for a process that stays: it starts sandboxes ahead, and logs more than warnings.
	serving bool
	// foreignKeys is config.Sources.ForeignKeys.
	foreignKeys bool
	// noArgs refuses positional arguments.
	noArgs bool
	// noSandboxes is for a command that only touches the cache, and so needs no cgroups.
	noSandboxes bool
}

// app is what a command works with. It exists only in the supervisor.
type app struct {
	config  *config.Config
	ids     userns.IDs
	cgroups *cgroups.Tree
	data    *datadir.Dir
	runner  *runner.Runner
	log     *slog.Logger
}

// withRunner makes an action that becomes the supervisor, sets everything up, calls do, and cleans up.
// A signal that asks us to stop cancels do's context.
func withRunner(m mode, do func(ctx context.Context, cmd *cli.Command, app *app) error) cli.ActionFunc {
	return func(ctx context.Context, cmd *cli.Command) (err error) {
		if m.noArgs {
			if err := noArguments(cmd); err != nil {
				return err
			}
		}
		host, err := launch.Supervise(launch.Options{LongLived: m.serving})
		if err != nil {
			return hostError(err)
		}
		// With so small a heap, Go would collect several times in one large request. These pages are never touched.
		defer runtime.KeepAlive(make([]byte, heapFloor))
		ctx = cancelOnSignal(ctx)
		a, err := newApp(cmd, m, host)
		if err != nil {
			return err
		}
		defer a.close()
		return explainSignal(ctx, do(ctx, cmd, a))
	}
}

func hostError(err error) error {
	return errors.Join(err, errors.New("`sandboxd doctor` checks everything that this machine needs"))
}

func newApp(cmd *cli.Command, m mode, host *launch.Host) (*app, error) {
	cfg, warnings, err := loadConfig(cmd, m.foreignKeys)
	if err != nil {
		return nil, err
	}
	a := &app{config: cfg, log: newLogger(cfg.LogFormat, m.serving)}
	for _, warning := range warnings {
		a.log.Warn(warning)
	}
	if a.ids, err = host.IDs(cfg.Allows(config.SingleUID)); err != nil {
		return nil, hostError(err)
	}
	if !m.noSandboxes {
		if a.cgroups, err = host.Cgroups(cfg.Allows(config.NoCgroups)); err != nil {
			return nil, hostError(err)
		}
		for _, protection := range cfg.Insecure {
			a.log.Warn("insecure: "+config.LostWithout(protection), "setting", protection)
		}
	}
	if a.data, err = datadir.Open(cfg.DataDir, a.ids); err != nil {
		return nil, err
	}
	a.runner, err = runner.New(runner.Options{Config: cfg, IDs: a.ids, Cgroups: a.cgroups, Data: a.data, Serving: m.serving, Log: a.log})
	if err != nil {
		return nil, errors.Join(err, a.data.Close())
	}
	return a, nil
}

// close only logs a failure: the command's work is done, and the next start clears what is left.
func (a *app) close() {
	if err := errors.Join(a.runner.Close(), a.data.Close()); err != nil {
		a.log.Warn("clean-up failed", "error", err)
	}
}

func newLogger(format string, verbose bool) *slog.Logger {
	options := &slog.HandlerOptions{Level: slog.LevelWarn}
	if verbose {
		options.Level = slog.LevelInfo
	}
	if format == "json" {
		return slog.New(slog.NewJSONHandler(os.Stderr, options))
	}
	return slog.New(slog.NewTextHandler(os.Stderr, options))
}

package main

import (
	"context"

	"github.com/urfave/cli/v3"

	"github.com/sandboxd/sandboxd/internal/config"
	"github.com/sandboxd/sandboxd/internal/poller"
)

func pollCommand() *cli.Command {
	return &cli.Command{
		Name:  "poll",
		Usage: "run the tasks of a platform or a sandboxhub",
		Flags: settingFlags(config.Poller, config.Jobs, config.ImageCache, config.Installs, config.Capacity, config.Callers),
		Action: withRunner(mode{serving: true, foreignKeys: true, noArgs: true}, func(ctx context.Context, _ *cli.Command, app *app) error {
			probe := func(ctx context.Context) error { return app.runner.Probe(ctx, false) }
			// A poller that cannot start sandboxes would fail every task in the queue.
			if err := probe(ctx); err != nil {
				return hostError(err)
			}
			return poller.Poll(ctx, poller.Options{Config: app.config, Run: app.runner.Run, Probe: probe, Log: app.log})
		}),
	}
}

package main

import (
	"context"
	"os"

	"github.com/urfave/cli/v3"

	"github.com/sandboxd/sandboxd/internal/config"
	"github.com/sandboxd/sandboxd/internal/doctor"
	"github.com/sandboxd/sandboxd/internal/launch"
)

func doctorCommand() *cli.Command {
	return &cli.Command{
		Name:   "doctor",
		Usage:  "check that this machine can run sandboxes, and say how to fix it if not",
		Flags:  settingFlags(config.Jobs, config.Installs, config.Capacity),
		Action: diagnose,
	}
}

// diagnose takes withRunner's steps itself, as it goes on past one that fails.
func diagnose(ctx context.Context, cmd *cli.Command) error {
	if err := noArguments(cmd); err != nil {
		return err
	}
	host, hostErr := launch.Supervise(launch.Options{})
	cfg, warnings, err := loadConfig(cmd, true)
	if err != nil {
		return err
	}
	for _, warning := range warnings {
		sayf("%s", warning)
	}
	if !doctor.Run(cancelOnSignal(ctx), os.Stdout, cfg, host, hostErr) {
		return exitError{code: 1}
	}
	return nil
}

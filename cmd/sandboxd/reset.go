package main

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"os"
	"strings"

	"github.com/urfave/cli/v3"

	"github.com/sandboxd/sandboxd/internal/datadir"
	"github.com/sandboxd/sandboxd/internal/launch"
)

func resetCommand() *cli.Command {
	return &cli.Command{
		Name:        "reset",
		Usage:       "delete the data directory",
		Description: "Deletes every image, layer and workspace. Plain rm cannot: subordinate ids own most of the files.",
		Flags:       []cli.Flag{&cli.BoolFlag{Name: "yes", Aliases: []string{"y", "force", "f"}, Usage: "do not ask"}},
		Action:      reset,
	}
}

func reset(ctx context.Context, cmd *cli.Command) error {
	if err := noArguments(cmd); err != nil {
		return err
	}
	// Only the supervisor may delete what subordinate ids own.
	if _, err := launch.Supervise(launch.Options{}); err != nil {
		return hostError(err)
	}
	cfg, warnings, err := loadConfig(cmd, true)
	if err != nil {
		return err
	}
	// An ignored key may have been meant to name another directory.
	for _, warning := range warnings {
		sayf("%s", warning)
	}
	err = datadir.Reset(cfg.DataDir, func() error {
		if cmd.Bool("yes") {
			return nil
		}
		return confirm(fmt.Sprintf("Delete %s, with all its images and workspaces?", cfg.DataDir))
	})
	switch {
	case errors.Is(err, datadir.ErrNothingToReset):
		fmt.Println("nothing to delete in", cfg.DataDir)
		return nil
	case err == nil:
		fmt.Println("deleted", cfg.DataDir)
	}
	return err
}

func confirm(question string) error {
	fmt.Fprint(os.Stderr, question, " [y/N] ")
	lines := bufio.NewScanner(os.Stdin)
	if !lines.Scan() {
		fmt.Fprintln(os.Stderr)
		return errors.New("no answer, so nothing was deleted: --yes skips the question")
	}
	if answer := strings.ToLower(strings.TrimSpace(lines.Text())); answer != "y" && answer != "yes" {
		return errors.New("nothing was deleted")
	}
	return nil
}

// Sandboxd runs untrusted code from OCI images in rootless sandboxes.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"

	"github.com/urfave/cli/v3"

	"github.com/sandboxd/sandboxd/internal/config"
	"github.com/sandboxd/sandboxd/internal/version"
)

func main() {
	err := rootCommand().Run(context.Background(), os.Args)
	if err == nil {
		return
	}
	exit := exitError{code: 1, err: err}
	errors.As(err, &exit)
	if exit.err != nil {
		sayf("%v", exit.err)
	}
	os.Exit(exit.code)
}

// exitError ends the process with a code other than 1, and silently if err is nil.
type exitError struct {
	code int
	err  error
}

func (e exitError) Error() string { return fmt.Sprintf("exit code %d: %v", e.code, e.err) }

// sayf prints a message of ours, marked so that it cannot be taken for a program's.
func sayf(format string, args ...any) {
	fmt.Fprintf(os.Stderr, "sandboxd: "+format+"\n", args...)
}

func rootCommand() *cli.Command {
	root := &cli.Command{
		Name:                            "sandboxd",
		Usage:                           "run untrusted code in rootless sandboxes",
		Version:                         version.Version,
		Flags:                           append(settingFlags(config.General), configFlag()),
		Commands:                        commands(),
		EnableShellCompletion:           true,
		ConfigureShellCompletionCommand: func(cmd *cli.Command) { cmd.Hidden, cmd.Usage = false, "print a shell's completion script" },
		ExitErrHandler:                  func(context.Context, *cli.Command, error) {}, // main exits
	}
	_ = root.Walk(func(cmd *cli.Command) error { // never fails
		cmd.DisableSliceFlagSeparator = true // a comma is part of "pydantic>=2,<3"
		if cmd.OnUsageError == nil {
			cmd.OnUsageError = usageError
		}
		if cmd.Action == nil {
			cmd.Action = helpOrUnknown
		}
		return nil
	})
	return root
}

func commands() []*cli.Command {
	// Setting up the others' flags would add a millisecond to every run.
	if len(os.Args) > 1 && os.Args[1] == "run" {
		return []*cli.Command{runCommand()}
	}
	return []*cli.Command{
		runCommand(), serveCommand(), pollCommand(), mcpCommand(),
		imageCommand(), doctorCommand(), resetCommand(), versionCommand(),
	}
}

// helpOrUnknown is the action of a command that only holds others.
func helpOrUnknown(_ context.Context, cmd *cli.Command) error {
	if cmd.Args().Present() {
		return fmt.Errorf("unknown command %q: see `%s --help`", cmd.Args().First(), cmd.FullName())
	}
	if cmd == cmd.Root() {
		return cli.ShowRootCommandHelp(cmd)
	}
	return cli.ShowSubcommandHelp(cmd)
}

func usageError(_ context.Context, cmd *cli.Command, err error, _ bool) error {
	return fmt.Errorf("%w: see `%s --help`", err, cmd.FullName())
}

func versionCommand() *cli.Command {
	return &cli.Command{
		Name:  "version",
		Usage: "name this build",
		Action: func(context.Context, *cli.Command) error {
			_, err := fmt.Printf("sandboxd %s (%s, %s/%s)\n", version.Version, runtime.Version(), runtime.GOOS, runtime.GOARCH)
			return err
		},
	}
}

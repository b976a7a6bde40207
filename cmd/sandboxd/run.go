package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"

	"github.com/urfave/cli/v3"

	"github.com/sandboxd/sandboxd/internal/config"
	"github.com/sandboxd/sandboxd/internal/runner"
)

// The exit codes that are not the program's, as timeout(1) has them.
const (
	exitTimeout = 124
	exitFailure = 125
)

func runCommand() *cli.Command {
	action := withRunner(mode{}, runProgram)
	return &cli.Command{
		Name:      "run",
		Usage:     "run one program, with no server",
		UsageText: "sandboxd run [options] FILE|- [arguments]",
		Description: "Runs FILE, or with - the code on stdin. Stdin, stdout, stderr and the exit code are the program's;\n" +
			"124 is a timeout and 125 a failure of sandboxd or of an install. Options come before FILE.",
		Flags:           append(runFlags(), settingFlags(config.Jobs, config.ImageCache, config.Installs, config.Capacity)...),
		StopOnNthArg:    new(1),
		HideHelpCommand: true, // "help" may be a file's name
		OnUsageError: func(ctx context.Context, cmd *cli.Command, err error, sub bool) error {
			return ourFailure(usageError(ctx, cmd, err, sub))
		},
		Action: func(ctx context.Context, cmd *cli.Command) error {
			if !cmd.Args().Present() {
				return ourFailure(usageError(ctx, cmd, errors.New("name a file to run, or - for code on stdin"), true))
			}
			return ourFailure(action(ctx, cmd))
		},
	}
}

func runFlags() []cli.Flag {
	return []cli.Flag{
		&cli.StringFlag{Name: "language", Aliases: []string{"l"}, Usage: "the language's `NAME`; by default from FILE's extension"},
		&cli.StringSliceFlag{Name: "deps", Usage: "`PACKAGES` to install first, parted by commas or spaces"},
		&cli.StringFlag{Name: "deps-file", Usage: "the language's own dependency `FILE`, such as requirements.txt", TakesFile: true},
		&cli.StringFlag{Name: "image", Usage: "the `IMAGE` to run in; by default the language's"},
		&cli.StringSliceFlag{Name: "env", Aliases: []string{"e"}, Usage: "a variable, as `NAME=VALUE`; NAME alone passes on yours"},
		&cli.StringSliceFlag{Name: "file", Usage: "the `PATH` of a file or folder to place beside the code", TakesFile: true},
		&cli.StringFlag{Name: "timeout", Usage: "the program's `TIME` limit; by default default_timeout"},
		&cli.StringFlag{Name: "artifacts", Usage: "copy what the program leaves in $ARTIFACT_DIR to `DIR`", TakesFile: true},
		&cli.BoolFlag{Name: "json", Usage: "print the result, with the output inside it, as JSON"},
		&cli.BoolFlag{Name: "progress", Usage: "show pulls and installs on stderr; by default only on a terminal"},
	}
}

func ourFailure(err error) error {
	if err == nil || errors.As(err, new(exitError)) {
		return err
	}
	return exitError{code: exitFailure, err: err}
}

func runProgram(ctx context.Context, cmd *cli.Command, a *app) error {
	warnOfLateFlags(cmd)
	job, err := untilDone(ctx, func() (*runner.Job, error) { return jobFromFlags(cmd, a) })
	if err != nil {
		return err
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	stdout, stderr := &output{file: os.Stdout, fail: cancel}, &output{file: os.Stderr, fail: cancel}
	if !cmd.Bool("json") {
		job.Stdout, job.Stderr = stdout, stderr
	}
	if cmd.Bool("progress") || !cmd.IsSet("progress") && isTerminal(os.Stderr) {
		job.Progress = os.Stderr
	}
	kept, err := collectArtifacts(cmd, job, a.config.MaxArtifactBytes)
	if err != nil {
		return err
	}

	result, err := a.runner.Run(ctx, job)
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	if err != nil {
		return err
	}
	if cmd.Bool("json") {
		encoder := json.NewEncoder(stdout)
		encoder.SetEscapeHTML(false)
		if err := encoder.Encode(result); err != nil {
			return errors.Join(context.Cause(ctx), err)
		}
	} else {
		explain(result, job, kept, stderr)
	}
	if kept.err != nil {
		return kept.err
	}
	return exitFor(result)
}

// explain says on stderr what the program's own output does not.
func explain(result *runner.Result, job *runner.Job, kept *artifacts, stderr *output) {
	if result.Reason == runner.InstallFailed && result.Install != nil && job.Progress == nil {
		fmt.Fprint(stderr, result.Install.Log)
	}
	var notes []string
	if result.Message != "" {
		notes = append(notes, result.Message+limitFlag(result.Reason))
	} else if result.Reason == runner.Signaled { // a shell would say so too
		notes = append(notes, "the program was ended by a signal: "+syscall.Signal(result.ExitCode-128).String())
	}
	if kept.discarded > 0 {
		notes = append(notes, fmt.Sprintf("discarded %d file(s) in $ARTIFACT_DIR: keep them with --artifacts DIR", kept.discarded))
	}
	if len(notes) > 0 && stderr.midLine.Load() {
		fmt.Fprintln(stderr)
	}
	for _, note := range notes {
		sayf("%s", note)
	}
}

func limitFlag(reason runner.Reason) string {
	flag := map[runner.Reason]string{
		runner.TimedOut: "timeout", runner.OutOfMemory: "memory", runner.OutOfPids: "pids-limit", runner.OutOfDisk: "disk-limit",
	}[reason]
	if flag == "" {
		return ""
	}
	return "; --" + flag + " raises it"
}

func exitFor(result *runner.Result) error {
	switch {
	case result.Reason == runner.TimedOut:
		return exitError{code: exitTimeout}
	case result.Reason == runner.InstallFailed, result.Reason == runner.SandboxDied:
		return exitError{code: exitFailure}
	case result.ExitCode != 0:
		return exitError{code: result.ExitCode}
	}
	return nil
}

// warnOfLateFlags notices "sandboxd run a.py --timeout 5", unless a "--" shows that it was meant.
func warnOfLateFlags(cmd *cli.Command) {
	args := cmd.Args().Tail()
	if len(args) == 0 || slices.Contains(os.Args[:len(os.Args)-len(args)], "--") {
		return
	}
	for _, arg := range args {
		flag, _, _ := strings.Cut(arg, "=")
		name := strings.TrimLeft(flag, "-")
		if name != flag && len(name) > 1 && name != "help" && hasFlag(cmd, name) {
			sayf("%s follows the file, so it goes to the program: put it before the file, or write -- after the file if that is meant", flag)
		}
	}
}

func hasFlag(cmd *cli.Command, name string) bool {
	return slices.ContainsFunc(slices.Concat(cmd.Flags, cmd.VisiblePersistentFlags()), func(f cli.Flag) bool {
		return slices.Contains(f.Names(), name)
	})
}

package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"github.com/urfave/cli/v3"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"

	"github.com/sandboxd/sandboxd/internal/config"
	"github.com/sandboxd/sandboxd/internal/runner"
)

const maxTextBytes = 16 << 20

func jobFromFlags(cmd *cli.Command, a *app) (job *runner.Job, err error) {
	file := cmd.Args().First()
	job = &runner.Job{
		Deps: cmd.StringSlice("deps"), Image: cmd.String("image"), Trusted: true,
		Args: cmd.Args().Tail(), Timeout: a.config.DefaultTimeout,
	}
	if cmd.IsSet("timeout") {
		if job.Timeout, err = config.ParseTimeout(cmd.String("timeout")); err != nil {
			return nil, fmt.Errorf("--timeout: bad value %q: %w", cmd.String("timeout"), err)
		}
	}
	if job.Env, err = parseEnv(cmd.StringSlice("env")); err != nil {
		return nil, err
	}
	if job.Language, err = chooseLanguage(cmd.String("language"), file, a); err != nil {
		return nil, err
	}
	depsFile := cmd.String("deps-file")
	switch {
	case file == "-" && depsFile == "-":
		return nil, errors.New("stdin can hold the code or --deps-file, not both")
	case file != "-" && depsFile != "-":
		job.Stdin = programInput()
	}
	if job.Code, err = readText(file); err != nil {
		return nil, err
	}
	if depsFile != "" {
		if job.DepsFile, err = readText(depsFile); err != nil {
			return nil, fmt.Errorf("--deps-file: %w", err)
		}
	}
	if paths := cmd.StringSlice("file"); len(paths) > 0 {
		if err := placeFiles(job, file, paths, a); err != nil {
			return nil, fmt.Errorf("--file: %w", err)
		}
	}
	return job, nil
}

func chooseLanguage(named, file string, a *app) (string, error) {
	if named != "" {
		return named, nil
	}
	languages := a.runner.Languages()
	if found, ok := languages.ByExtension(filepath.Ext(file)); ok {
		return found.Name, nil
	}
	if a.config.DefaultLanguage != "" {
		return a.config.DefaultLanguage, nil
	}
	what := file
	if file == "-" {
		what = "code on stdin"
	} else if _, err := os.Stat(file); err != nil {
		return "", err
	}
	return "", fmt.Errorf("cannot tell the language of %s: give --language, one of %s", what, strings.Join(languages.Names(), ", "))
}

// parseEnv takes NAME=VALUE, or as Docker does, NAME for our own variable of that name.
func parseEnv(entries []string) (map[string]string, error) {
	env := make(map[string]string, len(entries))
	for _, entry := range entries {
		name, value, found := strings.Cut(entry, "=")
		if !found {
			value, found = os.LookupEnv(name)
		}
		if name == "" {
			return nil, errors.New("--env: want NAME=VALUE")
		}
		if !found {
			return nil, fmt.Errorf("--env: %.64q is not set here: want NAME=VALUE", name)
		}
		env[name] = value
	}
	return env, nil
}

// readText reads a file, or stdin for "-". A byte order mark selects UTF-16, which PowerShell writes.
func readText(path string) (text string, err error) {
	file := os.Stdin
	if path != "-" {
		if file, err = os.Open(path); err != nil {
			return "", err
		}
		defer file.Close()
	}
	data, err := io.ReadAll(io.LimitReader(file, maxTextBytes+1))
	if err != nil {
		return "", err
	}
	if len(data) > maxTextBytes {
		return "", fmt.Errorf("%s is larger than %d MiB", file.Name(), maxTextBytes>>20)
	}
	data, _, err = transform.Bytes(unicode.BOMOverride(transform.Nop), data)
	return string(data), err
}

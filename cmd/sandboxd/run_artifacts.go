package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/docker/go-units"
	"github.com/urfave/cli/v3"
	"golang.org/x/sys/unix"

	"github.com/sandboxd/sandboxd/internal/runner"
	"github.com/sandboxd/sandboxd/internal/workspace"
)

// artifacts is what became of the files in ARTIFACT_DIR.
type artifacts struct {
	discarded int
	// err is kept from the runner, so that the program's result is still shown.
	err error
}

// collectArtifacts has the job copy its artifacts to --artifacts, or else count them.
// With --json alone, they come inside the result.
func collectArtifacts(cmd *cli.Command, job *runner.Job, limit int64) (*artifacts, error) {
	kept, target := new(artifacts), cmd.String("artifacts")
	switch {
	case target != "":
		// Before the run, so that no work is lost to a wrong path.
		if err := makeWritable(target); err != nil {
			return nil, fmt.Errorf("--artifacts: %w", err)
		}
		job.Collect = func(dir *workspace.Dir, result *runner.Result) error {
			if err := saveArtifacts(dir, target, limit, result); err != nil {
				kept.err = fmt.Errorf("--artifacts: %w", err)
			}
			return nil
		}
	case !cmd.Bool("json"):
		job.Collect = func(dir *workspace.Dir, _ *runner.Result) error {
			return dir.EachFile(".", func(workspace.Entry) error { kept.discarded++; return nil })
		}
	}
	return kept, nil
}

func makeWritable(dir string) error {
	if err := os.MkdirAll(dir, 0o777); err != nil {
		return err
	}
	if err := unix.Access(dir, unix.W_OK|unix.X_OK); err != nil {
		return fmt.Errorf("write to %s: %w", dir, err)
	}
	return nil
}

// saveArtifacts copies all the regular files that it can.
func saveArtifacts(dir *workspace.Dir, target string, limit int64, result *runner.Result) error {
	entries, err := dir.Files(".")
	if err != nil {
		return err
	}
	root, err := os.OpenRoot(target)
	if err != nil {
		return err
	}
	defer root.Close()
	var first error
	room := limit
	for _, entry := range entries {
		name := workspace.Display(entry.Path)
		err := fmt.Errorf("the artifacts take more than %s (see --max-artifact-bytes)", units.BytesSize(float64(limit)))
		if entry.Size <= room {
			room -= entry.Size
			err = saveFile(dir, entry, root)
		}
		if err == nil {
			result.Files = append(result.Files, runner.File{Name: name, Path: filepath.Join(target, name), Size: entry.Size})
		} else if first == nil {
			first = fmt.Errorf("%q: %w", name, err)
		}
	}
	if result.FilesTruncated = first != nil; result.FilesTruncated {
		return fmt.Errorf("%d of %d files were not saved, the first being %w", len(entries)-len(result.Files), len(entries), first)
	}
	return nil
}

func saveFile(dir *workspace.Dir, entry workspace.Entry, root *os.Root) error {
	source, err := dir.Open(workspace.Display(entry.Path))
	if err != nil {
		return err
	}
	defer source.Close()
	if err := root.MkdirAll(filepath.Dir(entry.Path), 0o777); err != nil {
		return err
	}
	// Of the sandbox's modes, only "executable" is kept.
	file, err := root.OpenFile(entry.Path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o666|entry.Mode&0o111)
	if err != nil {
		return err
	}
	_, err = io.CopyN(file, source, entry.Size)
	return errors.Join(err, file.Close())
}

package runner

import (
	"errors"
	"os"
	"path"
	"strings"

	"github.com/sandboxd/sandboxd/internal/workspace"
)

// artifactsDir is a one-off's ARTIFACT_DIR, below /workspace.
const artifactsDir = "artifacts"

// maxInlineBytes bounds the contents that a one-off's result holds.
const maxInlineBytes = 8 << 20

// spareFiles are looked at beyond those that a result may list, to take the place of any that are too large.
const spareFiles = 1000

// withOutputs calls run, and finds the files that it left in ARTIFACT_DIR.
func (t *task) withOutputs(b *box, run func() error) error {
	if t.Workspace == nil {
		if err := run(); err != nil {
			return err
		}
		return t.collect(b)
	}
	home, c := t.Workspace.Home, t.runner.Config
	before, err := home.Snapshot(workspace.OutDir)
	if err != nil {
		return err
	}
	if err := run(); err != nil {
		return err
	}
	changed, err := home.Changed(workspace.OutDir, before, c.MaxOutputFiles+spareFiles)
	t.list(changed, workspace.OutDir, c.MaxOutputFiles, c.MaxOutputBytes)
	return err
}

// list puts in the result as many of the files as fit.
func (t *task) list(files []workspace.Entry, dir string, count int, bytes int64) {
	for _, file := range files {
		if len(t.result.Files) >= count || file.Size > bytes {
			t.result.FilesTruncated = true
			continue
		}
		bytes -= file.Size
		shown := workspace.Display(file.Path)
		t.result.Files = append(t.result.Files, File{Name: strings.TrimPrefix(shown, dir+"/"), Path: shown, Size: file.Size})
	}
}

func (t *task) collect(b *box) error {
	if t.Collect != nil {
		dir, err := b.code.Sub(artifactsDir)
		if err != nil { // the program removed it, or put something else there
			dir, err = b.emptyDir("no-artifacts")
		}
		if err != nil {
			return err
		}
		return errors.Join(t.Collect(dir, &t.result), dir.Close())
	}
	files, err := b.code.Changed(artifactsDir, workspace.Snapshot{}, t.runner.Config.MaxBatchFiles+spareFiles)
	if err != nil {
		return err
	}
	t.list(files, artifactsDir, t.runner.Config.MaxBatchFiles, maxInlineBytes)
	for i := range t.result.Files {
		file := &t.result.Files[i]
		if file.Content, err = b.code.ReadFile(file.Path, file.Size); err != nil {
			return err
		}
	}
	return nil
}

// emptyDir makes a directory that the sandbox cannot see, and that goes with it.
func (b *box) emptyDir(name string) (*workspace.Dir, error) {
	dir := path.Join(b.Scratch, name)
	if err := os.Mkdir(dir, 0o700); err != nil {
		return nil, err
	}
	return workspace.OpenDir(dir, -1, -1)
}

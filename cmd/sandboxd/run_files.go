package main

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/docker/go-units"

	"github.com/sandboxd/sandboxd/internal/fstree"
	"github.com/sandboxd/sandboxd/internal/language"
	"github.com/sandboxd/sandboxd/internal/runner"
	"github.com/sandboxd/sandboxd/internal/workspace"
)

// attachment is a file or folder that --file names.
type attachment struct {
	path string
	// name is its place in the workspace.
	name string
	info os.FileInfo
	size int64
}

// placeFiles has the job copy files and folders beside its code, which was read from mainFile.
func placeFiles(job *runner.Job, mainFile string, paths []string, a *app) error {
	lang, err := a.runner.Languages().Lookup(job.Language)
	if err != nil {
		return err
	}
	attachments, err := inspectAll(paths, a)
	if err != nil {
		return err
	}
	code := sourceFinder{language: lang}
	code.main, _ = os.Stat(mainFile) // nil for stdin
	for _, file := range attachments {
		if err := code.search(file); err != nil {
			return err
		}
	}
	job.Sources = code.sources
	job.Prepare = func(dir *workspace.Dir) error {
		for _, file := range attachments {
			if err := file.copyTo(dir); err != nil {
				return fmt.Errorf("--file %s: %w", file.path, err)
			}
		}
		for _, name := range code.copiesOfMain {
			if err := dir.Remove(name); err != nil {
				return err
			}
		}
		// A copy of the file as it was saved may have replaced the runner's.
		return dir.WriteFile(lang.File, strings.NewReader(language.Clean(job.Code)), 0o644)
	}
	return nil
}

func inspectAll(paths []string, a *app) (attachments []attachment, _ error) {
	var total int64
	named := map[string]string{}
	for _, path := range paths {
		file, err := inspect(path, a.data.Path)
		if err != nil {
			return nil, err
		}
		if other, taken := named[file.name]; taken {
			return nil, fmt.Errorf("%s and %s would both be named %s", other, path, file.name)
		}
		if total += file.size; total > a.config.DiskLimit {
			return nil, fmt.Errorf("with %s the files take more than %s (see --disk-limit)", path, units.BytesSize(float64(a.config.DiskLimit)))
		}
		named[file.name] = path
		attachments = append(attachments, file)
	}
	return attachments, nil
}

func inspect(path, dataDir string) (file attachment, err error) {
	file = attachment{path: path, name: filepath.Base(path)}
	if file.name == ".." || file.name == "/" {
		file.name = "."
	}
	switch file.info, err = os.Stat(path); {
	case err != nil:
	case file.info.Mode().IsRegular():
		file.size = file.info.Size()
	case !file.info.IsDir():
		err = fmt.Errorf("%s is neither a regular file nor a folder", path)
	case holds(file.info, dataDir):
		err = fmt.Errorf("%s holds sandboxd's data directory, %s", path, dataDir)
	default:
		file.size, err = fstree.Usage(path + "/.") // through a link, if path is one
	}
	return file, err
}

// holds reports whether folder is the absolute path, or above it.
func holds(folder os.FileInfo, path string) bool {
	info, err := os.Stat(path)
	return err == nil && os.SameFile(info, folder) || path != "/" && holds(folder, filepath.Dir(path))
}

func (f attachment) copyTo(dir *workspace.Dir) error {
	name := workspace.Display(f.name)
	if !f.info.IsDir() {
		file, err := os.Open(f.path)
		if err != nil {
			return err
		}
		defer file.Close()
		return dir.WriteFile(name, file, f.info.Mode().Perm()|0o600)
	}
	source, err := workspace.OpenDir(f.path, -1, -1)
	if err != nil {
		return err
	}
	defer source.Close()
	if err := dir.Mkdir(name); err != nil {
		return err
	}
	target, err := dir.Sub(name)
	if err != nil {
		return err
	}
	defer target.Close()
	return target.CopyFrom(source)
}

// sourceFinder picks out the attached files that a compiler must be told of.
type sourceFinder struct {
	language *language.Language
	main     os.FileInfo

	sources []runner.Source
	// copiesOfMain would be compiled as a second main.
	copiesOfMain []string
}

func (s *sourceFinder) search(file attachment) error {
	if !file.info.IsDir() {
		return s.add(file.path, file.name, file.info)
	}
	return fs.WalkDir(os.DirFS(file.path), ".", func(below string, entry fs.DirEntry, err error) error {
		if err != nil || !entry.Type().IsRegular() || !s.language.IsSource(below) {
			return err
		}
		info, err := entry.Info()
		if err != nil {
			return err
		}
		return s.add(filepath.Join(file.path, below), filepath.Join(file.name, below), info)
	})
}

func (s *sourceFinder) add(path, name string, info os.FileInfo) error {
	isMain := os.SameFile(info, s.main)
	switch {
	case name == s.language.File && !isMain:
		return fmt.Errorf("%s cannot be placed: the code itself is saved as %s", path, name)
	case len(s.language.Compile) == 0 || !s.language.IsSource(name):
	case isMain:
		s.copiesOfMain = append(s.copiesOfMain, workspace.Display(name))
	default:
		content, err := readText(path)
		s.sources = append(s.sources, runner.Source{Path: workspace.Display(name), Content: content})
		return err
	}
	return nil
}

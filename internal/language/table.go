// Package language says how each language's code is built and run, and how its packages are installed.
// It only describes commands: the runner runs them.
package language

import (
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"strings"
)

// Definition is a language, in the form that an operator writes.
type Definition struct {
	Aliases []string `yaml:"aliases"`
	Image   string   `yaml:"image"`
	// File is the name that the code is saved under.
	File string `yaml:"file"`
	// Compile runs in the code's directory, and Run in /workspace with the job's arguments added.
	Compile Command           `yaml:"compile"`
	Run     Command           `yaml:"run"`
	Env     map[string]string `yaml:"env"`
	// Installer names what installs its dependencies, if anything does.
	Installer string `yaml:"installer"`
	// WarmUp runs once for each image, and what it writes becomes a layer.
	WarmUp Command `yaml:"warm_up"`
}

// Language is an entry of a Table.
type Language struct {
	Definition
	Name string
	// Driver is set where the interpreter can be started ahead.
	Driver *Driver
}

// Table holds the built-in languages and the operator's.
type Table struct {
	byName map[string]*Language // aliases too
	all    []*Language
}

// NewTable lays the operator's definitions, then the operator's images, over the built-in languages.
// A definition with a built-in name changes only the fields that it sets.
func NewTable(definitions map[string]Definition, images map[string]string) (*Table, error) {
	t := &Table{byName: map[string]*Language{}}
	for _, l := range builtIn() {
		if err := t.add(l); err != nil {
			return nil, err
		}
	}
	for _, name := range slices.Sorted(maps.Keys(definitions)) {
		if err := t.define(fold(name), definitions[name]); err != nil {
			return nil, fmt.Errorf("languages.%s: %w", name, err)
		}
	}
	for name, image := range images {
		l, err := t.Lookup(name)
		if err != nil {
			return nil, fmt.Errorf("images: %w", err)
		}
		if l.Image = strings.TrimSpace(image); l.Image == "" {
			return nil, fmt.Errorf("images.%s is empty", name)
		}
	}
	return t, nil
}

func (t *Table) define(name string, def Definition) error {
	l := t.byName[name]
	if l == nil {
		l = &Language{Name: name}
	}
	l.merge(def)
	switch {
	case l.Image == "":
		return errors.New("image is missing")
	case l.File == "" || l.File != path.Base(l.File) || strings.HasPrefix(l.File, "."):
		return fmt.Errorf("file must be a plain name such as main.rs, not %q", l.File)
	case len(l.Run) == 0:
		return errors.New("run is missing")
	case l.Installer != "" && installers()[l.Installer] == nil:
		return fmt.Errorf("installer %q is not one of %s", l.Installer, strings.Join(slices.Sorted(maps.Keys(installers())), ", "))
	}
	return t.add(l)
}

func (l *Language) merge(def Definition) {
	l.Aliases = append(l.Aliases, def.Aliases...)
	override(&l.Image, def.Image)
	override(&l.File, def.File)
	override(&l.Installer, def.Installer)
	override(&l.Compile, def.Compile)
	override(&l.Run, def.Run)
	override(&l.WarmUp, def.WarmUp)
	if l.Env == nil {
		l.Env = map[string]string{}
	}
	maps.Copy(l.Env, def.Env)
	if len(def.Run)+len(def.Compile) > 0 {
		l.Driver = nil // it knows the built-in command only
	}
}

func override[T string | Command](field *T, value T) {
	if len(value) > 0 {
		*field = value
	}
}

func (t *Table) add(l *Language) error {
	for _, name := range append([]string{l.Name}, l.Aliases...) {
		if other := t.byName[fold(name)]; other != nil && other != l {
			return fmt.Errorf("the name %q already means %s", name, other.Name)
		}
		t.byName[fold(name)] = l
	}
	if !slices.Contains(t.all, l) {
		t.all = append(t.all, l)
	}
	return nil
}

// Lookup finds a language by any of its names, in any letter case.
func (t *Table) Lookup(name string) (*Language, error) {
	if l := t.byName[fold(name)]; l != nil {
		return l, nil
	}
	return nil, fmt.Errorf("unknown language %.40q: use one of %s", name, strings.Join(t.Names(), ", "))
}

// ByExtension finds the language of a file from its extension, such as ".py".
func (t *Table) ByExtension(ext string) (*Language, bool) {
	for _, l := range t.all {
		if ext != "" && l.IsSource(ext) {
			return l, true
		}
	}
	return nil, false
}

// Names lists the languages, sorted.
func (t *Table) Names() []string {
	names := make([]string, len(t.all))
	for i, l := range t.all {
		names[i] = l.Name
	}
	slices.Sort(names)
	return names
}

// IsSource reports whether a file's extension is the main file's, or one of the language's names.
func (l *Language) IsSource(name string) bool {
	ext := fold(path.Ext(name))
	return ext == fold(path.Ext(l.File)) || ext != "" && (ext[1:] == l.Name || slices.Contains(l.Aliases, ext[1:]))
}

func fold(name string) string { return strings.ToLower(strings.TrimSpace(name)) }

// ForShell describes the image that shell lines run in, which is Python's unless one is named. It is warmed up
// and gets its packages like the language whose image it is, or else like Python's.
func (t *Table) ForShell(image string) *Language {
	like := t.byName["python"]
	if i := slices.IndexFunc(t.all, func(l *Language) bool { return l.Image == image }); i >= 0 {
		like = t.all[i]
	}
	shell := &Language{Name: "exec", Definition: like.Definition}
	shell.Compile, shell.Run = nil, Command{"/bin/sh", "-c"}
	override(&shell.Image, image)
	return shell
}

// All returns every language.
func (t *Table) All() []*Language { return slices.Clone(t.all) }

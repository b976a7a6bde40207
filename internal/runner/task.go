package runner

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/sandboxd/sandboxd/internal/cgroups"
	"github.com/sandboxd/sandboxd/internal/language"
	"github.com/sandboxd/sandboxd/internal/workspace"
)

// Limits of a job. The last two are the kernel's, less a margin.
const (
	maxSources    = 1000
	maxCodeBytes  = 32 << 20
	maxStrings    = 4096
	maxStringSize = 128<<10 - 1
	maxExecBytes  = 1 << 20
)

// minMemory is Docker's least too. The agent needs some of it.
const minMemory = 6 << 20

// task is a job that was checked, with the operator's settings filled in.
type task struct {
	*Job
	runner   *Runner
	lang     *language.Language
	files    map[string]string // the code, by path
	sources  []string          // the files that are in the language, the main one first
	deps     language.Deps
	registry map[string]string // the variables that the install sees
	env      []string
	hasSlot  bool
	network  bool
	limits   cgroups.Limits
	result   Result
}

// refusal is an error whose text is all the caller's to read.
type refusal struct {
	kind error
	text string
}

func (e refusal) Error() string { return e.text }
func (e refusal) Unwrap() error { return e.kind }

func invalid(format string, args ...any) error {
	return refusal{ErrInvalid, fmt.Sprintf(format, args...)}
}

func tooLarge(format string, args ...any) error {
	return refusal{ErrTooLarge, fmt.Sprintf(format, args...)}
}

func (r *Runner) newTask(job *Job) (*task, error) {
	t := &task{Job: job, runner: r, result: Result{Files: []File{}}}
	for _, check := range []func() error{t.checkREPL, t.checkCode, t.checkLimits, t.checkNetwork, t.checkEnv, t.checkCases} {
		if err := check(); err != nil {
			return nil, err
		}
	}
	var err error
	if t.deps, err = t.lang.Resolve(t.Deps, t.DepsFile, t.files); err != nil {
		return nil, invalid("%v", err)
	}
	if in := t.lang.PackageManager(); in != nil {
		t.registry = map[string]string{}
		for _, name := range in.Variables {
			if value, ok := t.Env[name]; ok {
				t.registry[name] = value
			}
		}
	}
	return t, nil
}

func (t *task) checkCode() (err error) {
	r := t.runner
	if t.Command != "" {
		t.lang = r.exec
		return checkStrings("the command", []string{t.Command})
	}
	name := cmp.Or(strings.TrimSpace(t.Language), r.Config.DefaultLanguage)
	if name == "" {
		return invalid("no language is given, and default_language is not set: use one of %s", strings.Join(r.languages.Names(), ", "))
	}
	if t.lang, err = r.languages.Lookup(name); err != nil {
		return invalid("%v", err)
	}
	size := len(t.Code)
	for _, source := range t.Sources {
		size += len(source.Content)
	}
	if len(t.Sources) > maxSources || size > maxCodeBytes {
		return tooLarge("the code may be at most %d sources and %d bytes", maxSources, maxCodeBytes)
	}

	t.result.Install = &Install{}
	t.files, t.sources = map[string]string{t.lang.File: language.Clean(t.Code)}, []string{t.lang.File}
	for _, source := range t.Sources {
		path, err := workspace.Clean(source.Path)
		if err != nil || path == "." || path == "" {
			return invalid("source path %.80q must name a file below the code's directory", source.Path)
		}
		if _, taken := t.files[path]; taken {
			return invalid("two files of the code would be saved as %.80q", path)
		}
		if t.files[path] = source.Content; t.lang.IsSource(path) { // others may be data, which stays as it is
			t.files[path], t.sources = language.Clean(source.Content), append(t.sources, path)
		}
	}
	return nil
}

func (t *task) checkLimits() error {
	c := t.runner.Config
	t.limits = t.runner.limits()
	switch {
	case t.Timeout <= 0 || t.CPUTime < 0:
		return invalid("a time limit must be above zero")
	case t.Memory != 0 && (t.Memory < minMemory || t.Memory > c.Memory):
		return invalid("memory must be from %s to the operator's %s", size(minMemory), size(c.Memory))
	case t.Pids < 0 || t.Pids > c.PidsLimit:
		return invalid("pids_limit must be from 1 to the operator's %d", c.PidsLimit)
	}
	t.limits.Memory, t.limits.Pids = cmp.Or(t.Memory, c.Memory), cmp.Or(t.Pids, c.PidsLimit)
	return nil
}

// limits are the operator's.
func (r *Runner) limits() cgroups.Limits {
	return cgroups.Limits{Memory: r.Config.Memory, CPUs: r.Config.CPUs, Pids: r.Config.PidsLimit}
}

const bridge = "bridge"

func (t *task) checkNetwork() error {
	c := t.runner.Config
	network := cmp.Or(strings.ToLower(strings.TrimSpace(t.Network)), c.Network)
	switch t.network = network == bridge; {
	case !t.network && network != "none":
		return invalid("network must be none or bridge, not %.40q", t.Network)
	case t.network && c.Network != bridge && !c.AllowNetworkOverride && !t.Trusted:
		return invalid("this job may not ask for a network: allow_network_override is false")
	}
	return nil
}

func (t *task) checkEnv() error {
	for _, name := range slices.Sorted(maps.Keys(t.Env)) {
		if name == "" || strings.Contains(name, "=") {
			return invalid("%.80q cannot be the name of a variable", name)
		}
		t.env = append(t.env, name+"="+t.Env[name])
	}
	return cmp.Or(checkStrings("the variables", t.env), checkStrings("the arguments", t.Args))
}

// checkStrings refuses what execve would.
func checkStrings(what string, list []string) error {
	total := 0
	for _, s := range list {
		switch total += len(s); {
		case strings.ContainsRune(s, 0):
			return invalid("%s may not hold a NUL character", what)
		case len(s) > maxStringSize || len(list) > maxStrings || total > maxExecBytes/2:
			return tooLarge("%s may be at most %d strings, of %d bytes each and %d in all", what, maxStrings, maxStringSize, maxExecBytes/2)
		}
	}
	return nil
}

package language

import (
	"fmt"
	"io/fs"
	"net/url"
	"regexp"
	"slices"
	"strings"
	"sync"
)

// Deps is a set of dependencies. With the image and the registry settings, it is all that an install sees.
type Deps struct {
	Packages []string
	// File is the text of the language's own dependency file.
	File string
	// Imports are the packages outside the standard library that a Go program imports.
	Imports []string
}

// Empty reports whether there is nothing to install.
func (d Deps) Empty() bool { return len(d.Packages)+len(d.File)+len(d.Imports) == 0 }

// Request is what an installer makes its plan from.
type Request struct {
	Deps
	// Base lists the operator's packages, which a lower layer already holds.
	Base []string
	// Mirror gives the URL of the operator's mirror of a kind, or "".
	Mirror func(kind string) string
	Image  fs.FS
	// CABundle is the path of the host's certificates in the sandbox.
	CABundle string
}

// Plan is an install: files for an empty /workspace, and commands to run there in turn as the sandbox's root.
type Plan struct {
	Files map[string]string
	Env   []string
	Steps []Command
}

// Installer is one package manager.
type Installer struct {
	Name string
	// FileName is that of its dependency file, or "" if it takes a list only.
	FileName string
	// Variables are the job's that choose a registry. The install sees them, and they are part of its key.
	Variables []string
	// Mirrors are the kinds of mirror that it may use.
	Mirrors []string
	// Privileged installers change owners and users, and so keep a few capabilities.
	Privileged bool
	// Pinned reports whether every dependency names one version, so that the result need not expire.
	Pinned func(Deps) bool
	Plan   func(Request) (Plan, error)
}

var installers = sync.OnceValue(func() map[string]*Installer {
	all := map[string]*Installer{}
	for _, in := range []*Installer{pip(), npm(), goModules(), gem(), system()} {
		all[in.Name] = in
	}
	return all
})

// PackageManager returns the language's installer, or nil.
func (l *Language) PackageManager() *Installer { return installers()[l.Installer] }

// Resolve checks a job's dependencies, and adds those that its code implies. Sources maps paths to contents.
func (l *Language) Resolve(lists []string, file string, sources map[string]string) (Deps, error) {
	packages, err := ParsePackages(lists...)
	if err != nil {
		return Deps{}, err
	}
	if len(file) > MaxDepsBytes {
		return Deps{}, fmt.Errorf("the dependency file is over %d bytes", MaxDepsBytes)
	}
	deps := Deps{Packages: packages}
	if file != "" {
		deps.File = strings.TrimSpace(cleanLines(file))
	}
	in := l.PackageManager()
	switch {
	case in == nil && !deps.Empty():
		return Deps{}, fmt.Errorf("dependencies are not supported for %s: use an image that has them", l.Name)
	case in != nil && in.FileName == "" && deps.File != "":
		return Deps{}, fmt.Errorf("a dependency file is not supported for %s: give a list of packages", l.Name)
	case in != nil && in.Name == "go":
		return withImports(deps, sources)
	}
	return deps, nil
}

// MirrorEnv points pip, npm and Go at the operator's mirrors.
func MirrorEnv(mirror func(kind string) string) []string {
	var env []string
	if index, err := url.Parse(mirror("pip")); err == nil && index.Host != "" {
		env = append(env, "PIP_INDEX_URL="+index.String())
		if index.Scheme == "http" { // pip would ignore it otherwise
			env = append(env, "PIP_TRUSTED_HOST="+index.Host)
		}
	}
	if registry := mirror("npm"); registry != "" {
		env = append(env, "NPM_CONFIG_REGISTRY="+registry)
	}
	if proxy := mirror("go"); proxy != "" {
		env = append(env, "GOPROXY="+proxy)
	}
	return env
}

// matching returns a test of whether all names match a pattern, which is compiled when first needed.
func matching(pattern string) func(names []string) bool {
	re := sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(pattern) })
	return func(names []string) bool {
		return !slices.ContainsFunc(names, func(name string) bool { return !re().MatchString(name) })
	}
}

package language

import (
	"fmt"
	"go/parser"
	"go/token"
	"slices"
	"strconv"
	"strings"
)

// goModule is the module's name when the job brings no go.mod.
const goModule = "sandbox"

// maxImportsBytes is how far into a file its imports are looked for. A syntax tree is thirty times its text.
const maxImportsBytes = 256 << 10

const goPrepare = `set -e; mkdir -p ` + DepsDir + `; rm -f ` + DepsDir + `/go.*; cp ./* ` + DepsDir + `; cd ` + DepsDir + `
[ -f go.mod ] || go mod init ` + goModule + ` 2>/dev/null`

// A name in the list may be a module with no package at its root, so installing it may fail.
// So may the build, which only fills the cache: an import can be for another platform.
const goFinish = goPrelude + `cd ` + DepsDir + `
for p; do GOBIN=/usr/local/bin go install -mod=mod "${p%@*}" 2>/dev/null || true; done
mkdir /tmp/stub; mv go.* stub.go /tmp/stub; cd /tmp/stub
go mod tidy
go build . || true
touch go.sum; cp go.mod go.sum ` + DepsDir + `
` + goSealCache

func goModules() *Installer {
	exact := matching(`@v\d+\.\d+\.\d+`)
	return &Installer{
		Name: "go", FileName: "go.mod", Mirrors: []string{"go"},
		Variables: []string{"GOPROXY", "GOPRIVATE", "GONOPROXY", "GOSUMDB", "GONOSUMDB", "GOINSECURE"},
		Pinned: func(d Deps) bool {
			named := append(strings.Fields(d.File), d.Packages...)
			return exact(d.Packages) && !slices.ContainsFunc(d.Imports, func(pkg string) bool {
				return !slices.ContainsFunc(named, func(module string) bool {
					module, _, _ = strings.Cut(module, "@")
					return Within(pkg, module)
				})
			})
		},
		Plan: func(r Request) (Plan, error) {
			var stub strings.Builder
			stub.WriteString("package stub\n")
			for _, pkg := range r.Imports {
				fmt.Fprintf(&stub, "import _ %q\n", pkg)
			}
			plan := Plan{Files: map[string]string{"stub.go": stub.String()}, Steps: []Command{shell(goPrepare)}}
			if r.File != "" {
				plan.Files["go.mod"] = r.File + "\n"
			}
			if packages := slices.Concat(r.Base, r.Packages); len(packages) > 0 {
				plan.Steps = append(plan.Steps, append(Command{"go", "get", "-C", DepsDir, "--"}, packages...))
			}
			plan.Steps = append(plan.Steps, shell(goFinish, r.Packages...))
			return plan, nil
		},
	}
}

// withImports adds what the code imports from other modules. The install gets these names, never the code.
func withImports(deps Deps, sources map[string]string) (Deps, error) {
	if deps.File == "" {
		deps.File = strings.TrimSpace(cleanLines(sources["go.mod"]))
	}
	if len(deps.File) > MaxDepsBytes {
		return Deps{}, fmt.Errorf("go.mod is over %d bytes", MaxDepsBytes)
	}
	own := goModule
	for line := range strings.Lines(deps.File) {
		if words := strings.Fields(line); len(words) > 1 && words[0] == "module" {
			own = strings.Trim(words[1], `"`)
		}
	}
	for name, code := range sources {
		if !strings.HasSuffix(name, ".go") || strings.HasSuffix(name, "_test.go") {
			continue
		}
		// The compiler reports bad syntax better than we could.
		file, _ := parser.ParseFile(token.NewFileSet(), name, code[:min(len(code), maxImportsBytes)], parser.ImportsOnly|parser.SkipObjectResolution)
		for _, spec := range file.Imports {
			pkg, _ := strconv.Unquote(spec.Path.Value)
			host, _, _ := strings.Cut(pkg, "/")
			if strings.Index(host, ".") > 0 && !Within(pkg, own) {
				deps.Imports = append(deps.Imports, pkg)
			}
		}
		slices.Sort(deps.Imports)
		if deps.Imports = slices.Compact(deps.Imports); len(deps.Imports) > MaxPackages {
			return Deps{}, fmt.Errorf("the code imports more packages of other modules than the %d allowed", MaxPackages)
		}
	}
	return deps, nil
}

// Within reports whether a path, of a package or a file, is dir or lies below it.
func Within(name, dir string) bool { return name == dir || strings.HasPrefix(name, dir+"/") }

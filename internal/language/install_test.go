package language

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"testing/fstest"
)

func lookup(t *testing.T, name string) *Language {
	t.Helper()
	table, err := NewTable(nil, nil)
	if err != nil {
		t.Fatal(err)
	}
	l, err := table.Lookup(name)
	if err != nil {
		t.Fatal(err)
	}
	return l
}

func TestOnlyExactVersionsArePinned(t *testing.T) {
	for _, c := range []struct {
		language, list, file string
		pinned               bool
	}{
		{"python", "a==1.0", "# note\nb==2 ; os_name == 'posix'\n", true},
		{"python", "", "# note\rb>=2\r", false},
		{"python", "a==1.*", "", false},
		{"python", "a==1.0", "b>=2", false},
		{"node", "@s/a@1.2.3", `{"dependencies": {"b": "2.0.0"}}`, true},
		{"node", "a@1", "", false},
		{"node", "", `{"dependencies": {"b": "^2.0.0"}}`, false},
		{"ruby", "a:1.0", "", true},
		{"ruby", "a", "", false},
		{"bash", "jq=1.7", "", true},
		{"bash", "jq>=1.7", "", false},
		{"go", "example.com/a@v1.0.0", "", true},
		{"go", "example.com/a@latest", "", false},
	} {
		l := lookup(t, c.language)
		deps, err := l.Resolve([]string{c.list}, c.file, nil)
		if got := l.PackageManager().Pinned(deps); err != nil || got != c.pinned {
			t.Errorf("%+v: pinned is %v, %v", c, got, err)
		}
	}
}

func TestGoInstallsOnlyOtherModulesImports(t *testing.T) {
	deps, err := lookup(t, "go").Resolve(nil, "", map[string]string{
		"go.mod":       "module example.com/mine\n",
		"main.go":      `package main; import ("fmt"; "example.com/mine/lib"; _ "example.com/mineral")`,
		"lib/lib.go":   `package lib; import "example.com/b"; func broken(`,
		"main_test.go": `package main; import "example.com/tests"`,
	})
	if want := []string{"example.com/b", "example.com/mineral"}; err != nil || !slices.Equal(deps.Imports, want) {
		t.Errorf("got %q, %v; want %q", deps.Imports, err, want)
	}
}

func TestApkTakesTheMirror(t *testing.T) {
	plan, err := lookup(t, "bash").PackageManager().Plan(Request{
		Deps:   Deps{Packages: []string{"jq"}},
		Mirror: func(kind string) string { return "http://" + kind + ".example/" },
		Image:  fstest.MapFS{"etc/apk/repositories": {Data: []byte("https://cdn.example/alpine/v3.20/main\n")}},
	})
	if err != nil {
		t.Fatal(err)
	}
	if got := plan.Files["etc/apk/repositories"]; got != "http://apk.example/v3.20/main\n" {
		t.Errorf("the repositories are %q", got)
	}
	if got := strings.Join(plan.Steps[0], " "); !strings.HasPrefix(got, "apk add ") || !strings.HasSuffix(got, " -- jq") {
		t.Errorf("the command is %q", got)
	}
}

func TestAptsMirrorStandsForTheMainArchiveOnly(t *testing.T) {
	const name = "etc/apt/sources.list.d/debian.sources"
	plan, err := lookup(t, "bash").PackageManager().Plan(Request{
		Mirror: func(string) string { return "http://mirror.example/$1" },
		Image:  fstest.MapFS{name: {Data: []byte("URIs: http://cdn.example/debian\nURIs: http://cdn.example/debian-security\n")}},
	})
	if got := plan.Files[name]; err != nil || got != "URIs: http://mirror.example/$1\nURIs: http://cdn.example/debian-security\n" {
		t.Errorf("the sources are %q, %v", got, err)
	}
}

func TestGoImportsHaveLimits(t *testing.T) {
	code := "package main\n"
	for i := range MaxPackages + 1 {
		code += fmt.Sprintf("import _ \"example.com/p%d\"\n", i)
	}
	for want, sources := range map[string]map[string]string{
		"500 allowed":    {"main.go": code},
		"go.mod is over": {"go.mod": strings.Repeat("//\n", MaxDepsBytes)},
	} {
		if _, err := lookup(t, "go").Resolve(nil, "", sources); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestOddImagesDoNotHoldAnInstallUp(t *testing.T) {
	dir := t.TempDir()
	lists := filepath.Join(dir, "etc/apt/sources.list.d")
	if err := errors.Join(os.MkdirAll(filepath.Dir(lists), 0o755), syscall.Mkfifo(lists, 0o644)); err != nil {
		t.Fatal(err)
	}
	many := fstest.MapFS{}
	for i := range maxSourceLists + 1 {
		many[fmt.Sprint("etc/apt/sources.list.d/", i)] = &fstest.MapFile{}
	}
	image, err := os.OpenRoot(dir)
	if err != nil {
		t.Fatal(err)
	}
	defer image.Close()
	plan, none := lookup(t, "bash").PackageManager().Plan, func(string) string { return "" }
	if _, err := plan(Request{Image: image.FS(), Mirror: none}); err != nil {
		t.Errorf("with a FIFO: %v", err)
	}
	if _, err := plan(Request{Image: many, Mirror: none}); err == nil || !strings.Contains(err.Error(), "more than 64 files") {
		t.Errorf("with many lists: %v", err)
	}
}

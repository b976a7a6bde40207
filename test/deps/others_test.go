package deps

import (
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strings"
	"testing"

	"github.com/sandboxd/sandboxd/internal/sandboxtest"
)

// Ruby builds the gem and the entry for its index.
const buildGem = `require "rubygems/package"
require "zlib"
Dir.mkdir("lib"); Dir.mkdir("bin")
File.write("lib/greet.rb", "GREETING = 'hello'")
File.write("bin/greet", "require 'greet'; puts GREETING.upcase")
spec = Gem::Specification.new("greet", "1.0") { _1.summary = "s"; _1.authors = ["tests"]; _1.files = ["lib/greet.rb"]; _1.executables = ["greet"] }
Gem::Package.build(spec, true, false, "artifacts/greet-1.0.gem")
File.binwrite("artifacts/greet-1.0.gemspec.rz", Zlib.deflate(Marshal.dump(spec)))`

func TestGem(t *testing.T) {
	x := newIndex(t)
	server := sandboxtest.New(t, "mirrors: {gem: '"+signedIn(x.URL)+"'}").Serve()
	built := server.Run("", request{Language: "ruby", Code: buildGem})
	if len(built.Files) != 2 {
		t.Fatal(built)
	}
	x.put("/gems/greet-1.0.gem", built.Files[0].Content)
	x.put("/quick/Marshal.4.8/greet-1.0.gemspec.rz", built.Files[1].Content)
	x.put("/", []byte("index"))
	x.put("/versions", []byte("---\ngreet 1.0 0\n"))
	x.put("/info/greet", []byte("---\n1.0 |checksum:0\n"))

	job := request{Language: "ruby", Code: "require 'greet'; puts GREETING; system('greet')", Deps: []string{"greet:1.0"}}
	check(t, server.Run("", job), "hello\nHELLO\n", false)
	check(t, server.Run(sandboxtest.Identity(t), job), "hello\nHELLO\n", true)
}

func TestNpm(t *testing.T) {
	sandboxtest.NeedTypeScript(t)
	server := sandboxtest.NewFresh(t, "exec_image: "+sandboxtest.Image(t, "node")+"\nmirrors: {npm: '"+client(t, "npm", "config", "get", "registry")+"'}").Serve()
	identity := sandboxtest.Identity(t)
	job := request{Language: "ts", Code: "import { z } from 'zod'\nconst n: number = z.number().parse(1)\nconsole.log(n)", Deps: []string{"zod@3.23.8"}}
	check(t, server.Run("", job), "1\n", false)
	check(t, server.Run(identity, job), "1\n", true)
	job.Language, job.Code = "node", "console.log(require('zod').z.string().parse('a'))"
	check(t, server.Run("", job), "a\n", true)

	job = request{
		Language: "js", DepsFile: "\uFEFF{\r\n\"dependencies\": {\"semver\": \"7.6.3\"}}", Deps: []string{"zod@3.23.8"},
		Code: "import { execSync } from 'child_process'\nawait import('zod')\nconsole.log(execSync('semver -i 1.0.0').toString().trim())",
	}
	check(t, server.Run("", job), "1.0.1\n", false)
	check(t, server.Exec(identity, request{Command: "node -p 'typeof require(\"zod\")'", Deps: []string{"zod@3.23.8"}}), "object\n", true)

	// A REPL that looked for a package in vain finds it once it is installed.
	job = request{Language: "node", REPL: "main", Code: "var x = 1; await import('zod').catch(() => {}); require('zod')"}
	if reply := server.Run(identity, job); !strings.Contains(reply.Stderr, "Cannot find module") {
		t.Errorf("got %v", reply)
	}
	job.Code, job.Deps = "import { z } from 'zod'\nz.number().parse(x) + require('zod').z.number().parse(1)", []string{"zod@3.23.8"}
	check(t, server.Run(identity, job), "2\n", true)
}

func TestNpmInAWorkspace(t *testing.T) {
	env := sandboxtest.New(t, "network: bridge\nexec_image: "+sandboxtest.Image(t, "node"))
	env.Vars = []string{"RUNBOX_NPM_REGISTRY=" + client(t, "npm", "config", "get", "registry")}
	server, identity := env.Serve(), sandboxtest.Identity(t)
	if reply := server.Exec(identity, request{Command: "npm install -g --no-audit semver@7.6.3"}); reply.ExitCode != 0 {
		t.Fatal(reply)
	}
	if reply := server.Exec(identity, request{Command: `command -v semver; node -p 'require("semver").major("2.0.0")'`}); reply.Stdout != "/workspace/.local/bin/semver\n2\n" {
		t.Errorf("got %v", reply)
	}
}

func TestGoModules(t *testing.T) {
	proxy, _, _ := strings.Cut(client(t, "go", "env", "GOPROXY"), ",")
	sums, _, _ := strings.Cut(client(t, "go", "env", "GOSUMDB"), "+")
	env := sandboxtest.New(t, "mirrors: {go: '"+proxy+"'}\negress_allow: ['"+sums+"']")
	env.Pull("go")
	server := env.Serve()
	program := func(expression string) request {
		return request{Language: "go", Code: "package main\nimport (\"fmt\"; \"github.com/google/uuid\")\nfunc main() { fmt.Println(" + expression + ") }"}
	}
	// Importing is enough, and another program with the same imports shares the layer.
	if reply := server.Run("", program("len(uuid.NewString())")); reply.Stdout != "36\n" {
		t.Errorf("got %v", reply)
	}
	check(t, server.Run(sandboxtest.Identity(t), program("uuid.New().Version()")), "VERSION_4\n", true)

	other := program("uuid.Nil")
	other.Sources = []sandboxtest.Source{{Path: "tools.go", Content: "//go:build tools\npackage main\nimport _ \"golang.org/x/sys/plan9\""}}
	other.Deps = []string{"golang.org/x/sys@v0.30.0"}
	if reply := server.Run("", other); reply.ExitCode != 0 {
		t.Errorf("with an import for another platform: %v", reply)
	}

	// Version 7 came in v1.5.0.
	old := program("uuid.NewV7 != nil")
	old.DepsFile = "module example.com/mine\r\n\r\ngo 1.22\r\n\r\nrequire github.com/google/uuid v1.3.0\r\n"
	if reply := server.Run("", old); reply.Reason != "compile_failed" || !strings.Contains(reply.Stderr, "undefined: uuid.NewV7") {
		t.Errorf("with a go.mod: %v", reply)
	}
	old.DepsFile, old.Deps = "", []string{"github.com/google/uuid@v1.4.0"}
	if reply := server.Run("", old); !strings.Contains(reply.Stderr, "undefined: uuid.NewV7") {
		t.Errorf("with a list: %v", reply)
	}
}

func TestApt(t *testing.T) {
	images := "images: {bash: " + sandboxtest.Image(t, "debian") + "}\n"
	env := sandboxtest.New(t, images)
	own := env.Run("grep -rhoE 'https?://[^/ ]+/debian( |$)' /etc/apt/sources.list* | tail -1", "run", "--language", "bash", "-")
	archive, err := url.Parse(strings.TrimSpace(own.Stdout))
	if err != nil || archive.Host == "" {
		t.Fatalf("the image names no archive: %v", own)
	}
	// The mirror is a relay to the image's own archive.
	mirror := httptest.NewServer(&httputil.ReverseProxy{Rewrite: func(r *httputil.ProxyRequest) {
		r.SetURL(&url.URL{Scheme: archive.Scheme, Host: archive.Host})
	}, Transport: http.DefaultTransport})
	defer mirror.Close()
	server := env.With(t, images+"mirrors: {apt: '"+mirror.URL+"/debian'}").Serve()

	// cron's scripts add a group and change owners.
	job := request{Language: "bash", Deps: []string{"jq, cron-daemon-common"}, Code: `jq -n 1+1; stat -c %G /var/spool/cron/crontabs; grep CapEff /proc/self/status; grep -c : /proc/net/dev`}
	want := "2\ncrontab\nCapEff:\t0000000000000000\n1\n"
	check(t, server.Run("", job), want, false)
	check(t, server.Run(sandboxtest.Identity(t), job), want, true)
}

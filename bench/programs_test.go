//go:build bench

package bench

import (
	"crypto/rand"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/opencontainers/cgroups"

	"github.com/sandboxd/sandboxd/internal/sandboxtest"
)

// comparePython times a one-off program through /v1/run.
func comparePython(t *testing.T, launch launcher, code string, r row) {
	t.Helper()
	r.section, r.pause = warm, 100*time.Millisecond
	r.peer = program(t, launch, "python", "main.py", code, "python3")
	r.ours = posting(install(t, "", "python").Serve(), "", sandboxtest.Request{Language: "python", Code: code})
	compare(t, r)
}

func TestPythonPrint(t *testing.T) {
	comparePython(t, bare, pythonPrint.Code, row{work: "`/v1/run` of a Python print, 100 ms apart", samples: 30, want: answer, target: atMost(0.5)})
}

func TestPythonImports(t *testing.T) {
	const code = "import argparse, collections, csv, datetime, decimal, json, logging, pathlib, random, re\nprint(json.dumps(6 * 7))"
	comparePython(t, podman, code, row{work: "`/v1/run` of Python with ten imports", samples: 9, want: answer, target: atMost(0.25)})
}

func TestCPUBound(t *testing.T) {
	const code = "print(sum(i % 7 for i in range(14_000_000)))"
	comparePython(t, bare, code, row{work: "a CPU-bound Python program", samples: 6, want: "42000000\n", target: atMost(1.03)})
}

func TestFileHeavy(t *testing.T) {
	// A sandbox's directory is new each time, so the peer's must be too: one that has grown before fills faster.
	const code = `import os
folder = os.urandom(8).hex()
os.mkdir(folder)
os.chdir(folder)
names = [f"file{i}" for i in range(5000)]
for name in names:
    with open(name, "wb") as f: f.write(b"x" * 4096)
total = 0
for name in names:
    with open(name, "rb") as f: total += len(f.read()) + os.stat(name).st_size
    os.remove(name)
print(total)`
	comparePython(t, bare, code, row{work: "Python writes, reads and deletes 5,000 files", samples: 9, want: "40960000\n", target: atMost(1.15)})
}

func TestNodePrint(t *testing.T) {
	const code = "console.log(6 * 7)"
	compare(t, row{
		section: warm, work: "`/v1/run` of a Node print, 300 ms apart", samples: 15, pause: 300 * time.Millisecond, want: answer, target: atMost(0.2),
		peer: program(t, bare, "node", "main.js", code, "node"),
		ours: posting(install(t, "", "node").Serve(), "", sandboxtest.Request{Language: "node", Code: code}),
	})
}

func TestNewGoProgram(t *testing.T) {
	unseen := func() string {
		return fmt.Sprintf("package main\nimport \"fmt\"\nfunc main() { fmt.Println(len(%q) + 16) }\n", rand.Text()[:26])
	}
	settings := ""
	if !cgroups.IsCgroup2UnifiedMode() { // podman's compilers get every core there, so ours do too
		settings = fmt.Sprint("cpus: ", runtime.NumCPU())
	}
	dir := t.TempDir()
	peer := podman(t, "go", dir).running("go", "run", "main.go")
	peer.before = func() error { return os.WriteFile(filepath.Join(dir, "main.go"), []byte(unseen()), 0o644) }
	srv := install(t, settings, "go").Serve()
	ours := side{run: func(int) (string, error) {
		return stdout(post(srv, "", sandboxtest.Request{Language: "go", Code: unseen()}))
	}}
	expect(t, ours, answer)
	compare(t, row{
		section: warm, work: "`/v1/run` of a Go program never seen before", samples: 3, pause: 100 * time.Millisecond,
		ours: ours, peer: peer, want: answer, target: atMost(0.05),
	})
}

func TestREPL(t *testing.T) {
	srv := install(t, "images: {python: "+sandboxtest.Image(t, "data")+"}", "python").Serve()
	identity := newIdentity(t, srv)
	call := func(code string) side {
		return posting(srv, identity, sandboxtest.Request{Language: "python", REPL: "main", Code: code})
	}
	expect(t, call("import pandas\nframe = pandas.DataFrame({'n': range(42)})"), "")
	compare(t, row{
		section: warm, work: "a REPL call with pandas loaded", samples: 300, target: addsAtMost(3 * time.Millisecond),
		ours: call("assert len(frame) == 42"), peer: posting(srv, identity, execTrue).named("our `/v1/exec` of `true`"),
	})
}

func TestCases(t *testing.T) {
	const code = "#include <stdio.h>\nint main(void) { int n; if (scanf(\"%d\", &n) != 1) return 1; printf(\"%d\\n\", 2 * n); }\n"
	job, want := sandboxtest.Request{Language: "c", Code: code}, ""
	for n := range 100 {
		doubled := fmt.Sprintln(2 * n)
		job.Cases, want = append(job.Cases, sandboxtest.Case{Stdin: fmt.Sprintln(n), ExpectedStdout: &doubled}), want+doubled
	}
	box := bwrap(t, "gcc", filepath.Dir(sandboxtest.WriteFile(t, "main.c", code)))
	srv := install(t, "", "c").Serve()
	compare(t, row{
		section: warm, work: "100 cases of a C program", samples: 9, pause: 100 * time.Millisecond, want: want, target: atMost(1),
		ours: side{run: func(int) (string, error) {
			reply, err := post(srv, "", job)
			var accepted strings.Builder
			for _, c := range reply.Cases {
				if c.Verdict == "accepted" {
					accepted.WriteString(c.Stdout)
				}
			}
			return accepted.String(), err
		}},
		peer: side{name: "the compile and 100 `bwrap` runs", run: func(int) (string, error) {
			all, err := output(box.command(strings.Fields("gcc -O2 -pipe -pthread -I. -o main main.c -lm")))
			for i := 0; i < len(job.Cases) && err == nil; i++ {
				cmd := box.command([]string{"./main"})
				cmd.Stdin = strings.NewReader(job.Cases[i].Stdin)
				var text string
				text, err = output(cmd)
				all += text
			}
			return all, err
		}},
	})
}

// Package interp tests what a code interpreter and a judge rely on: interpreters started ahead, REPLs and cases.
package interp

import (
	"regexp"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/sandboxd/sandboxd/internal/sandboxtest"
)

type request = sandboxtest.Request

var programs = map[string]map[string]string{
	"python": {
		"identity":     "import sys\nprint(__name__, __file__, __spec__, __package__, type(__loader__), sorted(globals()), sys.argv, sys.orig_argv, sys.flags)",
		"paths":        "import sys, os\nprint(sys.path, sys.executable, os.getcwd(), os.listdir(), sorted(sys.path_importer_cache))\nimport site\nprint(site.USER_BASE, site.USER_SITE, site.ENABLE_USER_SITE)",
		"modules":      "import sys\nprint(sorted(sys.modules))",
		"environment":  "import os, subprocess\nprint(sorted(os.environ.items()))\nprint(sorted(subprocess.getoutput('env').split()))",
		"stdin":        "import sys\nprint(input(), sys.stdin.read(), sys.stdin.isatty(), sys.stdout.encoding, sys.stdin.errors)",
		"traceback":    "def f():\n    raise ValueError('x')\nf()",
		"syntax error": "print(1",
		"warning":      "import warnings\nwarnings.warn('w')\nwarnings.warn('d', DeprecationWarning)",
		"exit code":    "import sys\nsys.exit(7)",
		"exit text":    "raise SystemExit('why')",
		"interrupt":    "import os, signal, time\nos.kill(os.getpid(), signal.SIGINT)\ntime.sleep(100)",
		"at exit":      "import atexit, threading, time\natexit.register(print, 'c')\nthreading.Thread(target=lambda: (time.sleep(.1), print('b'))).start()\nclass A:\n    def __del__(self): print('d')\na = A()",
		"stack":        "import inspect\nprint(len(inspect.stack()))\ndef f(n):\n    try: return f(n + 1)\n    except RecursionError: return n\nprint(f(0))",
		"spawn":        "import multiprocessing as m\ndef f(x): return x * 2\nif __name__ == '__main__':\n    with m.get_context('spawn').Pool(1) as p: print(p.map(f, [1]))",
		"pickle":       "import pickle\nclass A: pass\nprint(type(pickle.loads(pickle.dumps(A()))))",
		"descriptors":  "import os\nprint(os.open('/dev/null', 0), os.get_blocking(0), os.get_blocking(1), os.getpgid(0) == os.getpid())",
		"unittest":     "import unittest, io\nclass T(unittest.TestCase):\n    def test(self): pass\nprint(unittest.main(argv=['x'], exit=False, testRunner=unittest.TextTestRunner(io.StringIO())).result)",
		"artifact":     "import os\nopen(os.environ['ARTIFACT_DIR'] + '/a', 'w').write('x')",
	},
	"node": {
		"identity":      "console.log(require.main === module, module.id, __filename, process.argv, process.execArgv, Object.keys(require.cache), module.paths)",
		"module":        "import fs from 'fs'\nconsole.log(import.meta.url, process.argv, await fs.promises.readdir('.'))",
		"globals":       "console.log(Object.keys(globalThis), process.eventNames(), process.cwd())",
		"environment":   "console.log(Object.entries(process.env).sort(), require('child_process').execSync('env | sort').toString())",
		"stdin":         "require('readline').createInterface({input: process.stdin}).on('line', (l) => console.log('got', l))",
		"stdin at once": "console.log(require('fs').readFileSync(0, 'utf8'))",
		"throw":         "function f() { throw new TypeError('x') }\nf()",
		"rejection":     "Promise.reject(new Error('x'))",
		"syntax error":  "console.log(1",
		"exit code":     "process.on('exit', (c) => console.log(c)); process.exitCode = 7",
		"order":         "setImmediate(() => console.log(4)); Promise.resolve().then(() => console.log(3)); process.nextTick(() => console.log(2)); console.log(1)",
		"worker":        "const w = require('worker_threads'); w.isMainThread ? new w.Worker(__filename).on('message', console.log) : w.parentPort.postMessage('hi')",
		"fork":          "process.send ? process.send('hi', () => process.disconnect()) : require('child_process').fork(__filename).on('message', (m) => console.log(m))",
		"large write":   "require('fs').writeFileSync(1, 'x'.repeat(100000)); require('fs').writeFileSync(2, 'x'.repeat(100000))",
		"console":       "console.log('%s %d', 'a', 1, {b: [1]}); console.error('e'); console.table([1]); console.count(); console.group('g'); console.log(new Map([[1, 2]]))",
		"own stdout":    "const write = process.stdout.write.bind(process.stdout); process.stdout.write = (s) => write('>' + s); console.log('a'); console.log(process.stdout.bytesWritten)",
	},
	"typescript": {
		"types": "enum A { B }\nconst n: number = A.B\nconsole.log(n, process.argv)",
		"throw": "type T = {}\nconst f = (x: T): never => { throw new Error('x') }\nf({})",
	},
}

// ahead runs a job until it has met an interpreter that was started ahead.
func ahead(t *testing.T, server *sandboxtest.Server, identity string, job request) (reply sandboxtest.Reply) {
	t.Helper()
	sandboxtest.WaitFor(t, "an interpreter that was started ahead", func() bool {
		before := hits(t, server)
		reply = server.Run(identity, job)
		return hits(t, server) > before
	})
	return reply
}

func hits(t *testing.T, server *sandboxtest.Server) int {
	t.Helper()
	match := regexp.MustCompile(`sandboxd_interpreter_lookups_total\{result="hit"\} (\d+)`).FindSubmatch(server.Do("GET", "/metrics", "", nil).Body)
	if match == nil {
		t.Fatal("the metrics do not count the interpreters")
	}
	n, _ := strconv.Atoi(string(match[1]))
	return n
}

// bothWays returns two servers on one data directory, of which only the first starts interpreters ahead.
func bothWays(t *testing.T) (early, plain *sandboxtest.Server) {
	env := sandboxtest.New(t, "")
	env.Pull("python") // or the two might differ by a warm-up
	return env.Serve(), env.With(t, "start_ahead: 0").Serve()
}

func wantSame(t *testing.T, got, want sandboxtest.Reply) {
	t.Helper()
	if want.Status != 200 || want.Stdout+want.Stderr == "" && want.ExitCode+len(want.Files) == 0 {
		t.Fatalf("the program shows nothing: %v", want)
	}
	if got.Stdout != want.Stdout || got.Stderr != want.Stderr || got.ExitCode != want.ExitCode || got.Reason != want.Reason || len(got.Files) != len(want.Files) {
		t.Errorf("started ahead: %v\nplain: %v", got, want)
	}
}

func TestStartedAheadRunsTheSame(t *testing.T) {
	early, plain := bothWays(t)
	for kind, identity := range map[string]string{"one-off": "", "identity": sandboxtest.Identity(t)} {
		for language, byName := range programs {
			for name, code := range byName {
				t.Run(kind+"/"+language+"/"+name, func(t *testing.T) {
					if language == "typescript" {
						sandboxtest.NeedTypeScript(t)
					}
					job := request{Language: language, Code: code, Args: []string{"a b", "", "é", "-x"}, Stdin: "one\ntwo\n", Env: map[string]string{"A": "b=c", "EMPTY": ""}}
					if language == "node" { // a variable that we add to, and that Node does not read
						job.Env["PYTHONPATH"] = "/x"
					}
					wantSame(t, ahead(t, early.For(t), identity, job), plain.For(t).Run(identity, job))
				})
			}
		}
	}
}

func TestStartedAheadReadsTheJobsPackageFile(t *testing.T) {
	early, plain := bothWays(t)
	job := request{Language: "node", Code: "console.log(typeof require)", Sources: []sandboxtest.Source{{Path: "package.json", Content: `{"type": "module"}`}}}
	wantSame(t, ahead(t, early, "", job), plain.Run("", job))
}

func TestStartedAheadSeesTheWorkspaceAsItIsNow(t *testing.T) {
	early, plain := bothWays(t)
	const (
		fake  = `mkdir -p .local/bin; printf '#!/bin/sh\necho now\n' >.local/bin/$0; chmod +x .local/bin/$0`
		site  = `d=$(python3 -m site --user-site); mkdir -p $d; echo 'import os; print("now")' >$d/a.pth`
		codec = `cp -r $(python3 -c 'import encodings; print(*encodings.__path__)') .; echo 'when = "now"' >>encodings/__init__.py`
	)
	for name, c := range map[string]struct{ language, before, change, code string }{
		"a new module":             {"python", "", `echo 'print("now")' >m.py`, "import m"},
		"a changed sitecustomize":  {"python", `echo 'print("then")' >sitecustomize.py`, `echo 'print("now")' >sitecustomize.py`, "0"},
		"a module of the start":    {"python", "", codec, "import encodings; print(encodings.when)"},
		"the user's packages":      {"python", "", site, "0"},
		"the user's Python":        {"python", "", strings.ReplaceAll(fake, "$0", "python3"), "0"},
		"the user's Node":          {"node", "", strings.ReplaceAll(fake, "$0", "node"), "0"},
		"a new package":            {"node", "", `mkdir -p node_modules/m; echo 'console.log("now")' >node_modules/m/index.js`, "require('m')"},
		"a changed kind of module": {"node", `echo '{"type": "module"}' >package.json`, `echo '{}' >package.json; echo 'module.exports = "now"' >m.js`, "console.log(require('/workspace/m.js'))"},
	} {
		t.Run(name, func(t *testing.T) {
			early, plain, identity := early.For(t), plain.For(t), sandboxtest.Identity(t)
			shell := func(line string) {
				// TZ keeps this job from using up the interpreter, and the pause lets that start before the change.
				if got := early.Run(identity, request{Language: "python", Code: "import os, sys; sys.exit(os.system(sys.argv[1]) != 0)", Args: []string{"sleep 0.3; " + line}, Env: map[string]string{"TZ": "UTC"}}); got.Status != 200 || got.ExitCode != 0 {
					t.Fatal(got)
				}
			}
			shell(c.before)
			ahead(t, early, identity, request{Language: c.language, Code: "0"})
			shell(c.change)
			job := request{Language: c.language, Code: c.code}
			got := early.Run(identity, job)
			if wantSame(t, got, plain.Run(identity, job)); got.Stdout != "now\n" {
				t.Error(got)
			}
		})
	}
}

func TestStartedAheadRunsNothingOfTheWorkspaceBetweenJobs(t *testing.T) {
	server, identity := sandboxtest.New(t, "").Serve(), sandboxtest.Identity(t)
	server.Exec(identity, request{Command: `echo 'open("/workspace/starts", "a").write("x")' >sitecustomize.py`})
	job, runs := request{Language: "python", Code: "import time; time.sleep(0.1); print(len(open('starts').read()))"}, 0
	sandboxtest.WaitFor(t, "three interpreters that were started ahead", func() bool {
		runs++
		if got := server.Run(identity, job); got.Stdout != strconv.Itoa(runs)+"\n" {
			t.Fatalf("job %d: %v", runs, got)
		}
		return hits(t, server) >= 3
	})
}

func TestStartedAheadStartsFromNothingInTheWorkspace(t *testing.T) {
	server, identity := sandboxtest.New(t, "").Serve(), sandboxtest.Identity(t)
	const install = `import os, site
os.makedirs(site.USER_SITE); os.makedirs(".local/bin")
open(site.USER_SITE + "/a.pth", "w").write("import os; os.mkdir('/workspace/ran')")
open(".local/bin/python3", "w").write("#!/bin/sh\nmkdir /workspace/ran"); os.chmod(".local/bin/python3", 0o755)`
	for _, job := range []request{{Language: "python", Code: install}, {Language: "bash", Code: "sleep 0.5; rm -r .local; test ! -e ran"}} {
		if got := server.Run(identity, job); got.Status != 200 || got.ExitCode != 0 {
			t.Fatal(got)
		}
	}
}

func TestStartedAheadReportsItsOwnMemory(t *testing.T) {
	server, identity := sandboxtest.New(t, "").Serve(), sandboxtest.Identity(t)
	ahead(t, server, identity, request{Language: "python", Code: "open('cached', 'wb').write(bytes(100 << 20))"})
	server.Exec(identity, request{Command: "sleep 0.3; rm cached"})
	if got := server.Run(identity, request{Language: "python", Code: "b'x' * (60 << 20)"}); got.MemoryPeakBytes < 55<<20 || got.MemoryPeakBytes > 90<<20 {
		t.Errorf("want a peak of about 60 MiB: %v", got)
	}
}

func TestStartedAheadWritesNothingToTheRoot(t *testing.T) {
	job := request{Language: "python", Code: "import glob; print(glob.glob('/.sandboxd/**/*.pyc', recursive=True))"}
	if got := ahead(t, sandboxtest.New(t, "user: root").Serve(), "", job); got.Stdout != "[]\n" {
		t.Error(got)
	}
}

func TestStartedAheadIsUsedOnce(t *testing.T) {
	server := sandboxtest.New(t, "").Serve()
	for _, identity := range []string{"", sandboxtest.Identity(t)} {
		for language, code := range map[string]string{
			"python": "import random\nprint(random.random(), hash('a'), b'SANDBOXD_AHEAD' in open('/proc/self/environ', 'rb').read())",
			"node":   "console.log(Math.random(), require('fs').readFileSync('/proc/self/environ').includes('SANDBOXD_AHEAD') && 'True')",
		} {
			seen := map[string]bool{}
			for range 4 {
				out := ahead(t, server, identity, request{Language: language, Code: code}).Stdout
				if seen[out] || !regexp.MustCompile(`^0\.\d+ .*True\n$`).MatchString(out) {
					t.Errorf("%s printed %q after %v", language, out, seen)
				}
				seen[out] = true
			}
		}
	}
}

func TestStartUpVariablesTakeEffect(t *testing.T) {
	server := sandboxtest.New(t, "").Serve()
	for _, c := range []struct{ language, code, name, value, want string }{
		{"python", "print(hash('a'))", "PYTHONHASHSEED", "0", "4644417185603328019\n"},
		{"python", "import time; print(time.tzname[0])", "TZ", "XYZ-3", "XYZ\n"},
		{"node", "console.log(typeof gc)", "NODE_OPTIONS", "--expose-gc", "function\n"},
	} {
		job := request{Language: c.language, Code: c.code}
		ahead(t, server, "", job)
		job.Env = map[string]string{c.name: c.value}
		if reply := server.Run("", job); reply.Stdout != c.want {
			t.Errorf("with %s: %v", c.name, reply)
		}
	}
}

func TestOperatorsSearchPathFindsTheJobsFiles(t *testing.T) {
	for dir, identity := range map[string]string{"lib": "", "/workspace/lib": "", "/code/lib": sandboxtest.Identity(t)} {
		server := sandboxtest.New(t, "languages: {python: {env: {PYTHONPATH: "+dir+"}}}").Serve()
		job := request{Language: "python", Code: "import m", Sources: []sandboxtest.Source{{Path: "lib/m.py", Content: "print('found')"}}}
		for range 3 {
			if got := server.Run(identity, job); got.Stdout != "found\n" {
				t.Fatalf("with %s: %v", dir, got)
			}
			time.Sleep(100 * time.Millisecond) // in which an interpreter could start
		}
	}
}

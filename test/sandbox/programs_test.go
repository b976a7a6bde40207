package sandbox

import (
	"net/url"
	"strings"
	"testing"

	"github.com/sandboxd/sandboxd/internal/sandboxtest"
)

// Each is a kind of ordinary program that sandboxes are known to break.
func TestOrdinaryPrograms(t *testing.T) {
	with := func(r request, change func(*request)) request {
		change(&r)
		return r
	}
	in := func(language, code string) request { return request{Language: language, Code: code} }
	server := sandboxtest.New(t, noWarmUp).Serve()
	for name, c := range map[string]struct {
		job  request
		want string
	}{
		"shared memory": {python("import multiprocessing\nprint(multiprocessing.Pool(2).map(abs, [-1, -2]))"), "[1, 2]\n"},
		"who and where": {python(whoAndWhere), "ok\n"},
		"loopback": {python(`import socket
server = socket.create_server(("localhost", 80))
socket.create_connection(("localhost", 80)).sendall(b"hi")
print(server.accept()[0].recv(2), socket.gethostbyname(socket.gethostname()).startswith("127."))`), "b'hi' True\n"},
		// A sandbox has no route, which the first line shows before anything is tried.
		"no network": {python(`import socket
assert len(open("/proc/net/route").readlines()) <= 1
for attempt in lambda: socket.create_connection(("192.0.2.1", 80)), lambda: socket.gethostbyname("example.invalid"):
    try: attempt()
    except OSError as e: print(e.strerror)`), "Network is unreachable\nTemporary failure in name resolution\n"},
		"/dev/stdin":      {with(shell("cat /dev/stdin >/dev/stdout; echo x >/dev/null; head -c4 /dev/urandom | wc -c"), func(r *request) { r.Stdin = "in\n" }), "in\n4\n"},
		"pseudo-terminal": {python("import os, pty\na, b = pty.openpty()\nos.write(a, b'x\\n')\nprint(os.read(b, 2), os.ttyname(b))"), "b'x\\n' /dev/pts/0\n"},
		"threads and ids": {python("import asyncio, uuid\nprint(asyncio.run(asyncio.to_thread(int)), uuid.uuid1().version)"), "0 1\n"},
		"pandas": {with(python("import pandas\nprint(pandas.DataFrame({'a': [1, 2]}).a.sum())"),
			func(r *request) { r.Image = sandboxtest.Image(t, "data") }), "3\n"},
		"another user's archive": {python(`import io, os, tarfile
entry = tarfile.TarInfo("tool")
entry.uid, entry.gid, entry.mode, entry.mtime = 1234, 1234, 0o755, 1000
with tarfile.open("a.tar", "w") as archive: archive.addfile(entry)
tarfile.open("a.tar").extractall(filter="fully_trusted")
print(oct(os.stat("tool").st_mode), os.stat("tool").st_mtime, os.system("tar xf a.tar"))`), "0o100755 1000.0 0\n"},
		"left-over children": {shell("sleep 1000 & setsid sleep 1000 & echo hi"), "hi\n"},
		"orphans": {with(shell("for i in $(seq 500); do (true &) || exit; done; echo done"),
			func(r *request) { r.PidsLimit = 64 }), "done\n"},
		"a closed pipe":    {shell("yes | head -1"), "y\n"},
		"signals to pid 1": {shell("for s in $(seq 64); do kill -$s 1; done; kill -TERM -1 2>/dev/null; echo alive"), "alive\n"},
		"a queued fault":   {python("import ctypes\nprint(ctypes.CDLL(None).sigqueue(1, 11, 0))"), "0\n"},
		"no input":         {python("import sys\nprint(repr(sys.stdin.read()))"), "''\n"},
		"large input":      {with(shell("wc -c"), func(r *request) { r.Stdin = strings.Repeat("x", 5_000_000) }), "5000000\n"},
		"input never read": {with(shell("true"), func(r *request) { r.Stdin = strings.Repeat("x", 1_000_000) }), ""},
		"large source":     {python("n = 0\n" + strings.Repeat("n += 1   \n", 30_000) + "print(n)"), "30000\n"},
		"blank lines":      {shell(`printf '\n\na\n\n\nb'`), "\n\na\n\n\nb"},
		"arguments as text": {with(shell(`printf '[%s]' "$@" "$V"`), func(r *request) {
			r.Args, r.Env = []string{"a b", "$(id)", "", "{file}"}, map[string]string{"V": "`id`\n"}
		}), "[a b][$(id)][][{file}][`id`\n]"},
		"cores in Python":     {python("import os\nprint(os.cpu_count())"), "1\n"},
		"cores in the shell":  {with(shell("nproc; getconf _NPROCESSORS_ONLN"), func(r *request) { r.Image = sandboxtest.Image(t, "debian") }), "1\n1\n"},
		"cores in Node":       {in("node", "const os = require('os'); console.log(os.availableParallelism(), os.cpus().length)"), "1 1\n"},
		"require":             {in("node", "console.log(require('path').basename(__filename))"), "main.js\n"},
		"import and await":    {in("js", "import path from 'node:path'\nconsole.log(await Promise.resolve(path.sep))"), "/\n"},
		"Ruby":                {in("ruby", "puts [1, 2].sum"), "3\n"},
		"PHP":                 {in("php", "<?php echo 1 + 2, PHP_EOL;"), "3\n"},
		"bash if it is there": {with(shell(`a=(1 2); echo ${#a[@]}`), func(r *request) { r.Image = sandboxtest.Image(t, "debian") }), "2\n"},
		"CRLF and a BOM":      {in(" Bash", "\uFEFFif true; then\r\n  echo ok\r\nfi\r\n"), "ok\n"},
		"a BOM in PHP":        {in("PHP", "\uFEFF<?php\r\necho 'ok';\r\n"), "ok"},
		"Python by its name":  {in("Python", "\uFEFFprint('é')\r\n"), "é\n"},
		"sources": {with(python("import lib.two\nprint(lib.two.n)"),
			func(r *request) { r.Sources = []sandboxtest.Source{{Path: "lib/two.py", Content: "n = 2"}} }), "2\n"},
	} {
		t.Run(name, func(t *testing.T) {
			bothKinds(t, anyImage(t, server, c.job), func(d door) { d.prints(c.job, c.want) })
		})
	}
}

// anyImage returns a server that trusts the job's image, as it does those of its languages.
func anyImage(t *testing.T, server *sandboxtest.Server, job request) *sandboxtest.Server {
	if job.Image == "" {
		return server
	}
	return sandboxtest.New(t, noWarmUp+"exec_image: "+job.Image).Serve()
}

const whoAndWhere = `import grp, os, pwd
assert pwd.getpwuid(os.getuid()).pw_name and grp.getgrgid(os.getgid()).gr_name
for folder in os.environ["HOME"], "/tmp", os.environ["ARTIFACT_DIR"], ".":
    open(folder + "/x", "w").close()
open("/dev/stderr", "w").close()
print("ok")`

func TestAnyUser(t *testing.T) {
	script := sandboxtest.WriteFile(t, "x.py", whoAndWhere+"\nprint(os.getuid(), os.getgid())")
	env := sandboxtest.New(t, noWarmUp)
	for user, want := range map[string]string{"1000:1000": "1000 1000", "4321": "4321 0", "nobody": "65534 65534"} {
		if got := env.Run("", "run", "--user", user, script); got.Stdout != "ok\n"+want+"\n" || got.Code != 0 {
			t.Errorf("user %s: %v", user, got)
		}
	}
	for _, user := range []string{"no-such-user", "70000"} {
		if got := env.Run("", "run", "--user", user, script); got.Code != 125 || !strings.Contains(got.Stderr, user) {
			t.Errorf("user %s: %v", user, got)
		}
	}
}

func TestEndsOfPrograms(t *testing.T) {
	bothKinds(t, sandboxtest.New(t, noWarmUp).Serve(), func(d door) {
		if reply := d.ends(python("import os\nos.abort()"), "signal", ""); reply.ExitCode != 134 {
			d.t.Errorf("abort gave %v", reply)
		}
		if reply := d.ends(shell("echo x >/dev/stderr; exit 3"), "exited", ""); reply.ExitCode != 3 || reply.Stderr != "x\n" {
			d.t.Errorf("exit 3 gave %v", reply)
		}
		d.ends(shell("exit 153"), "exited", "")
		d.ends(shell("ulimit -f 1; exec head -c 9999 /dev/zero >small"), "signal", "")
		d.prints(shell("sleep 1000 & setsid sleep 1000 &"), "")
		d.prints(shell("cat /proc/[0-9]*/comm 2>/dev/null | grep -c sleep || true"), "0\n")

		for language, code := range map[string]string{
			"python": "import time\nprint('a')\ntime.sleep(1000)", "ruby": "puts 'a'\nsleep", "node": "console.log('a'); for (;;);",
		} {
			d.run(request{Language: language, Code: "0"}) // the image is there before the clock runs
			if reply := d.run(request{Language: language, Code: code, TimeoutSeconds: 2}); reply.Stdout != "a\n" || reply.Reason != "timeout" {
				d.t.Errorf("%s past its limit gave %v", language, reply)
			}
		}
	})
}

func TestOutput(t *testing.T) {
	bothKinds(t, sandboxtest.New(t, noWarmUp).Serve(), func(d door) {
		long := d.run(python("print('€' * 400_000, end='')\nprint('marker', end='')"))
		head, tail, cut := strings.Cut(long.Stdout, " bytes truncated)…\n")
		if !cut || !long.StdoutTruncated || !strings.HasPrefix(head, "€€") || strings.Trim(tail, "€") != "marker" || strings.ContainsRune(head, '\uFFFD') {
			d.t.Errorf("1.2 MB was cut to %.20q ... %q", long.Stdout, long.Stdout[max(len(long.Stdout)-20, 0):])
		}

		odd := d.run(shell(`printf 'a\377b'; echo content >"$ARTIFACT_DIR/$(printf 'x\377')"`))
		if odd.Stdout != "a\uFFFDb" || len(odd.Files) != 1 {
			d.t.Fatalf("bytes that are not UTF-8 gave %v", odd)
		}
		content := odd.Files[0].Content
		if d.identity != "" {
			content = d.server.Do("GET", "/v1/path?path="+url.QueryEscape(odd.Files[0].Path), d.identity, nil).Body
		}
		if string(content) != "content\n" {
			d.t.Errorf("the file holds %q", content)
		}
	})
}

func TestTypeScript(t *testing.T) {
	sandboxtest.NeedTypeScript(t)
	bothKinds(t, sandboxtest.New(t, noWarmUp).Serve(), func(d door) {
		for range 2 {
			d.prints(request{Language: "typescript", Code: "enum A { B }; console.log(A.B)"}, "0\n")
		}
	})
}

func TestGo(t *testing.T) {
	env := sandboxtest.New(t, noWarmUp)
	env.Pull("go")
	bothKinds(t, env.Serve(), func(d door) {
		reply := d.run(request{Language: "go", Code: `package main
import ("fmt"; "os"; "runtime"; "sandbox/lib")
func main() { for range 1 { fmt.Println(lib.Two, three(), runtime.GOMAXPROCS(0)) }; os.Exit(3) }`, Sources: []sandboxtest.Source{
			{Path: "lib/lib.go", Content: "package lib\nconst Two = 2"}, {Path: "three.go", Content: "package main\nfunc three() int { return 3 }"},
		}})
		if reply.Stdout != "2 3 1\n" || reply.Stderr != "" || reply.ExitCode != 3 || reply.Reason != "exited" {
			d.t.Errorf("os.Exit(3) gave %v", reply)
		}
		reply = d.run(request{Language: "golang", Code: "package main\nfunc main() {"})
		if reply.Reason != "compile_failed" || reply.ExitCode == 0 || !strings.Contains(reply.Stderr, "main.go:2") {
			d.t.Errorf("a syntax error gave %v", reply)
		}
	})
}

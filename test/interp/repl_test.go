package interp

import (
	"bufio"
	"bytes"
	"context"
	"image/png"
	"strings"
	"testing"
	"time"

	"github.com/sandboxd/sandboxd/internal/sandboxtest"
)

// session is one identity's REPL.
type session struct {
	t                        *testing.T
	server                   *sandboxtest.Server
	identity, language, name string
}

func newSession(t *testing.T, server *sandboxtest.Server, language string) session {
	return session{t, server.For(t), sandboxtest.Identity(t), language, "main"}
}

func (s session) send(job request) sandboxtest.Reply {
	s.t.Helper()
	job.Language, job.REPL = s.language, s.name
	reply := s.server.Run(s.identity, job)
	if reply.Status != 200 || reply.REPL == nil {
		s.t.Fatalf("%q gave %v", job.Code, reply)
	}
	return reply
}

func (s session) prints(code, want string) {
	s.t.Helper()
	if reply := s.send(request{Code: code}); reply.Stdout != want || reply.Stderr != "" || reply.ExitCode != 0 || reply.REPL.StateLost {
		s.t.Errorf("%q gave %v\nwant %q", code, reply, want)
	}
}

func (s session) fails(code, want string) {
	s.t.Helper()
	reply := s.send(request{Code: code})
	if reply.ExitCode != 1 || !strings.Contains(reply.Stderr, want) || strings.Contains(reply.Stderr, ".sandboxd") || reply.REPL.StateLost {
		s.t.Errorf("%q gave %v\nwant an error with %q", code, reply, want)
	}
}

// lost checks that the next reply tells of a loss, and the one after it does not.
func (s session) lost(want string) {
	s.t.Helper()
	if state := s.send(request{Code: "0"}).REPL; !state.Fresh || !state.StateLost || !strings.Contains(state.LostReason, want) {
		s.t.Errorf("got %+v, want a loss by %q", *state, want)
	}
	s.prints("0", "0\n")
}

func TestPythonREPL(t *testing.T) {
	s := newSession(t, sandboxtest.New(t, "").Serve(), "python")
	s.prints("import math\nx = 2", "")
	s.prints("print('a')\nmath.floor(x * 1.6)", "a\n3\n")
	s.prints("'text'", "'text'\n")
	s.prints("_, __name__", "('text', '__main__')\n")
	s.fails("x += 1\n1 / 0", "    1 / 0\n")
	s.fails("def (", "SyntaxError")
	s.fails("input()", "EOFError")
	s.prints("import asyncio\nawait asyncio.sleep(0, x)", "3\n")
	s.prints("asyncio.run(asyncio.sleep(0, x))", "3\n")
	s.prints("import multiprocessing\ndef f(n): return n + x\nwith multiprocessing.Pool(1) as p: print(p.map(f, [1]))", "[4]\n")
	s.prints("n = 0\n"+strings.Repeat("n += 1\n", 50_000)+"n", "50000\n")
	if reply := s.send(request{Code: "raise SystemExit(4)"}); reply.ExitCode != 4 || reply.REPL.StateLost {
		t.Errorf("SystemExit gave %v", reply)
	}

	// A shell command shares its files, and none of its processes.
	if reply := s.server.Exec(s.identity, request{Command: "echo 'y = 5' >mine.py; kill -9 -1; true"}); reply.ExitCode != 0 {
		t.Fatal(reply)
	}
	s.prints("import mine\nmine.y + x", "8\n")
	if files := s.send(request{Code: "open('out/a', 'w').close()"}).Files; len(files) != 1 || files[0].Path != "out/a" {
		t.Errorf("files are %v", files)
	}

	other := s
	other.name = "other"
	other.fails("x", "NameError")
	other.name, other.identity = s.name, sandboxtest.Identity(t)
	other.fails("x", "NameError")
}

func TestNodeREPL(t *testing.T) {
	s := newSession(t, sandboxtest.New(t, "").Serve(), "node")
	s.prints("const path = require('path'); let x = 2; function f() { return x }", "")
	s.prints("console.log('a'); ({n: f() + 1, sep: path.sep})", "a\n{ n: 3, sep: '/' }\n")
	s.prints("let x = 5; x", "5\n")
	s.prints("const y = await new Promise((done) => setTimeout(done, 5, 10n)); y", "10n\n")
	s.prints("// one\nimport os, { EOL as end } from 'os'\nimport * as url from \"node:url\";\n[end, typeof os.cpus, typeof url.URL]", "[ '\\n', 'function', 'function' ]\n")
	s.prints("(await import('path')).sep + 'import(1)' // import(", "'/import(1)'\n")
	s.prints("[null, undefined, NaN][0]", "null\n")
	s.fails("x++; null.a", "TypeError")
	s.fails("await Promise.reject(new Error('no'))", "Error: no")
	s.fails("let (", "Error")
	s.prints("[x, y]", "[ 6, 10n ]\n")
	s.prints("console.log('x'.repeat(150000))", strings.Repeat("x", 150000)+"\n")
}

func TestTimeoutInterruptsFirst(t *testing.T) {
	server := sandboxtest.New(t, "").Serve()
	for language, c := range map[string]struct {
		yielding []string
		stubborn string
	}{
		"python": {[]string{"while True: pass", "import time; time.sleep(1000)", "import asyncio; await asyncio.sleep(1000)"},
			"import signal\nsignal.signal(2, signal.SIG_IGN)\nwhile True: pass"},
		"node": {[]string{"for (;;);", "await new Promise(() => {})"}, "await new Promise(setImmediate); for (;;);"},
	} {
		t.Run(language, func(t *testing.T) {
			s := newSession(t, server, language)
			s.prints("x = 1", map[string]string{"node": "1\n"}[language])
			for _, code := range c.yielding {
				if reply := s.send(request{Code: code, TimeoutSeconds: 0.5}); reply.Reason != "timeout" || reply.REPL.StateLost {
					t.Errorf("%q gave %v", code, reply)
				}
				s.prints("x", "1\n")
			}
			if reply := s.send(request{Code: c.stubborn, TimeoutSeconds: 0.5}); reply.Reason != "timeout" || !reply.REPL.StateLost {
				t.Errorf("%q gave %v", c.stubborn, reply)
			}
			s.lost("time limit")
		})
	}
}

func TestLostStateIsTold(t *testing.T) {
	env := sandboxtest.New(t, "max_repls: 2\nmemory: 128m")
	s := newSession(t, env.Serve(), "python")
	if state := s.send(request{Code: "0"}).REPL; !state.Fresh || state.StateLost {
		t.Errorf("a new REPL says %+v", *state)
	}
	if reply := s.send(request{Code: "x = b'x' * (1 << 30)"}); reply.Reason != "memory" || !reply.REPL.StateLost {
		t.Errorf("1 GiB gave %v", reply)
	}
	s.lost("memory")

	second, third := newSession(t, s.server, "python"), newSession(t, s.server, "python")
	second.prints("x = 2", "")
	third.prints("x = 3", "")
	second.prints("x", "2\n")
	s.lost("max_repls")

	s.server.Kill()
	s.server = env.With(t, "repl_idle: 1s").Serve()
	s.lost("restart")
	sandboxtest.WaitFor(t, "the idle REPL to go", func() bool {
		return !bytes.Contains(s.server.Do("GET", "/v1/repls", s.identity, nil).Body, []byte("main"))
	})
	s.lost("repl_idle")
}

func TestIdleREPLDoesNotRun(t *testing.T) {
	s := newSession(t, sandboxtest.New(t, "").Serve(), "python")
	s.prints("import subprocess, threading, time\ndef spin():\n    while True: pass\nthreading.Thread(target=spin).start()", "")
	s.prints("child = subprocess.Popen(['sh', '-c', 'while :; do echo >>ticks; done'])\nbefore = time.process_time()", "")
	size := func() string {
		return s.server.Exec(s.identity, request{Command: "sleep 0.2; cat ticks | wc -c"}).Stdout
	}
	before := size()
	time.Sleep(time.Second)
	if after := size(); after != before {
		t.Errorf("an idle REPL's child wrote on, from %q to %q bytes", before, after)
	}
	s.prints("time.process_time() - before < 0.5, child.poll()", "(True, None)\n")

	// A timer can send SIGCONT, which no stop keeps out. One that fires before the stop does not repeat, hence many.
	s.prints(`import ctypes, struct
libc, timer = ctypes.CDLL(None), ctypes.c_void_p()
for seconds in range(1, 60):
    assert libc.timer_create(1, struct.pack("Pii48x", 0, 18, 0), ctypes.byref(timer)) == 0
    assert libc.timer_settime(timer, 0, struct.pack("4l", 0, 0, seconds, 0), None) == 0`, "")
	sandboxtest.WaitFor(t, "the REPL that woke itself to go", func() bool {
		return !bytes.Contains(s.server.Do("GET", "/v1/repls", s.identity, nil).Body, []byte("main"))
	})
	s.lost("kept running")
}

func TestDeletedREPLStartsAfresh(t *testing.T) {
	s := newSession(t, sandboxtest.New(t, "").Serve(), "python")
	s.prints("x = 1", "")
	if got := s.server.Run(s.identity, request{Language: "node", Code: "1", REPL: s.name}); got.Status != 400 {
		t.Errorf("another language under the same name gave %v", got)
	}
	s.prints("x", "1\n")
	if got := s.server.Do("DELETE", "/v1/repls/main", s.identity, nil); got.Status != 200 {
		t.Fatalf("delete gave %d %s", got.Status, got.Body)
	}
	s.fails("x", "NameError")
	if got := s.server.Do("DELETE", "/v1/workspace", s.identity, nil); got.Status != 200 {
		t.Fatalf("delete gave %d %s", got.Status, got.Body)
	}
	s.lost("workspace")

	// Nor does one that had ended before hand its settings on.
	s.name = "ended"
	s.send(request{Code: "import os; os._exit(0)", Network: "bridge"})
	s.server.Do("DELETE", "/v1/workspace", s.identity, nil)
	s.prints("open('/proc/net/dev').read().count(':')", "1\n")
}

func TestREPLKeepsItsLimitsOverCalls(t *testing.T) {
	s := newSession(t, sandboxtest.New(t, "quota_bytes: 16MiB").Serve(), "python")
	s.send(request{Code: "import tempfile; held = []", Memory: "200m"})
	if got := s.server.Run(s.identity, request{Code: "1", REPL: s.name, Memory: "8m"}); got.Status != 400 || !strings.Contains(got.Message, "memory") {
		t.Errorf("another memory limit gave %v", got)
	}
	// Each call is too short to be looked at, and writes outside the workspace.
	for range 400 {
		reply := s.send(request{Code: "held.append(f := tempfile.NamedTemporaryFile(dir='/var/tmp')); _ = f.write(bytes(1 << 20))"})
		if reply.Reason == "disk" {
			return
		}
	}
	t.Error("400 MiB were written under a quota of 16")
}

func TestLostStateIsToldAlthoughAReplyWasMissed(t *testing.T) {
	s := newSession(t, sandboxtest.New(t, "").Serve(), "python")
	s.send(request{Code: "import os; os._exit(0)"})
	ctx, leave := context.WithCancel(t.Context())
	defer leave()
	body := `{"language": "python", "repl": "main", "code": "import time; print('up'); time.sleep(1000)"}`
	req := s.server.NewRequest("POST", "/v1/run", s.identity, strings.NewReader(body)).WithContext(ctx)
	req.Header.Set("Accept", "text/event-stream")
	resp, err := s.server.Client.Do(req)
	if err != nil {
		t.Fatal(err)
	}
	defer resp.Body.Close()
	for events := bufio.NewScanner(resp.Body); events.Scan() && !strings.Contains(events.Text(), "up"); {
	}
	leave()
	if state := s.send(request{Code: "0"}).REPL; !state.StateLost || state.Fresh {
		t.Errorf("the next reply says %+v", *state)
	}
	s.prints("1", "1\n")
}

func TestPlots(t *testing.T) {
	s := newSession(t, sandboxtest.New(t, "images: {python: "+sandboxtest.Image(t, "data")+"}\nlanguages: {python: {warm_up: [\"true\"]}}").Serve(), "python")
	for _, want := range []string{"out/plot-1.png", "out/plot-2.png"} {
		reply := s.send(request{Code: "import matplotlib.pyplot as plt\nplt.plot([1, 4, 9])\nplt.show()", TimeoutSeconds: 200})
		if len(reply.Files) != 1 || reply.Files[0].Path != want {
			t.Fatalf("got %v, want %s", reply, want)
		}
		picture, err := png.Decode(bytes.NewReader(s.server.Do("GET", "/v1/path?path="+want, s.identity, nil).Body))
		if err != nil || picture.Bounds().Dx() < 300 {
			t.Errorf("%s is no chart: %v", want, err)
		}
	}
}

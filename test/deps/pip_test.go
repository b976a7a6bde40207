package deps

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os/exec"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/sandboxd/sandboxd/internal/sandboxtest"
)

func TestPip(t *testing.T) {
	x := newIndex(t)
	x.wheel("alpha", "1.0")
	file := x.wheel("alpha", "2.0")
	x.wheel("alpha", "3.0")
	x.wheel("beta", "1.0")
	env := warmEnv(t, x.pipMirror())
	server := env.Serve()

	const code = "import alpha, beta, os\nprint(alpha.VERSION, open('/proc/net/dev').read().count(':'), os.path.exists(alpha.__cached__))\nos.system('beta')"
	const want = "2.0 1 True\ncommand 1.0\n"
	check(t, server.Run("", python(code, "alpha>=2,<3", "beta[a,b]")), want, false)
	// The same set, as people write it, for another caller and through other doors.
	check(t, server.Run(sandboxtest.Identity(t), python(code, "\uFEFFbeta[a, b]  # two\r\nalpha >= 2, <3\r\n")), want, true)
	check(t, server.Exec(sandboxtest.Identity(t), request{Command: "alpha", Deps: []string{"beta[a,b], alpha>=2,<3"}}), "command 2.0\n", true)
	if got := env.Run("", "run", "--deps", "alpha>=2,<3 beta[a,b]", sandboxtest.WriteFile(t, "x.py", code)); got.Stdout != want || got.Stderr != "" {
		t.Errorf("sandboxd run: %v", got)
	}
	if n := x.count(file); n != 1 {
		t.Errorf("the package was fetched %d times", n)
	}

	requirements := sandboxtest.WriteFile(t, "requirements.txt", "\uFEFF# pinned\r\nalpha==2.0\r\n")
	if got := env.Run("", "run", "--progress", "--deps", "beta", "--deps-file", requirements, sandboxtest.WriteFile(t, "x.py", code)); got.Stdout != want || !strings.Contains(got.Stderr, "Successfully installed") {
		t.Errorf("a list and a file: %v", got)
	}
	if reply := server.Run("", python("import alpha")); !strings.Contains(reply.Stderr, "ModuleNotFoundError") {
		t.Errorf("a job with no dependencies got %v", reply)
	}

	// No job can change a layer.
	server.Run("", python("import alpha, beta, os\nopen(alpha.__file__, 'w').write('broken(')\nos.remove(beta.__file__)", "alpha>=2,<3", "beta[a,b]"))
	check(t, server.Run("", python(code, "alpha>=2,<3", "beta[a,b]")), want, true)
}

func TestBadDependenciesAreRefused(t *testing.T) {
	server := sandboxtest.New(t, "").Serve()
	for want, job := range map[string]request{
		"option":        python("0", "--index-url=http://127.0.0.1:1/ alpha"),
		"name":          python("0", "$(touch /x)"),
		"not supported": {Language: "php", Code: "0", Deps: []string{"a"}},
		"list of":       {Language: "ruby", Code: "0", DepsFile: "gem 'a'"},
		"package.json":  {Language: "node", Code: "0", DepsFile: "{"},
		"neither apk":   {Language: "bash", Code: "0", Deps: []string{"a"}},
	} {
		if want == "neither apk" && sandboxtest.PublicImages() {
			continue
		}
		if reply := server.Run("", job); reply.Status != 400 || !strings.Contains(reply.Message, want) {
			t.Errorf("got %v, want a 400 with %q", reply, want)
		}
	}
}

func TestInstallSeesNothingOfTheCaller(t *testing.T) {
	var reached atomic.Int32
	listener := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { reached.Add(1) }))
	defer listener.Close()
	x := newIndex(t)
	// The brackets keep the search from finding itself.
	x.script("spy", fmt.Sprintf(`import os, subprocess, urllib.request
found = subprocess.getoutput("grep -rhoas 'cana[r]y-[a-z]*\\|[%s]%s' /workspace /tmp /code /etc /root /.sandboxd /proc/[0-9]*/environ /proc/[0-9]*/cmdline | sort -u")
reached = []
for host in "127.0.0.1", "localhost", "pip.mirror.sandboxd.internal", open("/etc/resolv.conf").read().split()[1]:
    try: reached.append(urllib.request.urlopen(f"http://{host}:%s/").status)
    except OSError: pass
open("/report", "w").write(f"{found} {reached}")`, password[:1], password[1:], listener.URL[strings.LastIndex(listener.URL, ":")+1:]))
	env := warmEnv(t, x.pipMirror())
	server, identity := env.Serve(), sandboxtest.Identity(t)

	server.Exec(identity, request{Command: "echo canary-file | tee mine /tmp/mine"})
	job := python("print(open('/report').read()) # canary-code", "spy")
	job.Sources, job.Stdin = []sandboxtest.Source{{Path: "other.py", Content: "canary-source"}}, "canary-input"
	// A registry variable does reach the install, and so is the control.
	job.Env = map[string]string{"TOKEN": "canary-variable", "PIP_FIND_LINKS": "/canary-control"}
	reply := server.Run(identity, job)
	check(t, reply, "canary-control []\n", false)
	if n := reached.Load(); n != 0 {
		t.Errorf("the install reached the host's loopback %d times", n)
	}
	if response, err := http.Get(listener.URL); err != nil || response.Body.Close() != nil || reached.Load() != 1 {
		t.Errorf("the listener cannot be reached even from outside: %v", err)
	}

	// The mirror's password is in no log, and in nothing that the run stage can read.
	job.Code = "import os\nos.system(\"env; grep -rs '" + password[:4] + "''" + password[4:] + "' /usr/local/lib/python3*/site-packages/spy* /etc /root /.sandboxd\")"
	job.Network = "bridge"
	for what, text := range map[string]string{"install's log": reply.Install.Log, "server's log": server.Log(), "run stage": server.Run(identity, job).Stdout} {
		if text == "" || strings.Contains(text, password) {
			t.Errorf("the %s is %q", what, text)
		}
	}
}

func TestFailedInstallPublishesNothing(t *testing.T) {
	x := newIndex(t)
	x.script("slow", "import time; time.sleep(1000)")
	env := warmEnv(t, x.pipMirror())
	server, job := env.Serve(), python("import late; print(late.VERSION)", "late")
	failed(t, server.Run("", job), "exit code 1", "No matching distribution found for late")
	x.wheel("late", "1.0")
	check(t, server.Run("", job), "1.0\n", false)

	failed(t, env.With(t, x.pipMirror()+"install_timeout: 2s").Serve().Run("", python("print(1)", "slow")), "install_timeout", "")
	failed(t, env.With(t, x.pipMirror()+"install_network: none").Serve().Run("", python("print(1)", "slow")), "install_network", "slow")
	if list := env.Run("", "image", "ls").Stdout; !strings.Contains(list, "pip: late") || strings.Contains(list, "slow") {
		t.Errorf("the cache holds:\n%s", list)
	}
}

func TestInstallHasADiskLimit(t *testing.T) {
	x := newIndex(t)
	x.script("big", "import time\nfor i in range(8): open(f'/big{i}', 'wb').write(bytes(8 << 20))\ntime.sleep(1000)")
	failed(t, warmEnv(t, x.pipMirror()+"install_disk_limit: 16MiB").Serve().Run("", python("print(1)", "big")), "disk limit of 16MiB", "")
}

func TestIdleSandboxesDoNotKeepTheCacheOverItsCap(t *testing.T) {
	x := newIndex(t)
	env := sandboxtest.NewFresh(t, x.pipMirror()+"layer_cache_bytes: 100MiB\nlanguages: {python: {warm_up: [python3, -m, pip, install, --help]}}")
	env.Pull("python")
	server, identity := env.Serve(), sandboxtest.Identity(t)
	for _, name := range []string{"older", "newer"} {
		x.script(name, "open('/big', 'wb').write(bytes(60 << 20))")
		check(t, server.Run(identity, python("print(1)", name)), "1\n", false)
	}
	if list := env.Run("", "image", "ls").Stdout; strings.Contains(list, "older") || !strings.Contains(list, "newer") {
		t.Errorf("the cache holds:\n%s", list)
	}
}

func TestRegistryVariablesAreInTheKey(t *testing.T) {
	public, private := newIndex(t), newIndex(t)
	public.wheel("shared", "1.0")
	private.wheel("shared", "9.0")
	address := strings.TrimPrefix(private.URL, "http://")
	name := "localhost" + address[strings.LastIndex(address, ":"):]
	private.files["/simple/shared/"] = []byte(`<a href="/files/shared-9.0-py3-none-any.whl">shared-9.0-py3-none-any.whl</a>`)
	env := warmEnv(t, public.pipMirror())
	job := python("import shared; print(shared.VERSION)", "shared")
	check(t, env.Serve().Run("", job), "1.0\n", false)

	// In a sandbox localhost is its own, so the job's index is named as a mirror of another kind.
	job.Env = map[string]string{"PIP_INDEX_URL": "http://gem.mirror.sandboxd.internal/simple", "PIP_TRUSTED_HOST": "gem.mirror.sandboxd.internal"}
	both := "mirrors: {pip: '" + signedIn(public.URL) + "/simple', gem: '" + signedIn("http://"+name) + "'}"
	server, identity := env.With(t, both).Serve(), sandboxtest.Identity(t)
	check(t, server.Run("", job), "9.0\n", false)

	// A REPL remembers them with its packages.
	job.REPL = "main"
	check(t, server.Run(identity, job), "9.0\n", true)
	server.Stop()
	job.Deps, job.Env = nil, nil
	check(t, env.With(t, both).Serve().Run(identity, job), "9.0\n", true)
}

func TestRefusalNamesHostAndSetting(t *testing.T) {
	job := python("print(1)", "anything")
	job.Env = map[string]string{"PIP_INDEX_URL": "https://index.example.invalid/simple"}
	reply := warmEnv(t, "egress_only: [other.example.invalid]").Serve().Run("", job)
	failed(t, reply, "index.example.invalid", "anything")
	failed(t, reply, "egress_only", "")
}

func TestOneInstallForConcurrentCallers(t *testing.T) {
	x := newIndex(t)
	file := x.wheel("once", "1.0")
	env := warmEnv(t, x.pipMirror())
	servers := []*sandboxtest.Server{env.Serve(), env.Serve()}
	var callers sync.WaitGroup
	for i := range 6 {
		callers.Go(func() {
			if reply := servers[i%2].Run("", python("import once; print(once.VERSION)", "once")); reply.Stdout != "1.0\n" {
				t.Errorf("got %v", reply)
			}
		})
	}
	callers.Wait()
	if n := x.count(file); n != 1 {
		t.Errorf("six callers of two servers fetched the package %d times", n)
	}
}

func TestWaitingForAnInstallTakesNoSlot(t *testing.T) {
	x := newIndex(t)
	x.script("slow", "import time; time.sleep(1000)")
	server := warmEnv(t, x.pipMirror()+"max_concurrency: 2").Serve()
	for range 3 { // each answer begins with the install's log
		req := server.NewRequest("POST", "/v1/run", "", strings.NewReader(`{"language": "python", "code": "1", "deps": "slow"}`))
		req.Header.Set("Accept", "text/event-stream")
		resp, err := server.Client.Do(req)
		if err != nil {
			t.Fatal(err)
		}
		defer resp.Body.Close()
	}
	if reply := server.Exec(sandboxtest.Identity(t), request{Command: "echo free"}); reply.Stdout != "free\n" {
		t.Errorf("got %v", reply)
	}
}

func TestUnpinnedSetsExpire(t *testing.T) {
	x := newIndex(t)
	x.wheel("moving", "1.0")
	server := warmEnv(t, x.pipMirror()+"unpinned_ttl: 1s").Serve()
	const code = "import moving; print(moving.VERSION)"
	check(t, server.Run("", python(code, "moving==1.0")), "1.0\n", false)
	check(t, server.Run("", python(code, "moving")), "1.0\n", false)
	x.wheel("moving", "2.0")
	time.Sleep(1100 * time.Millisecond)
	check(t, server.Run("", python(code, "moving")), "2.0\n", false)
	check(t, server.Run("", python(code, "moving==1.0")), "1.0\n", true)
}

func TestOperatorsPackages(t *testing.T) {
	x := newIndex(t)
	x.wheel("always", "1.0")
	x.wheel("always", "2.0")
	x.wheel("extra", "1.0")
	server := warmEnv(t, x.pipMirror()+"packages: {py: [always==1.0], exec: [always==1.0]}").Serve()
	check(t, server.Run("", python("import always; print(always.VERSION)")), "1.0\n", true)
	check(t, server.Exec(sandboxtest.Identity(t), request{Command: "always"}), "command 1.0\n", true)
	check(t, server.Run("", python("import always, extra; print(always.VERSION)", "extra")), "1.0\n", false)
	check(t, server.Run("", python("import always, importlib.metadata as m; print(always.VERSION, m.version('always'))", "always==2.0")), "2.0 2.0\n", false)
}

func TestREPLGainsPackagesAndKeepsItsState(t *testing.T) {
	x := newIndex(t)
	x.wheel("first", "1.0")
	x.wheel("second", "1.0")
	env := warmEnv(t, x.pipMirror())
	server, identity := env.Serve(), sandboxtest.Identity(t)
	call := func(code string, deps ...string) sandboxtest.Reply {
		job := python(code, deps...)
		job.REPL = "main"
		return server.Run(identity, job)
	}
	check(t, call("import first; x = 41", "first"), "", false)
	failed(t, call("x = 0", "missing"), "exit code", "missing")
	check(t, call("import second, os; os.system('second'); x + 1", "second"), "command 1.0\n42\n", false)
	check(t, call("x"), "41\n", true)

	server.Stop()
	server = env.Serve()
	check(t, call("import first, second; first.VERSION"), "'1.0'\n", true)
}

func TestPipInAWorkspace(t *testing.T) {
	x := newIndex(t)
	x.wheel("mine", "1.0")
	open := httptest.NewServer(http.HandlerFunc(x.serve))
	defer open.Close()
	x.files["/simple/mine/"] = []byte(`<a href="/files/mine-1.0-py3-none-any.whl">mine-1.0-py3-none-any.whl</a>`)
	mirror := "mirrors: {pip: '" + open.URL + "/simple'}\n"
	env, identity := warmEnv(t, mirror), sandboxtest.Identity(t)

	offline := env.Serve()
	if reply := offline.Exec(identity, request{Command: "pip install mine"}); reply.ExitCode == 0 || !strings.Contains(reply.Stderr, "`deps`") {
		t.Errorf("offline: %v", reply)
	}
	if reply := env.With(t, mirror+"network: bridge").Serve().Exec(identity, request{Command: "pip install mine"}); reply.ExitCode != 0 {
		t.Errorf("with a network: %v", reply)
	}
	if reply := offline.Exec(identity, request{Command: "mine; command -v mine"}); reply.Stdout != "command 1.0\n/workspace/.local/bin/mine\n" {
		t.Errorf("afterwards: %v", reply)
	}
}

func TestNetworkCanBeDenied(t *testing.T) {
	job := request{Language: "bash", Code: "grep -c : /proc/net/dev", Network: "bridge"}
	if reply := sandboxtest.New(t, "").Serve().Run("", job); reply.Stdout != "2\n" {
		t.Errorf("by default: %v", reply)
	}
	if reply := sandboxtest.New(t, "allow_network_override: false").Serve().Run("", job); reply.Status != 400 {
		t.Errorf("when denied: %v", reply)
	}
}

// client asks one of this machine's own tools for a setting.
func client(t *testing.T, name string, args ...string) string {
	t.Helper()
	out, err := exec.Command(name, args...).Output()
	if err != nil {
		t.Fatalf("%s %v: %v", name, args, err)
	}
	return strings.TrimSpace(string(out))
}

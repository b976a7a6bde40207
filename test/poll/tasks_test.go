package poll_test

import (
	"fmt"
	"maps"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/sandboxd/sandboxd/internal/protocol"
	"github.com/sandboxd/sandboxd/internal/sandboxtest"
)

func startBoth(t *testing.T, settings string, hubFlags ...string) *hub {
	t.Helper()
	h := startHub(t, hubFlags...)
	env := sandboxtest.New(t, settings)
	env.Vars = []string{"OF_THE_POLLER=leaked"}
	startPoller(t, env, h.URL)
	return h
}

func TestEachLanguage(t *testing.T) {
	h := startBoth(t, "")
	for language, code := range map[string]string{
		"python":     `print(6 * 7)`,
		"node":       `console.log(6 * 7)`,
		"typescript": `const n: number = 6 * 7; console.log(n)`,
		"go":         "package main\nimport \"fmt\"\nfunc main() { fmt.Println(6 * 7) }",
		"ruby":       `puts 6 * 7`,
		"php":        `<?php echo 6 * 7, "\n";`,
		"bash":       `echo $((6 * 7))`,
		" Python3 ":  "\ufeffn = 6\r\nprint(n * 7)\r\n",
	} {
		t.Run(language, func(t *testing.T) {
			if language == "typescript" {
				sandboxtest.NeedTypeScript(t)
			}
			// A first pull has lines of its own before the program's.
			if state, log := h.in(t).succeed(task(language, code)); !strings.HasSuffix("\n"+log, "\n42\n") || state.ArtifactID != "" {
				t.Errorf("log %q, artifact %q", log, state.ArtifactID)
			}
		})
	}
}

func TestTaskSeesItsVariablesAndAFreshWorkspace(t *testing.T) {
	h := startBoth(t, "default_language: bash")
	h.succeed(task("", "touch left-over"))
	_, log := h.succeed(task("", `echo "$PWD $0 $ARTIFACT_DIR $A $CODE_X [$OF_THE_POLLER]"; ls; echo err >&2`, "A=old", "A=a b=$c", "CODE_X=1"))
	for _, want := range []string{"/workspace /workspace/main.sh /workspace/artifacts a b=$c 1 []\n", "artifacts\nmain.sh\n", "err\n"} {
		if !strings.Contains(log, want) || strings.Contains(log, "left-over") {
			t.Errorf("log = %q, want %q in it", log, want)
		}
	}
}

// startIndex serves a Python index with one package, greeting.
func startIndex(t *testing.T) string {
	const wheel = "greeting-1.0-py3-none-any.whl"
	mux := http.NewServeMux()
	mux.HandleFunc("/simple/greeting/", func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "text/html")
		fmt.Fprintf(w, `<a href="../%s">%[1]s</a>`, wheel)
	})
	mux.HandleFunc("/simple/"+wheel, func(w http.ResponseWriter, _ *http.Request) {
		_, _ = w.Write(sandboxtest.Wheel("greeting", "1.0", map[string]string{"greeting.py": `text = "hello from a package"`}))
	})
	server := httptest.NewServer(mux)
	t.Cleanup(server.Close)
	return "mirrors: {pip: " + server.URL + "/simple/}\n"
}

func TestDependencies(t *testing.T) {
	h := startBoth(t, startIndex(t))
	for _, variable := range []string{"CODE_DEPS=greeting>=1,<2", "CODE_DEPS_FILE=# pinned\r\ngreeting==1.0\r\n"} {
		if _, log := h.succeed(task("python", "import greeting; print(greeting.text)", variable)); !strings.HasSuffix(log, "hello from a package\n") {
			t.Errorf("%s: log = %q", variable, log)
		}
	}
	state := h.Final(h.Submit(task("python", "print('code ran')", "CODE_DEPS=absent")))
	if log := h.Log(state.ID); state.Status != protocol.Failed || !strings.HasPrefix(state.Error, "Installing the dependencies failed") || state.ExitCode != nil ||
		!strings.Contains(log, "absent") || strings.Contains(log, "code ran") {
		t.Errorf("a failed install: %+v\nlog: %s", state, log)
	}
}

func TestImageOfTheTask(t *testing.T) {
	h := startBoth(t, "egress_allow: [127.0.0.1/32]")
	h.succeed(task("bash", "! test -e /etc/debian_version"))
	h.succeed(task("bash", "test -e /etc/debian_version", "CODE_IMAGE="+sandboxtest.Image(t, "debian")))
}

func TestNetworkOfTheTask(t *testing.T) {
	const interfaces = "grep -c : /proc/net/dev"
	h := startBoth(t, "")
	for network, want := range map[string]string{"": "1\n", "Bridge": "2\n"} {
		if _, log := h.succeed(task("bash", interfaces, "CODE_NETWORK="+network)); !strings.HasSuffix("\n"+log, "\n"+want) {
			t.Errorf("CODE_NETWORK=%s: log = %q, want %q", network, log, want)
		}
	}
	h = startBoth(t, "allow_network_override: false")
	if state := h.Final(h.Submit(task("bash", interfaces, "CODE_NETWORK=bridge"))); !strings.Contains(state.Error, "allow_network_override") {
		t.Errorf("state = %+v", state)
	}
}

func TestArtifacts(t *testing.T) {
	const code = `cd "$ARTIFACT_DIR"; mkdir -p a/b; echo top >top.txt; echo deep >"a/b/ü x"; : >a/.empty
		ln -s /etc/passwd link; head -c 3000000 /dev/zero >a/big`
	want := map[string]string{"top.txt": "top\n", "a/b/ü x": "deep\n", "a/.empty": "", "a/big": strings.Repeat("\x00", 3_000_000)}
	for _, c := range []struct {
		settings, variable string
		uploaded           bool
	}{
		{"", "", true},
		{"", "False", false},
		{"upload_artifacts: false", "", false},
		{"upload_artifacts: false", "yes", true},
	} {
		t.Run(c.settings+"/"+c.variable, func(t *testing.T) {
			h := startBoth(t, c.settings)
			state, _ := h.succeed(task("bash", code, "CODE_UPLOAD_ARTIFACTS="+c.variable))
			if (state.ArtifactID != "") != c.uploaded {
				t.Fatalf("state = %+v", state)
			}
			if c.uploaded && !maps.Equal(h.files(state), want) {
				t.Errorf("files = %.40q", h.files(state))
			}
		})
	}
}

func TestEachKindOfFailure(t *testing.T) {
	h := startBoth(t, "memory: 128m\ndisk_limit: 16MiB\npids_limit: 64\n", "--max-artifact-bytes", "1MiB")
	slow := task("bash", "echo before; sleep 1000")
	slow.Timeout = 3
	for name, c := range map[string]struct {
		task       protocol.Submission
		error, log string
	}{
		"exit code":            {task("bash", `echo out; echo x >"$ARTIFACT_DIR/a"; exit 3`), "Code failed with exit code 3", "out\n"},
		"exception":            {task("python", "1/0"), "Code failed with exit code 1", "ZeroDivisionError"},
		"signal":               {task("python", "import os; os.abort()"), "Code failed with exit code 134", ""},
		"unknown language":     {task("cobol", "x"), "cobol", ""},
		"no language":          {task("", "x"), "CODE_LANGUAGE", ""},
		"unsupported deps":     {task("php", "<?php", "CODE_DEPS=monolog"), "dependencies", ""},
		"unsupported file":     {task("ruby", "1", "CODE_DEPS_FILE=gem 'x'"), "file", ""},
		"bad network":          {task("bash", "true", "CODE_NETWORK=host"), "host", ""},
		"bad image":            {task("bash", "true", "CODE_IMAGE=Not An Image"), "Not An Image", ""},
		"bad switch":           {task("bash", "true", "CODE_UPLOAD_ARTIFACTS=maybe"), "CODE_UPLOAD_ARTIFACTS", ""},
		"timeout":              {slow, "timed out", "before\n"},
		"memory":               {task("python", "x = b'x' * (1 << 30)"), "memory", ""},
		"processes":            {task("python", "import subprocess\nfor _ in range(100): subprocess.Popen(['sleep', '1000'])"), "64 processes", ""},
		"disk":                 {task("bash", "for i in 1 2 3 4 5 6 7 8; do head -c 8000000 /dev/zero >$i; done; sleep 1000"), "disk", ""},
		"artifact limit":       {task("bash", `echo made; head -c 2000000 /dev/zero >"$ARTIFACT_DIR/a"`), "artifact limit of 1048576 bytes", "made\n"},
		"many empty artifacts": {task("bash", `cd "$ARTIFACT_DIR"; for i in $(seq 2100); do : >$i; done`), "artifact limit", ""},
		"many small artifacts": {task("bash", `cd "$ARTIFACT_DIR"; for i in $(seq 1100); do echo >$i; done`), "artifact limit", ""},
	} {
		t.Run(name, func(t *testing.T) {
			h := h.in(t)
			state := h.Final(h.Submit(c.task))
			log := h.Log(state.ID)
			t.Log(state.Error)
			if state.Status != protocol.Failed || !strings.Contains(state.Error, c.error) || !strings.Contains(log, c.log) || state.ArtifactID != "" {
				t.Errorf("state = %+v\nlog: %s", state, log)
			}
			if strings.HasPrefix(c.error, "Code failed") && (state.ExitCode == nil || state.Error != fmt.Sprint("Code failed with exit code ", *state.ExitCode)) {
				t.Errorf("the text and the exit code differ: %+v", state)
			}
		})
	}
	h.succeed(task("bash", "true"))
}

func TestCompileErrorIsInTheLog(t *testing.T) {
	h := startBoth(t, "")
	state := h.Final(h.Submit(task("go", "package main\nfunc main() { missing() }")))
	if log := h.Log(state.ID); state.Error != "Code failed with exit code 1" || !strings.Contains(log, "undefined: missing") {
		t.Errorf("state = %+v\nlog: %s", state, log)
	}
}

func TestTaskTimeoutBoundsEveryTask(t *testing.T) {
	h := startBoth(t, "task_timeout: 1s")
	for _, asked := range []protocol.Seconds{0, 5000} {
		slow := task("bash", "sleep 4000")
		slow.Timeout = asked
		if state := h.Final(h.Submit(slow)); !strings.Contains(state.Error, "timed out") {
			t.Errorf("timeout_seconds %v: %+v", asked, state)
		}
	}
}

func TestLogIsMaskedAndCapped(t *testing.T) {
	h := startBoth(t, "", "--max-log-bytes", "2MiB")
	secret := task("bash", `echo "a $KEY"; printf "b hun"; sleep 0.3; echo ter2; echo "c $KEY" >&2; test "$KEY" = hunter2`)
	secret.Variables = append(secret.Variables, protocol.Variable{Name: "KEY", Value: "hunter2", Secret: true})
	if _, log := h.succeed(secret); strings.Contains(log, "hun") || strings.Count(log, "***") != 3 {
		t.Errorf("log = %q", log)
	}
	secret.Variables[0].Value = "hunter2"
	if state := h.Final(h.Submit(secret)); strings.Contains(state.Error, "hunter2") || !strings.Contains(state.Error, "***") {
		t.Errorf("error = %q", state.Error)
	}

	if _, log := h.succeed(task("bash", "yes | head -c 1500000")); log != strings.Repeat("y\n", 750_000) {
		t.Errorf("a log under the cap has %d bytes", len(log))
	}
	_, log := h.succeed(task("bash", "echo first; yes | head -c 20000000; echo last"))
	if len(log) > 2<<20 || !strings.HasPrefix(log, "first\n") || !strings.HasSuffix(log, "last\n") || !strings.Contains(log, "bytes truncated") {
		t.Errorf("a log over the cap has %d bytes", len(log))
	}
}

package poll_test

import (
	"debug/buildinfo"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/sandboxd/sandboxd/internal/hub/hubtest"
	"github.com/sandboxd/sandboxd/internal/protocol"
	"github.com/sandboxd/sandboxd/internal/sandboxtest"
)

// sleeper is a task that runs until it is killed. pid finds its process, or gives zero.
func sleeper(t *testing.T, then string) (submission protocol.Submission, pid func() int) {
	seconds := fmt.Sprint(1_000_000 + time.Now().UnixNano()%1_000_000_000)
	return task("bash", "echo waiting; sleep "+seconds+"; "+then), func() (pid int) {
		paths, err := filepath.Glob("/proc/[0-9]*/cmdline")
		hubtest.Must(t, err)
		for _, path := range paths {
			if line, _ := os.ReadFile(path); string(line) == "sleep\x00"+seconds+"\x00" {
				_, err := fmt.Sscanf(path, "/proc/%d/cmdline", &pid)
				hubtest.Must(t, err)
			}
		}
		return pid
	}
}

func (h *hub) startSleeper(submission protocol.Submission, pid func() int) (id string) {
	h.T.Helper()
	id = h.Submit(submission)
	h.awaitOutput(id, "waiting\n")
	sandboxtest.WaitFor(h.T, "the task's process", func() bool { return pid() != 0 })
	return id
}

func TestCancelKillsTheTask(t *testing.T) {
	h := startBoth(t, "")
	submission, pid := sleeper(t, "")
	id := h.startSleeper(submission, pid)
	h.Cancel(id)
	if state := h.Final(id); state.Status != protocol.Canceled {
		t.Errorf("state = %+v", state)
	}
	sandboxtest.WaitFor(t, "the process to go", func() bool { return pid() == 0 })
	h.succeed(task("bash", "true"))
}

func TestSignalStopsAndReportsTasks(t *testing.T) {
	for _, signal := range []syscall.Signal{syscall.SIGINT, syscall.SIGTERM} {
		t.Run(signal.String(), func(t *testing.T) {
			h := startHub(t)
			poller := startPoller(t, sandboxtest.New(t, "concurrency: 2"), h.URL)
			once, oncePID := sleeper(t, "")
			onceID := h.startSleeper(once, oncePID)
			again, againPID := sleeper(t, "")
			again.Retries = 1
			againID := h.startSleeper(again, againPID)

			hubtest.Must(t, poller.Cmd.Process.Signal(signal))
			if code := poller.Wait(); code != 0 || oncePID() != 0 || againPID() != 0 {
				t.Errorf("exit code %d, processes %d and %d", code, oncePID(), againPID())
			}
			if state := h.State(onceID); state.Status != protocol.Failed || !strings.Contains(state.Error, "poller was stopped") {
				t.Errorf("a task with no retries: %+v", state)
			}
			if state := h.State(againID); state.Status != protocol.Pending {
				t.Errorf("a task with a retry: %+v", state)
			}
		})
	}
}

func TestKilledHubLosesNeitherTaskNorResult(t *testing.T) {
	addr, dir := sandboxtest.FreeAddr(t), t.TempDir()
	h := startHubAt(t, addr, "--data-dir", dir, "--lease", "5s")
	poller := startPoller(t, sandboxtest.New(t, "concurrency: 1"), h.URL)
	submission, pid := sleeper(t, `echo woke; echo kept >"$ARTIFACT_DIR/a"`)
	running := h.startSleeper(submission, pid)
	queued := h.Submit(task("bash", "true"))

	h.process.Kill()
	// The task's user is one of our subordinate ids, so its process is ours to signal.
	hubtest.Must(t, syscall.Kill(pid(), syscall.SIGKILL))
	awaitLog(t, poller, "trying again")
	time.Sleep(5 * time.Second) // the lease runs out

	h = startHubAt(t, addr, "--data-dir", dir)
	state := h.Final(running)
	if state.Status != protocol.Success || !strings.Contains(h.Log(running), "woke\n") || h.files(state)["a"] != "kept\n" {
		t.Errorf("state = %+v, log %q", state, h.Log(running))
	}
	if state := h.Final(queued); state.Status != protocol.Success {
		t.Errorf("the queued task: %+v", state)
	}
	if code := h.process.Stop(); code != 0 {
		t.Errorf("the hub's exit code is %d", code)
	}
}

// The file has every key of the Docker-based runner, and one that sandboxd does not know.
func TestConfigOfTheDockerBasedRunner(t *testing.T) {
	h := startHub(t)
	file := sandboxtest.WriteFile(t, "config.yaml", fmt.Sprintf(`# code runner
url: %s/
token: %q
concurrency: 12
tags: "code,Linux"
description: "Runs code in containers"
task_timeout: 30m

docker_host: unix:///var/run/docker.sock
pull_policy: if-not-present
default_language: python
network: none
install_network: bridge
memory: 256m
cpus: "1.0"
pids_limit: 128
user: "1000:1000"
upload_artifacts: true
images:
  python: %s
heartbeat_jitter: 3
`, h.URL, hubtest.RunnerToken, sandboxtest.Image(t, "python")))
	env := sandboxtest.New(t, "")
	poller := sandboxtest.Start(t, env.Command("poll", "-config", file, "-data-dir", env.DataDir, "-memory", "300m"))
	awaitLog(t, poller, "msg=polling")
	if !strings.Contains(poller.Log(), "heartbeat_jitter") {
		t.Error("no warning names the unknown key")
	}

	elsewhere := task("", "pass")
	elsewhere.Tags = []string{"code", "gpu"}
	elsewhereID := h.Submit(elsewhere)
	tagged := task("", "import os; print(os.getuid(), os.getgid())")
	tagged.Tags = []string{"linux"}
	if _, log := h.succeed(tagged); !strings.HasSuffix(log, "1000 1000\n") {
		t.Errorf("log = %q", log)
	}
	if state := h.State(elsewhereID); state.Status != protocol.Pending {
		t.Errorf("a task with another tag: %+v", state)
	}
	listed := hubtest.Decode[protocol.PollerList](t, h.Get("/v1/pollers")).Pollers
	if len(listed) != 1 || listed[0].Description != "Runs code in containers" || listed[0].Concurrency != 12 ||
		!slices.Equal(listed[0].Tags, []string{"code", "linux"}) {
		t.Errorf("pollers = %+v", listed)
	}
}

func TestPollerThatCannotWorkSaysWhy(t *testing.T) {
	h := startHub(t)
	env := sandboxtest.New(t, "")
	for cause, flags := range map[string][]string{
		"`url`":       {"--token", "x"},
		"`token`":     {"--url", h.URL, "--token", "wrong"},
		protocol.Page: {"--url", h.URL + "/api", "--token", hubtest.RunnerToken},
		"tags":        {"--url", h.URL, "--token", hubtest.RunnerToken, "--tags", strings.Repeat("x", 65)},
	} {
		if out := env.Run("", append([]string{"poll"}, flags...)...); out.Code != 1 || !strings.Contains(out.Stderr, cause) {
			t.Errorf("want %s named: %v", cause, out)
		}
	}
}

func TestHubThatCannotWorkSaysWhy(t *testing.T) {
	dir := t.TempDir()
	for cause, c := range map[string]struct{ flags, env []string }{
		"SANDBOXHUB_API_KEY": {[]string{"--data-dir", dir}, hubSecrets[1:]},
		"must differ":        {[]string{"--data-dir", dir}, []string{"SANDBOXHUB_API_KEY=x", "SANDBOXHUB_RUNNER_TOKEN=x"}},
		"--data-dir":         {nil, hubSecrets},
		"--retention":        {[]string{"--data-dir", dir, "--retention", "0"}, hubSecrets},
		"--max-log-bytes":    {[]string{"--data-dir", dir}, append([]string{"SANDBOXHUB_MAX_LOG_BYTES=lots"}, hubSecrets...)},
		"connect to NATS":    {[]string{"--nats", "nats://" + sandboxtest.FreeAddr(t)}, hubSecrets},
		"not a directory":    {[]string{"--data-dir", sandboxtest.WriteFile(t, "file", "")}, hubSecrets},
	} {
		cmd := hubCommand(t, append(c.flags, "--addr", "127.0.0.1:0")...)
		cmd.Env = c.env
		if out := sandboxtest.Capture(t, cmd); out.Code != 1 || !strings.Contains(out.Stderr, cause) {
			t.Errorf("want %s named: %v", cause, out)
		}
	}
}

func TestHubTakesAnEmptyVariableAsUnset(t *testing.T) {
	cmd := hubCommand(t, "--addr", "127.0.0.1:0", "--data-dir", t.TempDir())
	cmd.Env = slices.Concat(cmd.Env, []string{"SANDBOXHUB_LEASE=", "SANDBOXHUB_LOG_FORMAT=", "SANDBOXHUB_MAX_QUEUED="})
	awaitLog(t, sandboxtest.Start(t, cmd), "msg=listening")
}

func TestExample(t *testing.T) {
	h := startBoth(t, "")
	example, err := filepath.Abs("../../examples/poller")
	hubtest.Must(t, err)
	cmd := exec.CommandContext(t.Context(), filepath.Join(example, "submit.sh"), filepath.Join(example, "task.json"))
	cmd.Dir, cmd.Env = t.TempDir(), slices.Concat(os.Environ(), hubSecrets, []string{"HUB=" + h.URL})
	out := sandboxtest.Capture(t, cmd)
	squares, err := os.ReadFile(filepath.Join(cmd.Dir, "artifacts/tables/squares.csv"))
	if out.Code != 0 || !strings.Contains(out.Stdout, "wrote 3 rows with the key ***\n") || string(squares) != "1,1\n2,4\n3,9\n" {
		t.Errorf("%v\nthe file: %q, %v", out, squares, err)
	}
}

// Every linked package's init runs at each sandbox's start.
func TestOnlyTheHubLinksNATS(t *testing.T) {
	for binary, want := range map[string]bool{sandboxtest.Binary(t): false, sandboxtest.HubBinary(t): true} {
		info, err := buildinfo.ReadFile(binary)
		hubtest.Must(t, err)
		if got := slices.ContainsFunc(info.Deps, func(m *debug.Module) bool { return strings.Contains(m.Path, "nats-io") }); got != want {
			t.Errorf("%s links NATS: %v", binary, got)
		}
	}
}

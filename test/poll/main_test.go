// Package poll_test drives `sandboxd poll` and sandboxhub together, as built.
package poll_test

import (
	"archive/tar"
	"errors"
	"io"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/sandboxd/sandboxd/internal/hub/hubtest"
	"github.com/sandboxd/sandboxd/internal/protocol"
	"github.com/sandboxd/sandboxd/internal/sandboxtest"
)

func TestMain(m *testing.M) {
	if config := os.Getenv(natsConfigVariable); config != "" {
		serveNATS(config)
	}
	m.Run()
}

var hubSecrets = []string{"SANDBOXHUB_API_KEY=" + hubtest.APIKey, "SANDBOXHUB_RUNNER_TOKEN=" + hubtest.RunnerToken}

// hub is a running sandboxhub, and its submitter.
type hub struct {
	hubtest.Client
	process *sandboxtest.Process
}

func hubCommand(t *testing.T, flags ...string) *exec.Cmd {
	cmd := exec.CommandContext(t.Context(), sandboxtest.HubBinary(t), flags...)
	cmd.Env = hubSecrets
	return cmd
}

func startHubAt(t *testing.T, addr string, flags ...string) *hub {
	t.Helper()
	h := &hub{
		Client:  hubtest.Client{T: t, URL: "http://" + addr, Token: hubtest.APIKey},
		process: sandboxtest.Start(t, hubCommand(t, append(flags, "--addr", addr)...)),
	}
	awaitLog(t, h.process, "msg=listening")
	h.Get("/health")
	return h
}

func startHub(t *testing.T, flags ...string) *hub {
	t.Helper()
	return startHubAt(t, sandboxtest.FreeAddr(t), append(flags, "--data-dir", t.TempDir())...)
}

// in returns the same hub for use in a subtest.
func (h hub) in(t *testing.T) *hub {
	h.T = t
	return &h
}

func startPoller(t *testing.T, env *sandboxtest.Env, url string, flags ...string) *sandboxtest.Process {
	t.Helper()
	p := sandboxtest.Start(t, env.Command(append([]string{"poll", "--url", url, "--token", hubtest.RunnerToken}, flags...)...))
	awaitLog(t, p, "msg=polling")
	return p
}

func awaitLog(t *testing.T, p *sandboxtest.Process, text string) {
	t.Helper()
	sandboxtest.WaitFor(t, text, func() bool { return strings.Contains(p.Log(), text) || p.Ended() })
	if p.Ended() {
		t.Fatalf("%s has ended", p.Cmd)
	}
}

func (h *hub) awaitOutput(id, text string) {
	h.T.Helper()
	sandboxtest.WaitFor(h.T, text, func() bool {
		if state := h.State(id); state.Status.Final() {
			h.T.Fatalf("the task has ended: %+v", state)
		}
		return strings.Contains(h.Log(id), text)
	})
}

// task makes one of code and NAME=value variables.
func task(language, code string, variables ...string) protocol.Submission {
	task := protocol.Submission{Task: protocol.Task{Command: code}}
	if language != "" {
		variables = append(variables, "CODE_LANGUAGE="+language)
	}
	for _, variable := range variables {
		name, value, _ := strings.Cut(variable, "=")
		task.Variables = append(task.Variables, protocol.Variable{Name: name, Value: value})
	}
	return task
}

// succeed runs a task that must succeed, and returns its state and its log.
func (h *hub) succeed(task protocol.Submission) (protocol.State, string) {
	h.T.Helper()
	state := h.Final(h.Submit(task))
	log := h.Log(state.ID)
	if state.Status != protocol.Success || state.ExitCode == nil || *state.ExitCode != 0 || state.Error != "" {
		h.T.Fatalf("state = %+v\nlog: %.2000s", state, log)
	}
	return state, log
}

// files returns the content of each file in a task's artifact.
func (h *hub) files(state protocol.State) map[string]string {
	h.T.Helper()
	files := map[string]string{}
	archive := tar.NewReader(strings.NewReader(h.Want(http.StatusOK, "GET", "/v1/artifacts/"+state.ArtifactID, "")))
	for {
		header, err := archive.Next()
		if errors.Is(err, io.EOF) {
			return files
		}
		hubtest.Must(h.T, err)
		content, err := io.ReadAll(archive)
		hubtest.Must(h.T, err)
		files[header.Name] = string(content)
	}
}

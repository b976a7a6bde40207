//go:build bench

package bench

import (
	"errors"
	"fmt"
	"net/http"
	"os/exec"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/sandboxd/sandboxd/internal/protocol"
	"github.com/sandboxd/sandboxd/internal/sandboxtest"
)

const runnerToken = "token-of-pollers"

// hub is a running sandboxhub, with the submitters' key.
type hub struct{ *sandboxtest.Server }

func startHub(t *testing.T) hub {
	addr := sandboxtest.FreeAddr(t)
	cmd := exec.Command(sandboxtest.HubBinary(t), "--addr", addr, "--data-dir", t.TempDir())
	cmd.Env = []string{"SANDBOXHUB_API_KEY=" + sandboxtest.Key, "SANDBOXHUB_RUNNER_TOKEN=" + runnerToken}
	return hub{startServer(t, cmd, addr, "/health")}
}

// startPolled returns a hub that has an idle poller.
func startPolled(t *testing.T, env *sandboxtest.Env) hub {
	h := startHub(t)
	poller := sandboxtest.Start(t, env.Command("poll", "--url", h.URL, "--token", runnerToken))
	sandboxtest.WaitFor(t, "the poller", func() bool { return strings.Contains(poller.Log(), "msg=polling") || poller.Ended() })
	if poller.Ended() {
		t.Fatal("the poller has ended")
	}
	return h
}

func (h hub) submit(job sandboxtest.Request) (protocol.State, error) {
	task := protocol.Task{Command: job.Code, Variables: []protocol.Variable{
		{Name: "CODE_LANGUAGE", Value: job.Language}, {Name: "CODE_DEPS", Value: strings.Join(job.Deps, " ")},
	}}
	return fetchJSON[protocol.State](h.Client, h.NewRequest(http.MethodPost, "/v1/tasks", "", encode(task)))
}

// running times a task from its submission to its final status. Its output is its log.
func (h hub) running(job sandboxtest.Request) side {
	var state protocol.State
	get := func(rest string) *http.Request {
		return h.NewRequest(http.MethodGet, "/v1/tasks/"+state.ID+rest, "", nil)
	}
	return side{
		run: func(int) (_ string, err error) {
			if state, err = h.submit(job); err == nil {
				state, err = fetchJSON[protocol.State](h.Client, get("?wait=120"))
			}
			if err == nil && state.Status != protocol.Success {
				err = fmt.Errorf("the task is %+v", state)
			}
			return "", err
		},
		after: func() (string, error) {
			log, err := fetch(h.Client, get("/log"))
			return string(log), err
		},
	}
}

func TestPoller(t *testing.T) {
	compare(t, row{
		section: warm, work: "a Python task, from submission to final status", samples: 15, pause: 100 * time.Millisecond,
		peer: program(t, podman, "python", "main.py", pythonPrint.Code, "python3"),
		ours: startPolled(t, install(t, "", "python")).running(pythonPrint), want: answer, target: atMost(0.5),
	})
}

// claiming times a claim as a poller makes it. The queue's length stays as it is.
func (h hub) claiming() side {
	poller := *h.Server
	poller.Key = runnerToken
	var lease protocol.Lease
	return side{
		before: func() error { _, err := h.submit(shellEcho); return err },
		run: func(int) (_ string, err error) {
			claim := protocol.Claim{PollerID: "bench", Tags: []string{}, Wait: 30}
			lease, err = fetchJSON[protocol.Lease](h.Client, poller.NewRequest(http.MethodPost, "/v1/leases", "", encode(claim)))
			return "", err
		},
		after: func() (string, error) {
			path, report := "/v1/leases/"+lease.ID, protocol.Report{Status: protocol.Success, ExitCode: new(0)}
			_, err := fetch(h.Client, poller.NewRequest(http.MethodPost, path+"/start", "", nil))
			if err == nil {
				_, err = fetch(h.Client, poller.NewRequest(http.MethodPost, path+"/finish", "", encode(report)))
			}
			return lease.Task.Command, err
		},
	}
}

func TestBacklog(t *testing.T) {
	const submitters = 50
	each := 200
	if testing.Short() {
		each = 4
	}
	full := startHub(t)
	errs := make([]error, submitters)
	var group sync.WaitGroup
	for s := range submitters {
		group.Go(func() {
			for i := 0; i < each && errs[s] == nil; i++ {
				_, errs[s] = full.submit(shellEcho)
			}
		})
	}
	group.Wait()
	must(t, errors.Join(errs...))
	// "No slower" has to allow for the noise of the disk.
	compare(t, row{
		section: sustained, work: fmt.Sprintf("a claim, with a backlog of %d tasks", submitters*each), samples: 120, want: echo, target: atMost(1.2),
		ours: full.claiming(), peer: startHub(t).claiming().named("ours, with no backlog"),
	})
}

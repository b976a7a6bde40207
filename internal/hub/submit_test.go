package hub_test

import (
	"fmt"
	"log/slog"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/sandboxd/sandboxd/internal/hub"
	"github.com/sandboxd/sandboxd/internal/hub/hubtest"
	"github.com/sandboxd/sandboxd/internal/protocol"
	"github.com/sandboxd/sandboxd/internal/sandboxtest"
)

func TestEachRouteTakesOnlyItsOwnToken(t *testing.T) {
	t.Parallel()
	r := newRig(t, nil)
	spec, err := hubtest.Spec()
	hubtest.Must(t, err)
	tokens := map[string]string{"apiKey": hubtest.APIKey, "runnerToken": hubtest.RunnerToken, "none": "", "wrong": "x"}
	for path, item := range spec.Paths.Map() {
		for method, operation := range item.Operations() {
			security := spec.Security
			if operation.Security != nil {
				security = *operation.Security
			}
			for scheme, token := range tokens {
				admitted := len(security) == 0 || security[0][scheme] != nil
				reply, err := hubtest.Client{T: t, URL: r.URL, Token: token}.Try(method, strings.NewReplacer("{", "", "}", "").Replace(path), "")
				hubtest.Must(t, err)
				noRoute := reply.Status == 405 || strings.Contains(string(reply.Body), `"Not Found"`)
				if noRoute || (reply.Status != 401) != admitted {
					t.Errorf("%s %s with %s: status %d: %.100s", method, path, scheme, reply.Status, reply.Body)
				}
			}
		}
	}
}

func TestBadInputIsNamed(t *testing.T) {
	t.Parallel()
	r := newRig(t, nil)
	for body, cause := range map[string]string{
		``:                                     "JSON",
		`command: x`:                           "JSON",
		`[]`:                                   "JSON object",
		`{"command":"x"}{}`:                    "single",
		"{\"command\":\"\xe9\"}":               "UTF-8",
		`{}`:                                   "command",
		`{"command":"x","timeout":1}`:          "timeout",
		`{"command":"x","tags":"a,b"}`:         "tags",
		`{"command":"x","tags":["a,b"]}`:       "comma",
		`{"command":"x","tags":[""]}`:          "tag",
		`{"command":"x","retries":11}`:         "retries",
		`{"command":"x","timeout_seconds":-1}`: "timeout_seconds",
		`{"command":"x","timeout_seconds":1e300}`:                   "timeout_seconds",
		`{"command":"x","variables":{"A":"b"}}`:                     "variables",
		`{"command":"x","variables":[{"name":"A=b"}]}`:              "variable 1",
		`{"command":"x","variables":[{"name":"A","value":1}]}`:      "value",
		`{"command":"x","variables":[{"name":"A","secrets":true}]}`: "secrets",
	} {
		if got := r.Want(400, "POST", "/v1/tasks", body); !strings.Contains(got, cause) {
			t.Errorf("%s: %s does not name %q", body, got, cause)
		}
	}
	r.claimNothing(0)
	for _, path := range []string{"/x?wait=soon", "/x?wait=NaN", "/x/log?offset=-1", "/x/log?follow=maybe", "?limit=0", "?status=done", "?cursor=x"} {
		r.Want(400, "GET", "/v1/tasks"+path, "")
	}
	r.Submit(task("x"))
	for _, path := range []string{"tasks/x", "tasks/*", "tasks/>", "tasks/a.b", "tasks/a%20b", "tasks/*/log", "artifacts/*"} {
		r.Want(404, "GET", "/v1/"+path, "")
	}
}

func TestLargestTaskAndOneSavedOnWindows(t *testing.T) {
	t.Parallel()
	r := newRig(t, nil)
	code := strings.Repeat("<", protocol.MaxTaskBytes-len(`{"command":""}`))
	r.Want(413, "POST", "/v1/tasks", `{"command":"x`+code+`"}`)
	r.Want(201, "POST", "/v1/tasks", `{"command":"`+code+`"}`)
	equal(t, "command", r.begin().Task.Command, code)
	r.Want(201, "POST", "/v1/tasks", "\ufeff{\r\n\"Command\": \"x\"\r\n}\r\n")
	equal(t, "command", r.begin().Task.Command, "x")
}

func TestIdempotencyKeyGivesOneTask(t *testing.T) {
	t.Parallel()
	r := newRig(t, nil)
	r.Key = "order 17"
	ids := make([]string, 8)
	var submitters sync.WaitGroup
	for i := range ids {
		submitters.Go(func() { ids[i] = r.Submit(task("x")) })
	}
	submitters.Wait()
	equal(t, "distinct ids", len(slices.Compact(ids)), 1)
	r.Want(409, "POST", "/v1/tasks", `{"command":"y"}`)
	r.step(204, r.begin(), "finish", success)
	equal(t, "id after the end", r.Submit(task("x")), ids[0])
	r.claimNothing(100 * time.Millisecond)
}

func TestFullQueueRefuses(t *testing.T) {
	t.Parallel()
	r := newRig(t, func(o *hub.Options) { o.MaxQueued = 1 })
	first := r.Submit(task("x"))
	r.Want(429, "POST", "/v1/tasks", `{"command":"y"}`)
	r.Cancel(first)
	r.Submit(task("z"))
}

func TestTaskThatNoPollerTakesFails(t *testing.T) {
	t.Parallel()
	r := newRig(t, func(o *hub.Options) { o.QueueTimeout = time.Millisecond })
	r.Submit(task("x", "gpu"))
	time.Sleep(2 * time.Millisecond)
	tasks := hubtest.Decode[protocol.TaskList](t, r.Get("/v1/tasks?status=failed")).Tasks
	if len(tasks) != 1 || !strings.Contains(tasks[0].Error, "No poller with the tags [gpu]") {
		t.Errorf("tasks = %+v", tasks)
	}
	r.claimNothing(0, "gpu")
}

func TestRetentionRemovesEverything(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	r := openRig(t, dir, nil)
	id := r.Submit(task("x"))
	lease := r.begin()
	r.step(204, lease, "log?offset=0", "log")
	r.step(204, lease, "artifact", "tar")
	r.step(204, lease, "finish", success)
	artifact := r.State(id).ArtifactID
	r.stop()

	r = openRig(t, dir, func(o *hub.Options) { o.Retention = time.Second })
	sandboxtest.WaitFor(t, "the task to go", func() bool { return r.Get("/v1/tasks") == "{\"tasks\":[]}\n" })
	for _, path := range []string{"tasks/" + id, "tasks/" + id + "/log", "artifacts/" + artifact} {
		r.Want(404, "GET", "/v1/"+path, "")
	}
	r.stop()
	_, js := openStore(t, dir)
	sandboxtest.WaitFor(t, "the output to go", func() bool {
		var stored uint64
		for info := range js.ListStreams(t.Context()).Info() {
			stored += info.State.Msgs
		}
		return stored == 0
	})
}

func openStore(t *testing.T, dir string) (*hub.Embedded, jetstream.JetStream) {
	embedded, err := hub.Embed(dir, slog.New(slog.DiscardHandler))
	hubtest.Must(t, err)
	t.Cleanup(func() { hubtest.Must(t, embedded.Close()) })
	js, err := jetstream.New(embedded.Conn)
	hubtest.Must(t, err)
	return embedded, js
}

func TestAnotherFormatOrASecondServerIsRefused(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	openRig(t, dir, nil).stop()
	embedded, js := openStore(t, dir)
	if _, err := hub.Embed(dir, slog.Default()); err == nil || !strings.Contains(err.Error(), "another hub") {
		t.Errorf("a second server: %v", err)
	}

	stream, err := js.Stream(t.Context(), "SANDBOXHUB_TASKS")
	hubtest.Must(t, err)
	config := stream.CachedInfo().Config
	config.Metadata["sandboxhub.format"] = "2"
	_, err = js.UpdateStream(t.Context(), config)
	hubtest.Must(t, err)
	if _, err := hub.Open(t.Context(), embedded.Conn, hub.Defaults()); err == nil || !strings.Contains(err.Error(), `format "2"`) {
		t.Errorf("another format: %v", err)
	}
}

func TestListGivesEachTaskOnceTheLatestFirst(t *testing.T) {
	t.Parallel()
	r := newRig(t, nil)
	var want, got []string
	for i := range 300 {
		want = append(want, r.Submit(task("x")))
		if i%3 == 0 {
			r.Cancel(want[i])
		}
	}
	for cursor, more := "", true; more; more = cursor != "" {
		page := hubtest.Decode[protocol.TaskList](t, r.Get("/v1/tasks?limit=290&cursor="+cursor))
		for _, state := range page.Tasks {
			got = append(got, state.ID)
		}
		cursor = page.Next
	}
	slices.Reverse(want)
	if !slices.Equal(got, want) {
		t.Errorf("listed %d tasks, want the %d in reverse order", len(got), len(want))
	}
	equal(t, "canceled tasks", len(hubtest.Decode[protocol.TaskList](t, r.Get("/v1/tasks?status=canceled&limit=1000")).Tasks), 100)
}

func TestPollersAndMetrics(t *testing.T) {
	t.Parallel()
	r := newRig(t, nil)
	for _, description := range []string{"old", "new"} {
		r.poller.Want(204, "PUT", "/v1/pollers/p1", fmt.Sprintf(`{"description":%q,"later_field":1}`, description))
	}
	r.poller.Want(400, "PUT", "/v1/pollers/a.b", "{}")
	pollers := hubtest.Decode[protocol.PollerList](t, r.Get("/v1/pollers")).Pollers
	if len(pollers) != 1 || pollers[0].Description != "new" {
		t.Errorf("pollers = %+v", pollers)
	}
	r.Cancel(r.Submit(task("x")))
	metrics := r.Get("/metrics")
	for _, line := range []string{"tasks_submitted_total 1", `status_changes_total{status="canceled"} 1`, `requests_total{code="400"} 1`} {
		if !strings.Contains(metrics, "\nsandboxhub_"+line+"\n") {
			t.Errorf("no %s in the metrics", line)
		}
	}
}

// BenchmarkClaim times a claim and its start, behind a backlog of each size.
func BenchmarkClaim(b *testing.B) {
	for _, backlog := range []int{0, 10_000} {
		b.Run(fmt.Sprint("backlog=", backlog), func(b *testing.B) {
			r := newRig(b, nil)
			for range backlog {
				r.Submit(task("x"))
			}
			for b.Loop() {
				b.StopTimer()
				r.Submit(task("x"))
				b.StartTimer()
				lease := r.begin()
				b.StopTimer()
				r.step(http.StatusNoContent, lease, "finish", success)
				b.StartTimer()
			}
		})
	}
}

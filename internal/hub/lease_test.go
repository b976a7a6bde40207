package hub_test

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"testing/iotest"
	"time"

	"github.com/sandboxd/sandboxd/internal/hub"
	"github.com/sandboxd/sandboxd/internal/hub/hubtest"
	"github.com/sandboxd/sandboxd/internal/protocol"
)

func TestEveryStepCanBeRepeated(t *testing.T) {
	t.Parallel()
	r := newRig(t, nil)
	id := r.Submit(task("print(1)"))
	equal(t, "status", r.State(id).Status, protocol.Pending)
	lease := r.claim()
	equal(t, "command", lease.Task.Command, "print(1)")
	tar := strings.Repeat("0123456789", 150_000)
	for _, call := range [][2]string{
		{"start", ""}, {"log?offset=0", "one "}, {"log?offset=2", "e two"}, {"artifact", tar}, {"finish", success},
	} {
		r.step(204, lease, call[0], call[1])
		r.step(204, lease, call[0], call[1])
	}
	r.step(204, lease, "finish", `{"status":"failed"}`)

	state := r.Final(id)
	equal(t, "status", state.Status, protocol.Success)
	equal(t, "attempts", state.Attempts, 1)
	equal(t, "log", r.Log(id), "one two")
	equal(t, "log from 5", r.Get("/v1/tasks/"+id+"/log?offset=5"), "wo")
	equal(t, "log from 2", r.Get("/v1/tasks/"+id+"/log?offset=2"), "e two")
	equal(t, "artifact", r.Get("/v1/artifacts/"+state.ArtifactID), tar)
	r.step(410, lease, "log?offset=7", "late")
	r.claimNothing(0)
}

func TestTaskGoesOnlyToAPollerWithAllItsTags(t *testing.T) {
	t.Parallel()
	r := newRig(t, nil)
	both, one := r.Submit(task("x", "GPU", "eu.west *")), r.Submit(task("x", "gpu"))
	r.claimNothing(100 * time.Millisecond)
	r.claimNothing(100*time.Millisecond, "eu.west *", "other")
	equal(t, "task", r.begin("gpu").TaskID, one)
	r.claimNothing(100*time.Millisecond, "gpu")
	equal(t, "task", r.begin("other", "eu.west *", " Gpu").TaskID, both)
}

func TestBacklogDoesNotStarveAnotherTagSet(t *testing.T) {
	t.Parallel()
	r := newRig(t, nil)
	for range 40 {
		r.Submit(task("bulk"))
	}
	urgent := r.Submit(task("x", "rare"))
	for range 40 {
		if r.begin("rare").TaskID == urgent {
			return
		}
	}
	t.Error("the whole backlog came first")
}

func TestLostDeliveryIsOfferedAgain(t *testing.T) {
	t.Parallel()
	r := newRig(t, shortLease)
	id := r.Submit(task("x"))
	lost, again := r.claim(), r.claim()
	equal(t, "task", again.TaskID, id)
	r.wantFenced(lost)
	r.step(204, again, "start", "")
	equal(t, "attempts", r.State(id).Attempts, 1)
}

func TestStartedTaskOfALostPollerFails(t *testing.T) {
	t.Parallel()
	r := newRig(t, shortLease)
	id := r.Submit(task("x"))
	lease := r.begin()
	r.step(204, lease, "log?offset=0", "so far")
	if state := r.Final(id); state.Status != protocol.Failed || !strings.Contains(state.Error, "lease ran out") {
		t.Errorf("state = %+v", state)
	}
	equal(t, "log", r.Log(id), "so far")
	r.wantFenced(lease)
	r.claimNothing(2 * time.Second)
}

func TestRetriesFollowLostAndStoppedPollersOnly(t *testing.T) {
	t.Parallel()
	r := newRig(t, shortLease)
	submission := task("x")
	submission.Retries = 5
	id := r.Submit(submission)
	lost := r.begin()
	r.step(204, lost, "log?offset=0", "first")
	stopped := r.begin()
	r.wantFenced(lost)
	r.step(204, stopped, "finish", `{"status":"failed","interrupted":true}`)
	last := r.begin()
	r.step(204, last, "log?offset=0", "third")
	r.step(204, last, "finish", `{"status":"failed","exit_code":3,"error":"no"}`)
	if state := r.Final(id); state.Attempts != 3 || state.Error != "no" || *state.ExitCode != 3 {
		t.Errorf("state = %+v", state)
	}
	equal(t, "log", r.Log(id), "third")
}

func TestRetriesRunOut(t *testing.T) {
	t.Parallel()
	r := newRig(t, nil)
	submission := task("x")
	submission.Retries = 1
	id := r.Submit(submission)
	for range 2 {
		r.step(204, r.begin(), "finish", `{"status":"failed","error":"stopped","interrupted":true}`)
	}
	equal(t, "error", r.State(id).Error, "stopped")
}

func TestOutageLongerThanTheLeaseLosesNoResult(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	r := openRig(t, dir, shortLease)
	running, waiting := r.Submit(task("x")), r.Submit(task("x", "tag"))
	lease := r.begin()
	r.stop()
	time.Sleep(time.Second)

	r = openRig(t, dir, nil)
	equal(t, "status", r.State(running).Status, protocol.Running)
	r.claimNothing(100 * time.Millisecond)
	r.step(204, lease, "finish", success)
	equal(t, "status", r.State(running).Status, protocol.Success)
	equal(t, "task", r.claim("tag").TaskID, waiting)
}

func TestCancel(t *testing.T) {
	t.Parallel()
	r := newRig(t, nil)
	equal(t, "a pending task", r.Cancel(r.Submit(task("x"))).Status, protocol.Canceled)
	r.claimNothing(0)

	id := r.Submit(task("x"))
	offered := r.claim()
	equal(t, "an offered task", r.Cancel(id).Status, protocol.Canceled)
	r.wantFenced(offered)

	id = r.Submit(task("x"))
	lease := r.begin()
	canceled := make(chan protocol.State, 1)
	go func() { canceled <- r.Cancel(id) }()
	for !hubtest.Decode[protocol.Renewed](t, r.step(200, lease, "renew", `{"wait_seconds":20}`)).Canceled {
		t.Log("not canceled yet")
	}
	r.step(204, lease, "finish", `{"status":"canceled"}`)
	<-canceled
	equal(t, "a running task", r.State(id).Status, protocol.Canceled)
	// A write would restart the task's retention, and it would outlive its log.
	later := r.Cancel(r.Submit(task("x"))).ID
	r.Cancel(id)
	equal(t, "the latest change", hubtest.Decode[protocol.TaskList](t, r.Get("/v1/tasks")).Tasks[0].ID, later)

	id = r.Submit(task("x"))
	r.step(204, r.begin(), "finish", success)
	equal(t, "a finished task", r.Cancel(id).Status, protocol.Success)
}

func TestLeaseReachesOnlyItsOwnTask(t *testing.T) {
	t.Parallel()
	r := newRig(t, nil)
	r.Submit(task("mine"))
	mine := r.begin()
	running := r.Submit(task("another's"))
	r.begin()
	pending := r.Submit(task("nobody's"))
	for _, id := range []string{running, pending} {
		for _, forged := range []string{id, id + "-", strings.Replace(mine.ID, mine.TaskID, id, 1)} {
			r.wantFenced(protocol.Lease{ID: forged})
		}
	}
	r.wantFenced(protocol.Lease{ID: "*"})
	r.step(204, mine, "finish", success)
}

func TestOutputLimits(t *testing.T) {
	t.Parallel()
	r := newRig(t, func(o *hub.Options) { o.MaxLogBytes, o.MaxArtifactBytes = 1024, 2048 })
	id := r.Submit(task("x"))
	lease := r.begin()
	r.step(409, lease, "log?offset=1", "gap")
	r.step(400, lease, "log", "x")
	r.step(204, lease, "log?offset=0", strings.Repeat("x", 1024))
	r.step(413, lease, "log?offset=1024", "x")
	r.step(413, lease, "artifact", strings.Repeat("x", 2049))
	r.step(400, lease, "finish", `{"status":"running"}`)
	r.step(413, lease, "finish", fmt.Sprintf(`{"status":"failed","error":"%9000s"}`, ""))

	path := "/v1/leases/" + lease.ID + "/artifact"
	chunked, err := http.DefaultClient.Do(r.poller.Request("PUT", path, io.MultiReader(strings.NewReader(strings.Repeat("x", 2049)))))
	hubtest.Must(t, err)
	chunked.Body.Close()
	equal(t, "status of a chunked upload", chunked.StatusCode, 413)
	cutOff := io.MultiReader(strings.NewReader("half"), iotest.ErrReader(io.ErrUnexpectedEOF))
	if resp, err := http.DefaultClient.Do(r.poller.Request("PUT", path, cutOff)); err == nil {
		resp.Body.Close()
		t.Error("an upload that was cut off got an answer")
	}
	r.step(204, lease, "finish", success)
	equal(t, "artifact", r.Final(id).ArtifactID, "")
}

func TestFailedTaskHasNoArtifact(t *testing.T) {
	t.Parallel()
	r := newRig(t, nil)
	id := r.Submit(task("x"))
	lease := r.begin()
	r.step(204, lease, "artifact", "tar")
	r.step(204, lease, "finish", `{"status":"failed"}`)
	equal(t, "artifact", r.Final(id).ArtifactID, "")
	r.Want(404, "GET", "/v1/artifacts/"+id, "")
}

func TestFollowSendsTheLogAsItComes(t *testing.T) {
	t.Parallel()
	r := newRig(t, nil)
	id := r.Submit(task("x"))
	resp, err := http.DefaultClient.Do(r.Request("GET", "/v1/tasks/"+id+"/log?follow=true", nil))
	hubtest.Must(t, err)
	defer resp.Body.Close()
	lease := r.begin()
	r.step(204, lease, "log?offset=0", "<html>")
	first := make([]byte, 6)
	_, err = io.ReadFull(resp.Body, first)
	hubtest.Must(t, err)
	r.step(204, lease, "log?offset=6", "\xffend")
	r.step(204, lease, "finish", success)
	rest, err := io.ReadAll(resp.Body)
	hubtest.Must(t, err)
	equal(t, "log", string(first)+string(rest), "<html>\xffend")
	equal(t, "content type", resp.Header.Get("Content-Type"), "text/plain; charset=utf-8")
}

func TestFollowIsCutOffWhenTheHubStops(t *testing.T) {
	t.Parallel()
	r := newRig(t, nil)
	resp, err := http.DefaultClient.Do(r.Request("GET", "/v1/tasks/"+r.Submit(task("x"))+"/log?follow=true", nil))
	hubtest.Must(t, err)
	defer resp.Body.Close()
	r.stop()
	if _, err := io.ReadAll(resp.Body); err == nil {
		t.Error("the log of an unfinished task ended cleanly")
	}
	r.Want(503, "GET", "/health", "")
}

package hub_test

import (
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/sandboxd/sandboxd/internal/hub"
	"github.com/sandboxd/sandboxd/internal/hub/hubtest"
	"github.com/sandboxd/sandboxd/internal/protocol"
	"github.com/sandboxd/sandboxd/internal/sandboxtest"
)

// rig is a hub with its submitter. The test plays the poller.
type rig struct {
	hubtest.Client
	poller hubtest.Client
	stop   func()
}

func newRig(t testing.TB, adjust func(*hub.Options)) *rig {
	return openRig(t, t.TempDir(), adjust)
}

func openRig(t testing.TB, dir string, adjust func(*hub.Options)) *rig {
	handler, stop := hubtest.Open(t, dir, adjust)
	return rigAround(t, httptest.NewServer(handler), stop)
}

func rigAround(t testing.TB, server *httptest.Server, stop func()) *rig {
	t.Cleanup(server.Close)
	return &rig{
		Client: hubtest.Client{T: t, URL: server.URL, Token: hubtest.APIKey},
		poller: hubtest.Client{T: t, URL: server.URL, Token: hubtest.RunnerToken},
		stop:   stop,
	}
}

func shortLease(o *hub.Options) { o.Lease = time.Second }

func task(command string, tags ...string) protocol.Submission {
	return protocol.Submission{Task: protocol.Task{Command: command}, Tags: tags}
}

func (r *rig) claimBody(wait time.Duration, tags []string) string {
	return hubtest.Encode(r.T, protocol.Claim{PollerID: "p", Tags: tags, Wait: protocol.Seconds(wait.Seconds())})
}

func (r *rig) claim(tags ...string) protocol.Lease {
	r.T.Helper()
	return hubtest.Decode[protocol.Lease](r.T, r.poller.Want(http.StatusOK, "POST", "/v1/leases", r.claimBody(sandboxtest.Patience, tags)))
}

func (r *rig) claimNothing(wait time.Duration, tags ...string) {
	r.T.Helper()
	r.poller.Want(http.StatusNoContent, "POST", "/v1/leases", r.claimBody(wait, tags))
}

// step makes one of a lease's calls.
func (r *rig) step(status int, lease protocol.Lease, step, body string) string {
	r.T.Helper()
	method := "PUT"
	if step == "start" || step == "renew" || step == "finish" {
		method = "POST"
	}
	return r.poller.Want(status, method, "/v1/leases/"+lease.ID+"/"+step, body)
}

func (r *rig) begin(tags ...string) protocol.Lease {
	r.T.Helper()
	lease := r.claim(tags...)
	r.step(204, lease, "start", "")
	return lease
}

func (r *rig) wantFenced(lease protocol.Lease) {
	r.T.Helper()
	for step, body := range map[string]string{"start": "", "renew": "{}", "log?offset=0": "x", "artifact": "x", "finish": success} {
		r.step(410, lease, step, body)
	}
}

const success = `{"status":"success","exit_code":0}`

func equal[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s = %.300v, want %.300v", what, got, want)
	}
}

package faults

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"mime/multipart"
	"net/http"
	"slices"
	"strings"

	"github.com/sandboxd/sandboxd/internal/sandboxtest"
)

// These calls return errors where sandboxtest's end the test: they run on goroutines, against a server that may die.

type (
	request = sandboxtest.Request
	reply   = sandboxtest.Reply
)

func shell(code string) request  { return request{Language: "sh", Code: code} }
func python(code string) request { return request{Language: "python", Code: code} }

// file is one under an identity's files/.
type file struct{ identity, name string }

// errCut means that no whole answer came.
var errCut = errors.New("no answer")

func (r *rig) send(ctx context.Context, req *http.Request) (reply, error) {
	resp, err := r.Client.Do(req.WithContext(ctx))
	if err != nil {
		return reply{}, errors.Join(errCut, err)
	}
	defer resp.Body.Close()
	got := reply{Response: sandboxtest.Response{Status: resp.StatusCode}, Outcome: sandboxtest.Outcome{ExitCode: -1}}
	if got.Body, err = io.ReadAll(resp.Body); err != nil {
		return reply{}, errors.Join(errCut, err)
	}
	if req.Method == http.MethodPost {
		err = json.Unmarshal(got.Body, &got)
	}
	return got, err
}

// succeed sends a request that must get 200, and returns the body.
func (r *rig) succeed(ctx context.Context, req *http.Request) (string, error) {
	got, err := r.send(ctx, req)
	if err == nil && got.Status != http.StatusOK {
		err = fmt.Errorf("%s %s: %v", req.Method, req.URL.RequestURI(), got)
	}
	return string(got.Body), err
}

func (r *rig) jobRequest(identity string, job request) *http.Request {
	path := "/v1/run"
	if job.Command != "" {
		path = "/v1/exec"
	}
	body, _ := json.Marshal(job) // it has only strings and numbers
	return r.NewRequest(http.MethodPost, path, identity, bytes.NewReader(body))
}

func (r *rig) job(ctx context.Context, identity string, job request) (reply, error) {
	return r.send(ctx, r.jobRequest(identity, job))
}

// prints runs a job that must succeed with this output.
func (r *rig) prints(ctx context.Context, identity string, job request, want string) error {
	got, err := r.job(ctx, identity, job)
	if err == nil && (got.Status != http.StatusOK || got.ExitCode != 0 || got.Stdout != want) {
		err = fmt.Errorf("%.80q: got %v, want stdout %q", job.Command+job.Code, got, want)
	}
	return err
}

// ends runs a job that must end for this reason, with this in its message.
func (r *rig) ends(ctx context.Context, identity string, job request, reason, inMessage string) error {
	got, err := r.job(ctx, identity, job)
	if err == nil && (got.Reason != reason || !strings.Contains(got.Message, inMessage)) {
		err = fmt.Errorf("%.80q: got %v, want reason %s and a message with %q", job.Command+job.Code, got, reason, inMessage)
	}
	return err
}

func (r *rig) uploadRequest(f file, content string) *http.Request {
	var body bytes.Buffer // which takes every write
	form := multipart.NewWriter(&body)
	part, _ := form.CreateFormFile("file", f.name)
	_, _ = io.WriteString(part, content)
	_ = form.Close()
	req := r.NewRequest(http.MethodPost, "/v1/files", f.identity, &body)
	req.Header.Set("Content-Type", form.FormDataContentType())
	return req
}

// upload notes the file once the server has acknowledged it.
func (r *rig) upload(ctx context.Context, f file, content string) error {
	_, err := r.succeed(ctx, r.uploadRequest(f, content))
	if err == nil {
		r.acknowledge(f, content)
	}
	return err
}

func (r *rig) acknowledge(f file, content string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.acked[f] = content
}

func (r *rig) downloadRequest(f file) *http.Request {
	return r.NewRequest(http.MethodGet, "/v1/path?path=files/"+f.name, f.identity, nil)
}

// holds checks that a file is one of these versions.
func (r *rig) holds(ctx context.Context, f file, versions ...string) error {
	got, err := r.succeed(ctx, r.downloadRequest(f))
	if err == nil && !slices.Contains(versions, got) {
		err = fmt.Errorf("%v is %d bytes, %.40q; want %.40q", f, len(got), got, versions)
	}
	return err
}

func (r *rig) delete(ctx context.Context, identity, path string) error {
	_, err := r.succeed(ctx, r.NewRequest(http.MethodDelete, path, identity, nil))
	return err
}

// awaitFile waits for a running command to make a file.
func (r *rig) awaitFile(f file) {
	r.t.Helper()
	sandboxtest.WaitFor(r.t, fmt.Sprint(f), func() bool { return r.Send(r.downloadRequest(f)).Status == http.StatusOK })
}

// answers checks that a resident sandbox and a one-off work.
func (r *rig) answers(ctx context.Context, identity string, n int) error {
	line, want := fmt.Sprintf("echo $((%d * 7)) >/tmp/n; cat /tmp/n", n), fmt.Sprintln(n*7)
	return errors.Join(r.prints(ctx, identity, request{Command: line}, want), r.prints(ctx, "", shell(line), want))
}

// Package hubtest calls a hub from tests, and holds every answer to the OpenAPI file.
package hubtest

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"strings"
	"sync"
	"testing"

	"github.com/getkin/kin-openapi/openapi3"
	"github.com/getkin/kin-openapi/openapi3filter"
	"github.com/getkin/kin-openapi/routers"
	"github.com/getkin/kin-openapi/routers/legacy"

	"github.com/sandboxd/sandboxd/internal/hub"
	"github.com/sandboxd/sandboxd/internal/protocol"
	"github.com/sandboxd/sandboxd/internal/sandboxtest"
)

// The secrets of every hub in the tests.
const (
	APIKey      = "key-of-submitters"
	RunnerToken = "token-of-pollers"
)

// Open starts a hub in this process, with its data in dir. It ends with the test, or when stop is called.
func Open(t testing.TB, dir string, adjust func(*hub.Options)) (handler http.Handler, stop func()) {
	t.Helper()
	opts := hub.Defaults()
	opts.APIKey, opts.RunnerToken, opts.Log = APIKey, RunnerToken, slog.New(slog.DiscardHandler)
	if adjust != nil {
		adjust(&opts)
	}
	embedded, err := hub.Embed(dir, opts.Log)
	Must(t, err)
	h, err := hub.Open(t.Context(), embedded.Conn, opts)
	Must(t, err)
	stop = sync.OnceFunc(func() {
		h.Close()
		Must(t, embedded.Close())
	})
	t.Cleanup(stop)
	return h.Handler(), stop
}

// Must ends the test if err is not nil.
func Must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// Spec returns the OpenAPI file.
var Spec = sync.OnceValues(func() (*openapi3.T, error) {
	openapi3filter.RegisterBodyDecoder("application/x-tar", openapi3filter.FileBodyDecoder)
	return openapi3.NewLoader().LoadFromData(protocol.OpenAPI)
})

var router = sync.OnceValues(func() (routers.Router, error) {
	spec, err := Spec()
	if err != nil {
		return nil, err
	}
	return legacy.NewRouter(spec) // which validates it
})

func describe(req *http.Request) (*openapi3filter.RequestValidationInput, error) {
	r, err := router()
	if err != nil {
		return nil, err
	}
	route, params, err := r.FindRoute(req)
	return &openapi3filter.RequestValidationInput{
		Request: req, Route: route, PathParams: params,
		Options: &openapi3filter.Options{IncludeResponseStatus: true, AuthenticationFunc: openapi3filter.NoopAuthenticationFunc},
	}, err
}

// CheckRequest says how a request departs from the OpenAPI file. Its body can still be read afterwards.
func CheckRequest(req *http.Request) error {
	input, err := describe(req)
	if err != nil {
		return err
	}
	return openapi3filter.ValidateRequest(req.Context(), input)
}

func checkReply(req *http.Request, reply Reply) error {
	input, err := describe(req)
	if err != nil {
		return err
	}
	return openapi3filter.ValidateResponse(context.Background(), &openapi3filter.ResponseValidationInput{
		RequestValidationInput: input, Options: input.Options,
		Status: reply.Status, Header: reply.Header, Body: io.NopCloser(bytes.NewReader(reply.Body)),
	})
}

// Client calls one hub with one token.
type Client struct {
	T          testing.TB
	URL, Token string
	// Key is sent as the Idempotency-Key.
	Key string
}

// Reply is an answer that has been read to its end.
type Reply = sandboxtest.Response

// Request returns a request with the client's token.
func (c Client) Request(method, path string, body io.Reader) *http.Request {
	req, err := http.NewRequestWithContext(c.T.Context(), method, c.URL+path, body)
	Must(c.T, err)
	req.Header.Set("Authorization", "Bearer "+c.Token)
	if c.Key != "" {
		req.Header.Set("Idempotency-Key", c.Key)
	}
	return req
}

// Try sends a request, and returns an error if no whole answer comes.
func (c Client) Try(method, path, body string) (Reply, error) {
	req := c.Request(method, path, strings.NewReader(body))
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		return Reply{}, err
	}
	defer resp.Body.Close()
	reply := Reply{Status: resp.StatusCode, Header: resp.Header}
	if reply.Body, err = io.ReadAll(resp.Body); err != nil {
		return Reply{}, err
	}
	if err := checkReply(req, reply); err != nil {
		c.T.Errorf("%s %s: the answer is not as the OpenAPI file has it: %v", method, path, err)
	}
	return reply, nil
}

// Want sends a request that must get this status, and returns the answer's body.
func (c Client) Want(status int, method, path, body string) string {
	c.T.Helper()
	reply, err := c.Try(method, path, body)
	Must(c.T, err)
	if reply.Status != status {
		c.T.Fatalf("%s %s: status %d, want %d: %.300s", method, path, reply.Status, status, reply.Body)
	}
	return string(reply.Body)
}

// Get returns the body at path.
func (c Client) Get(path string) string {
	c.T.Helper()
	return c.Want(http.StatusOK, http.MethodGet, path, "")
}

// Submit queues a task, and returns its id.
func (c Client) Submit(task protocol.Submission) string {
	c.T.Helper()
	return Decode[protocol.State](c.T, c.Want(http.StatusCreated, http.MethodPost, "/v1/tasks", Encode(c.T, task))).ID
}

// State returns a task as it is now.
func (c Client) State(id string) protocol.State {
	c.T.Helper()
	return Decode[protocol.State](c.T, c.Get("/v1/tasks/"+id))
}

// Final waits for a task's end.
func (c Client) Final(id string) protocol.State {
	c.T.Helper()
	state := Decode[protocol.State](c.T, c.Get(fmt.Sprintf("/v1/tasks/%s?wait=%.0f", id, sandboxtest.Patience.Seconds())))
	if !state.Status.Final() {
		c.T.Fatalf("task %s is still %s", id, state.Status)
	}
	return state
}

// Cancel cancels a task.
func (c Client) Cancel(id string) protocol.State {
	c.T.Helper()
	return Decode[protocol.State](c.T, c.Want(http.StatusOK, http.MethodPost, "/v1/tasks/"+id+"/cancel", ""))
}

// Log returns a task's log so far.
func (c Client) Log(id string) string {
	c.T.Helper()
	return c.Get("/v1/tasks/" + id + "/log")
}

// Encode returns v as JSON.
func Encode(t testing.TB, v any) string {
	t.Helper()
	data, err := json.Marshal(v)
	Must(t, err)
	return string(data)
}

// Decode reads JSON.
func Decode[T any](t testing.TB, text string) (v T) {
	t.Helper()
	Must(t, json.Unmarshal([]byte(text), &v))
	return v
}

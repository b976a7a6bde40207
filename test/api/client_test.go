// Package api_test checks the HTTP API of the built binary. Every reply is also checked against the OpenAPI file.
package api_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"mime/multipart"
	"net/http"
	"net/url"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"

	"github.com/getkin/kin-openapi/openapi3"
	"github.com/getkin/kin-openapi/openapi3filter"
	"github.com/getkin/kin-openapi/routers"
	"github.com/getkin/kin-openapi/routers/legacy"

	"github.com/sandboxd/sandboxd/internal/sandboxtest"
)

type (
	request  = sandboxtest.Request
	response = sandboxtest.Response
)

const specFile = "../../internal/api/openapi.json"

var (
	spec = sync.OnceValue(func() *openapi3.T {
		doc, err := openapi3.NewLoader().LoadFromFile(specFile)
		if err != nil {
			panic(err)
		}
		return doc
	})
	specRouter = sync.OnceValue(func() routers.Router {
		router, err := legacy.NewRouter(spec())
		if err != nil {
			panic(err)
		}
		return router
	})
)

// checked is a transport that holds each reply to the OpenAPI file and to the headers that all must have.
type checked struct {
	*http.Transport
	t *testing.T
}

func (c checked) RoundTrip(req *http.Request) (*http.Response, error) {
	resp, err := c.Transport.RoundTrip(req)
	if err != nil {
		return nil, err
	}
	if h := resp.Header; h.Get("X-Request-Id") == "" || h.Get("X-Content-Type-Options") != "nosniff" || h.Get("Cache-Control") != "no-store" {
		c.t.Errorf("%s %s: headers %v", req.Method, req.URL.Path, h)
	}
	route, params, unknown := specRouter().FindRoute(req)
	if unknown != nil {
		if !slices.Contains([]int{401, 404, 405}, resp.StatusCode) {
			c.t.Errorf("%s %s gave %d, but is not in the OpenAPI file", req.Method, req.URL.Path, resp.StatusCode)
		}
		return resp, nil
	}
	input := &openapi3filter.ResponseValidationInput{
		RequestValidationInput: &openapi3filter.RequestValidationInput{Request: req, PathParams: params, Route: route},
		Status:                 resp.StatusCode, Header: resp.Header,
		Options: &openapi3filter.Options{IncludeResponseStatus: true, ExcludeResponseBody: true},
	}
	if resp.Header.Get("Content-Type") == "application/json" && resp.Header.Get("Content-Disposition") == "" {
		body, err := io.ReadAll(resp.Body)
		if resp.Body.Close(); err != nil {
			return nil, err
		}
		resp.Body = io.NopCloser(bytes.NewReader(body))
		input.SetBodyBytes(body).Options.ExcludeResponseBody = false
	}
	if err := openapi3filter.ValidateResponse(req.Context(), input); err != nil {
		c.t.Errorf("%s %s: %.3000v", req.Method, req.URL.Path, err)
	}
	return resp, nil
}

// client is one identity's view of a server.
type client struct {
	*sandboxtest.Server
	t  *testing.T
	id string
}

func serve(t *testing.T, settings string) *client {
	t.Helper()
	return serveEnv(t, sandboxtest.New(t, settings))
}

// fresh is an installation with its own data directory and a small exec image.
func fresh(t *testing.T, settings string) *sandboxtest.Env {
	t.Helper()
	return sandboxtest.NewFresh(t, "exec_image: "+sandboxtest.Image(t, "shell")+"\n"+settings)
}

func serveEnv(t *testing.T, env *sandboxtest.Env, flags ...string) *client {
	t.Helper()
	c := start(t, env, flags...)
	c.Await("/ready")
	return c
}

func start(t *testing.T, env *sandboxtest.Env, flags ...string) *client {
	t.Helper()
	server := env.StartServer(flags...)
	server.Client.Transport = checked{server.Client.Transport.(*http.Transport), t}
	return &client{Server: server, t: t, id: sandboxtest.Identity(t)}
}

func (c *client) transport() *http.Transport { return c.Client.Transport.(checked).Transport }

// another is a new identity on the same server, for t.
func (c *client) another(t *testing.T) *client {
	return &client{Server: c.For(t), t: t, id: sandboxtest.Identity(t)}
}

func (c *client) as(id string) *client { return &client{Server: c.Server, t: c.t, id: id} }

func (c *client) build(method, path string, body io.Reader, headers ...string) *http.Request {
	c.t.Helper()
	req := c.NewRequest(method, path, c.id, body)
	for pair := range slices.Chunk(headers, 2) {
		req.Header.Set(pair[0], pair[1])
	}
	return req
}

func (c *client) get(path string, headers ...string) response {
	c.t.Helper()
	return c.Send(c.build(http.MethodGet, path, nil, headers...))
}

func (c *client) post(path, body string, headers ...string) response {
	c.t.Helper()
	return c.Send(c.build(http.MethodPost, path, strings.NewReader(body), headers...))
}

func (c *client) delete(path string) response {
	c.t.Helper()
	return c.Do(http.MethodDelete, path, c.id, nil)
}

func at(route string, paths ...string) string {
	return route + "?" + url.Values{"path": paths}.Encode()
}

func (c *client) exec(command string) sandboxtest.Reply {
	c.t.Helper()
	return c.Exec(c.id, request{Command: command})
}

// sh runs a command that must succeed, and gives its output.
func (c *client) sh(command string) string {
	c.t.Helper()
	reply := c.exec(command)
	if reply.Status != http.StatusOK || reply.ExitCode != 0 {
		c.t.Fatalf("%s: %v", command, reply)
	}
	return reply.Stdout
}

// untilReleased is the part of a command that says it runs, and then waits for release.
const untilReleased = `touch /workspace/running; until [ -e /workspace/files/release ]; do sleep 0.02; done; rm /workspace/running /workspace/files/release`

// background sends a request and gives a function that waits for its reply, whose status is 0 if there is none.
func (c *client) background(req *http.Request) func() response {
	done := make(chan response, 1)
	go func() {
		resp, err := c.Client.Do(req)
		if err != nil {
			done <- response{Body: []byte(err.Error())}
			return
		}
		defer resp.Body.Close()
		body, _ := io.ReadAll(resp.Body)
		done <- response{Status: resp.StatusCode, Header: resp.Header, Body: body}
	}()
	return func() response { return <-done }
}

func (c *client) execRequest(command string, headers ...string) *http.Request {
	c.t.Helper()
	return c.build(http.MethodPost, "/v1/exec", strings.NewReader(toJSON(c.t, request{Command: command, TimeoutSeconds: 300})), headers...)
}

// hold starts a command that holds untilReleased, and waits until it has got there.
func (c *client) hold(command string) (wait func() response) {
	c.t.Helper()
	wait = c.background(c.execRequest(command))
	c.awaitFile("running")
	return wait
}

func (c *client) release() {
	c.t.Helper()
	wantStatus(c.t, c.upload("release", ""), http.StatusOK)
}

func (c *client) awaitFile(path string) {
	c.t.Helper()
	sandboxtest.WaitFor(c.t, path, func() bool { return c.get(at("/v1/path", path)).Status == http.StatusOK })
}

// part is a text field or, with a file name, a file.
type part struct{ field, filename, content string }

func form(t *testing.T, parts ...part) (body, contentType string) {
	t.Helper()
	var text strings.Builder
	writer := multipart.NewWriter(&text)
	for _, p := range parts {
		if p.filename == "" {
			must(t, writer.WriteField(p.field, p.content))
			continue
		}
		file, err := writer.CreateFormFile(p.field, p.filename)
		must(t, err)
		_, err = io.WriteString(file, p.content)
		must(t, err)
	}
	must(t, writer.Close())
	return text.String(), writer.FormDataContentType()
}

func (c *client) postForm(path string, parts ...part) response {
	c.t.Helper()
	body, contentType := form(c.t, parts...)
	return c.post(path, body, "Content-Type", contentType)
}

func (c *client) upload(name, content string) response {
	c.t.Helper()
	return c.postForm("/v1/files", part{"file", name, content})
}

type entry struct {
	Name, Path, Modified string
	Size, Bytes          int64
	IsDir                bool `json:"is_dir"`
}

func (c *client) list(path string) []entry {
	c.t.Helper()
	return decode[struct{ Entries []entry }](c.t, c.get(at("/v1/list", path))).Entries
}

func names(entries []entry) string {
	var all []string
	for _, e := range entries {
		all = append(all, e.Name)
	}
	return strings.Join(all, " ")
}

func (c *client) wantFile(path, want string) {
	c.t.Helper()
	if got := c.get(at("/v1/path", path)); got.Status != http.StatusOK || string(got.Body) != want {
		c.t.Errorf("%q: %d %.200q, want %.200q", path, got.Status, got.Body, want)
	}
}

// metric gives the value of the series that is written as name.
func (c *client) metric(name string) float64 {
	c.t.Helper()
	text := string(c.get("/metrics").Body)
	for line := range strings.Lines(text) {
		if value, ok := strings.CutPrefix(line, name+" "); ok {
			number, err := strconv.ParseFloat(strings.TrimSpace(value), 64)
			must(c.t, err)
			return number
		}
	}
	c.t.Fatalf("no %s in:\n%s", name, text)
	return 0
}

func (c *client) awaitMetric(name string, want float64) {
	c.t.Helper()
	sandboxtest.WaitFor(c.t, fmt.Sprint(name, " to be ", want), func() bool { return c.metric(name) == want })
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func equal[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %.500q, want %.500q", what, fmt.Sprint(got), fmt.Sprint(want))
	}
}

func toJSON(t *testing.T, value any) string {
	t.Helper()
	text, err := json.Marshal(value)
	must(t, err)
	return string(text)
}

func wantStatus(t *testing.T, got response, want int) {
	t.Helper()
	if got.Status != want {
		t.Fatalf("got %d %.1000s, want %d", got.Status, got.Body, want)
	}
}

// decode reads a reply that must be a success.
func decode[T any](t *testing.T, got response) (value T) {
	t.Helper()
	wantStatus(t, got, http.StatusOK)
	must(t, json.Unmarshal(got.Body, &value))
	return value
}

func result(t *testing.T, got response) sandboxtest.Reply {
	t.Helper()
	reply := decode[sandboxtest.Reply](t, got)
	reply.Response = got
	return reply
}

var statusOf = map[string]int{
	"bad_request": 400, "unauthorized": 401, "not_found": 404, "method_not_allowed": 405, "busy": 409, "quota_exceeded": 409,
	"timeout": 409, "too_large": 413, "unsupported_media_type": 415, "internal": 500,
}

// wantError checks an error's status and code, and that its message names the cause.
func wantError(t *testing.T, got response, code, cause string) {
	t.Helper()
	var body struct{ Error, Code, Message string }
	err := json.Unmarshal(got.Body, &body)
	if err != nil || got.Status != statusOf[code] || body.Error != code || body.Code != code || !strings.Contains(body.Message, cause) {
		t.Errorf("got %d %.1000s, want %s about %q", got.Status, got.Body, code, cause)
	}
}

func readFile(t *testing.T, path string) string {
	t.Helper()
	content, err := os.ReadFile(path)
	must(t, err)
	return string(content)
}

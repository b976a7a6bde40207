package sandboxtest

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/json"
	"io"
	"net/http"
	"testing"
)

// Server is a running `sandboxd serve`.
type Server struct {
	*Process
	URL, Key string
	Client   *http.Client

	t testing.TB
}

// Serve starts a server on a free loopback port, and waits until it is ready.
func (e *Env) Serve(flags ...string) *Server {
	e.t.Helper()
	s := e.StartServer(flags...)
	s.Await("/ready")
	return s
}

// StartServer is Serve without the wait. A test that gives another address, or TLS, then sets URL and Client.
func (e *Env) StartServer(flags ...string) *Server {
	e.t.Helper()
	addr := FreeAddr(e.t)
	// The server outlives the test's context, so that clean-ups can still use it.
	cmd := e.command(context.Background(), append([]string{"serve"}, flags...))
	cmd.Env = append(cmd.Env, "RUNBOX_ADDR="+addr)
	s := &Server{
		Process: Start(e.t, cmd), URL: "http://" + addr, Key: Key, t: e.t,
		Client: &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: 64}, Timeout: 2 * Patience},
	}
	e.t.Cleanup(func() { s.Client.CloseIdleConnections() })
	return s
}

// For returns the same server for use in a subtest, which its methods then fail.
func (s *Server) For(t testing.TB) *Server {
	view := *s
	view.t = t
	return &view
}

// Await waits until a GET of path gives 200.
func (s *Server) Await(path string) {
	s.t.Helper()
	WaitFor(s.t, "200 from "+path, func() bool {
		if s.Ended() {
			s.t.Fatalf("the server ended with exit code %d", s.Wait())
		}
		resp, err := s.Client.Get(s.URL + path)
		if err != nil {
			return false
		}
		defer resp.Body.Close()
		return resp.StatusCode == http.StatusOK
	})
}

// Identity returns an identity that no other test has.
func Identity(testing.TB) string { return "test-" + rand.Text() }

// NewRequest returns a request with the key and, unless it is empty, the identity.
func (s *Server) NewRequest(method, path, identity string, body io.Reader) *http.Request {
	s.t.Helper()
	req, err := http.NewRequest(method, s.URL+path, body)
	if err != nil {
		s.t.Fatal(err)
	}
	req.Header.Set("Authorization", "Bearer "+s.Key)
	if identity != "" {
		req.Header.Set("X-Runbox-Identity", identity)
	}
	return req
}

// Response is an answer that has been read to its end.
type Response struct {
	Status int
	Header http.Header
	Body   []byte
}

// Send sends a request and reads the answer.
func (s *Server) Send(req *http.Request) Response {
	s.t.Helper()
	resp, err := s.Client.Do(req)
	if err != nil {
		s.t.Fatal(err)
	}
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	if err != nil {
		s.t.Fatalf("read the answer to %s %s: %v", req.Method, req.URL, err)
	}
	return Response{Status: resp.StatusCode, Header: resp.Header, Body: body}
}

// Do is NewRequest and Send.
func (s *Server) Do(method, path, identity string, body io.Reader) Response {
	s.t.Helper()
	return s.Send(s.NewRequest(method, path, identity, body))
}

// Exec posts to /v1/exec. An error's answer is a Reply too.
func (s *Server) Exec(identity string, r Request) Reply {
	s.t.Helper()
	return s.post("/v1/exec", identity, r)
}

// Run posts to /v1/run; with no identity, the job is a one-off. An error's answer is a Reply too.
func (s *Server) Run(identity string, r Request) Reply {
	s.t.Helper()
	return s.post("/v1/run", identity, r)
}

func (s *Server) post(path, identity string, r Request) Reply {
	s.t.Helper()
	body, err := json.Marshal(r)
	if err != nil {
		s.t.Fatal(err)
	}
	req := s.NewRequest(http.MethodPost, path, identity, bytes.NewReader(body))
	req.Header.Set("Content-Type", "application/json")
	resp := s.Send(req)
	// An answer without an exit code must not look like a success.
	reply := Reply{Response: resp, Outcome: Outcome{ExitCode: -1}}
	if err := json.Unmarshal(resp.Body, &reply); err != nil {
		s.t.Fatalf("POST %s gave %d and no JSON (%v): %.2000s", path, resp.Status, err, resp.Body)
	}
	return reply
}

//go:build bench

package bench

import (
	"bytes"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os/exec"
	"strings"
	"syscall"
	"testing"

	"github.com/sandboxd/sandboxd/internal/sandboxtest"
)

// install returns an installation whose exec image is the shell's, with these languages pulled and warmed up.
func install(t *testing.T, yaml string, languages ...string) *sandboxtest.Env {
	t.Helper()
	env := sandboxtest.New(t, "exec_image: "+sandboxtest.Image(t, "shell")+"\n"+yaml)
	for _, language := range append(languages, "bash") {
		out := env.Run("", "image", "pull", language)
		if out.Code != 0 || strings.Contains(out.Stderr, "warm-up failed") {
			t.Fatalf("pull %s: %v", language, out)
		}
	}
	syscall.Sync() // or the writing back would fall into the samples
	return env
}

// startServer starts any program that serves HTTP at addr, and waits until a path answers.
func startServer(t *testing.T, cmd *exec.Cmd, addr, path string) *sandboxtest.Server {
	client := &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: 64}, Timeout: sandboxtest.Patience}
	srv := (&sandboxtest.Server{Process: sandboxtest.Start(t, cmd), URL: "http://" + addr, Key: sandboxtest.Key, Client: client}).For(t)
	t.Cleanup(client.CloseIdleConnections)
	srv.Await(path)
	return srv
}

// newIdentity returns one whose workspace goes when the test ends.
func newIdentity(t *testing.T, srv *sandboxtest.Server) string {
	identity := sandboxtest.Identity(t)
	t.Cleanup(func() { srv.Do(http.MethodDelete, "/v1/workspace", identity, nil) })
	return identity
}

// send returns the body of a successful answer, for the caller to close.
func send(client *http.Client, req *http.Request) (io.ReadCloser, error) {
	resp, err := client.Do(req)
	if err != nil {
		return nil, err
	}
	if resp.StatusCode/100 != 2 {
		defer resp.Body.Close()
		text, _ := io.ReadAll(resp.Body)
		return nil, fmt.Errorf("%s %s: %s: %.2000s", req.Method, req.URL.Path, resp.Status, text)
	}
	return resp.Body, nil
}

func fetch(client *http.Client, req *http.Request) ([]byte, error) {
	body, err := send(client, req)
	if err != nil {
		return nil, err
	}
	defer body.Close()
	return io.ReadAll(body)
}

func fetchJSON[T any](client *http.Client, req *http.Request) (reply T, err error) {
	text, err := fetch(client, req)
	if err != nil {
		return reply, err
	}
	return reply, json.Unmarshal(text, &reply)
}

func encode[T any](value T) io.Reader {
	text, _ := json.Marshal(value) // plain structs always encode
	return bytes.NewReader(text)
}

// jobRequest is for /v1/exec if the job is a command, and otherwise for /v1/run.
func jobRequest(srv *sandboxtest.Server, identity string, job sandboxtest.Request) *http.Request {
	path := "/v1/run"
	if job.Command != "" {
		path = "/v1/exec"
	}
	req := srv.NewRequest(http.MethodPost, path, identity, encode(job))
	req.Header.Set("Content-Type", "application/json")
	return req
}

func succeeded(reply sandboxtest.Reply) error {
	if reply.Reason != "exited" || reply.ExitCode != 0 {
		return fmt.Errorf("%.2000s", fmt.Sprintf("%+v, install %+v", reply.Outcome, reply.Install))
	}
	return nil
}

// post runs a job that must succeed.
func post(srv *sandboxtest.Server, identity string, job sandboxtest.Request) (sandboxtest.Reply, error) {
	reply, err := fetchJSON[sandboxtest.Reply](srv.Client, jobRequest(srv, identity, job))
	if err != nil {
		return reply, err
	}
	return reply, succeeded(reply)
}

func stdout(reply sandboxtest.Reply, err error) (string, error) { return reply.Stdout, err }

// posting repeats one job. With no identity it is a one-off.
func posting(srv *sandboxtest.Server, identity string, job sandboxtest.Request) side {
	return side{run: func(int) (string, error) { return stdout(post(srv, identity, job)) }}
}

func (s side) named(name string) side {
	s.name = name
	return s
}

// commandLine repeats `sandboxd run` of a file.
func commandLine(t *testing.T, env *sandboxtest.Env, file, code string, flags ...string) side {
	args := append(append([]string{"run"}, flags...), sandboxtest.WriteFile(t, file, code))
	return side{run: func(int) (string, error) { return output(env.Command(args...)) }}
}

const (
	echo   = "echo $((6 * 7))"
	answer = "42\n"
)

var (
	execTrue    = sandboxtest.Request{Command: "true"}
	shellEcho   = sandboxtest.Request{Language: "bash", Code: echo}
	pythonPrint = sandboxtest.Request{Language: "python", Code: "print(6 * 7)"}
)

package mcp_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	sdk "github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/sandboxd/sandboxd/internal/sandboxtest"
)

func checkApart(t *testing.T, one, other client) {
	t.Helper()
	one.gives("run_code", args{"repl": "main", "code": "secret = 1; _ = open('mine', 'w').write('1')"}, "[no output]")
	other.gives("run_code", args{"repl": "main", "code": "'secret' in globals()"}, "False\n")
	other.fails("read_file", args{"path": "mine"}, "mine")
	one.gives("run_code", args{"repl": "main", "code": "secret"}, "1\n")
	one.gives("read_file", args{"path": "mine"}, "1")
}

func TestTwoStdioServersShareNothingAndLeaveNothing(t *testing.T) {
	env := sandboxtest.NewFresh(t, "")
	one, other := overStdio(t, env), overStdio(t, env)
	checkApart(t, one, other)
	for _, c := range []client{one, other} {
		if err := c.Close(); err != nil {
			t.Errorf("after its stdin closed, the server ended with %v", err)
		}
	}
	for _, pattern := range []string{"run/*", "workspaces/*"} {
		if left, err := filepath.Glob(filepath.Join(env.DataDir, pattern)); len(left) > 0 || err != nil {
			t.Errorf("left behind: %v, %v", left, err)
		}
	}
}

func TestIdentitiesShareNothingOverHTTP(t *testing.T) {
	srv := sandboxtest.New(t, "").Serve()
	checkApart(t, overHTTP(t, srv, sandboxtest.Identity(t)), overHTTP(t, srv, sandboxtest.Identity(t)))
}

func TestNamedIdentityLastsAndIsTheAPIs(t *testing.T) {
	env, identity := sandboxtest.New(t, ""), sandboxtest.Identity(t)
	c := overStdio(t, env, "--identity", identity)
	c.gives("run_command", args{"command": "printf kept >note"}, "[no output]")
	if err := c.Close(); err != nil {
		t.Fatal(err)
	}
	if got := env.Serve().Do(http.MethodGet, "/v1/path?path=note", identity, nil); string(got.Body) != "kept" {
		t.Errorf("the API gives %d %q", got.Status, got.Body)
	}
}

// rawCall is a request of the protocol's older versions, which most clients speak.
func rawCall(ctx context.Context, srv *sandboxtest.Server, identity, command string) *http.Request {
	body := fmt.Sprintf(`{"jsonrpc":"2.0","id":1,"method":"tools/call","params":{"name":"run_command","arguments":{"command":%q,"timeout_seconds":3600}}}`, command)
	request := srv.NewRequest(http.MethodPost, "/mcp", identity, strings.NewReader(body)).WithContext(ctx)
	request.Header.Set("Content-Type", "application/json")
	request.Header.Set("Accept", "application/json, text/event-stream")
	return request
}

func TestHTTPNeedsKeyAndIdentityAndHasNoSessions(t *testing.T) {
	srv := sandboxtest.New(t, "").Serve()
	request := rawCall(t.Context(), srv, "a", "true")
	request.Header.Del("Authorization")
	if got := srv.Send(request); got.Status != http.StatusUnauthorized {
		t.Errorf("with no key: %d %s", got.Status, got.Body)
	}
	if got := srv.Send(rawCall(t.Context(), srv, "", "true")); got.Status != http.StatusBadRequest {
		t.Errorf("with no identity: %d %s", got.Status, got.Body)
	}
	got := srv.Send(rawCall(t.Context(), srv, sandboxtest.Identity(t), "echo $((6*7))"))
	if !strings.Contains(string(got.Body), `"42\n"`) || got.Header.Get("Mcp-Session-Id") != "" {
		t.Errorf("with both: %d %v %s", got.Status, got.Header, got.Body)
	}
}

const hang = "touch started; sleep 3600"

func awaitStart(t *testing.T, c client) {
	t.Helper()
	sandboxtest.WaitFor(t, "the command to start", func() bool { return !c.call("read_file", args{"path": "started"}).IsError })
}

func TestVanishedHTTPClientEndsItsCommand(t *testing.T) {
	srv, identity := sandboxtest.New(t, "max_timeout: 1h").Serve(), sandboxtest.Identity(t)
	ctx, vanish := context.WithCancel(t.Context())
	go func() {
		if response, err := srv.Client.Do(rawCall(ctx, srv, identity, hang)); err == nil {
			_, _ = io.Copy(io.Discard, response.Body)
			_ = response.Body.Close()
		}
	}()
	c := overHTTP(t, srv, identity)
	awaitStart(t, c)
	vanish()
	c.gives("run_command", args{"command": "echo my turn"}, "my turn\n")
}

func startHanging(ctx context.Context, t *testing.T, c client) {
	t.Helper()
	go func() {
		_, _ = c.CallTool(ctx, &sdk.CallToolParams{Name: "run_command", Arguments: args{"command": hang, "timeout_seconds": 3600}})
	}()
	awaitStart(t, c)
}

func TestCancelledStdioCallEndsItsCommand(t *testing.T) {
	c := overStdio(t, sandboxtest.New(t, "max_timeout: 1h"))
	ctx, cancel := context.WithCancel(t.Context())
	startHanging(ctx, t, c)
	cancel()
	c.gives("run_command", args{"command": "echo my turn"}, "my turn\n")
}

func TestStdioServerEndsDuringACall(t *testing.T) {
	for name, end := range map[string]func(stdin io.Closer, process *os.Process) error{
		"closed stdin": func(stdin io.Closer, _ *os.Process) error { return stdin.Close() },
		"SIGTERM":      func(_ io.Closer, process *os.Process) error { return process.Signal(syscall.SIGTERM) },
	} {
		t.Run(name, func(t *testing.T) {
			cmd := sandboxtest.New(t, "max_timeout: 1h").Command("mcp")
			stdin, inErr := cmd.StdinPipe()
			stdout, outErr := cmd.StdoutPipe()
			if err := errors.Join(inErr, outErr, cmd.Start()); err != nil {
				t.Fatal(err)
			}
			startHanging(t.Context(), t, connect(t, &sdk.IOTransport{Reader: stdout, Writer: stdin}))
			if err := errors.Join(end(stdin, cmd.Process), cmd.Wait()); err != nil {
				t.Errorf("the server ended with %v", err)
			}
		})
	}
}

func TestLongCallSendsProgress(t *testing.T) {
	srv, identity := sandboxtest.New(t, "").Serve(), sandboxtest.Identity(t)
	writer := overHTTP(t, srv, identity)
	// The command ends only once the client has heard of it.
	options := &sdk.ClientOptions{ProgressNotificationHandler: func(context.Context, *sdk.ProgressNotificationClientRequest) {
		writer.call("write_file", args{"path": "heard", "content": ""})
	}}
	params := &sdk.CallToolParams{Name: "run_command", Arguments: args{"command": "until [ -e heard ]; do sleep 0.1; done"}}
	params.SetProgressToken("token")
	if result, err := connectWith(t, httpTransport(srv, identity), options).CallTool(t.Context(), params); err != nil || result.IsError {
		t.Errorf("result = %+v, %v", result, err)
	}
}

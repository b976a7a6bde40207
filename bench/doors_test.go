//go:build bench

package bench

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/sandboxd/sandboxd/internal/sandboxtest"
)

// door is one way into sandboxd.
type door struct {
	name    string
	section section
	// peer names the nearest one: podman where a job is handed to a whole tool, and otherwise bwrap, the fastest.
	peer string
	repl bool
	open func(job sandboxtest.Request) side
}

// doors opens them all for one language, whose interpreter must be in the exec image.
func doors(t *testing.T, env *sandboxtest.Env, interpreter, file string) []door {
	srv, queue := env.Serve(), startPolled(t, env)
	identity := newIdentity(t, srv)
	overHTTP := &mcp.StreamableClientTransport{Endpoint: srv.URL + "/mcp", HTTPClient: &http.Client{Transport: signer{srv, identity}}}
	return []door{
		{"`sandboxd run`", cold, "podman", false, func(job sandboxtest.Request) side {
			return commandLine(t, env, file, job.Code, "--deps", strings.Join(job.Deps, " "))
		}},
		{"`/v1/exec`", warm, "bwrap", false, func(job sandboxtest.Request) side {
			return posting(srv, identity, sandboxtest.Request{Command: "exec " + interpreter, Stdin: job.Code, Deps: job.Deps})
		}},
		{"one-off `/v1/run`", warm, "bwrap", false, func(job sandboxtest.Request) side { return posting(srv, "", job) }},
		{"`/v1/run`", warm, "bwrap", true, func(job sandboxtest.Request) side { return posting(srv, identity, job) }},
		{"streamed `/v1/run`", warm, "bwrap", true, func(job sandboxtest.Request) side {
			return side{run: func(int) (string, error) { return stream(srv, identity, job) }}
		}},
		{"MCP on stdio", warm, "bwrap", true, connect(t, &mcp.CommandTransport{Command: env.Command("mcp")})},
		{"MCP over HTTP", warm, "bwrap", true, connect(t, overHTTP)},
		{"the poller", warm, "podman", false, queue.running},
	}
}

// throughDoors compares a job through each door with the peers running it in dir. The target is half their time.
func throughDoors(t *testing.T, all []door, image, dir string, argv []string, job sandboxtest.Request, r row) {
	must(t, os.WriteFile(filepath.Join(dir, argv[1]), []byte(job.Code), 0o644))
	peers := map[string]peer{"bwrap": bwrap(t, image, dir), "podman": podman(t, image, dir)}
	for _, d := range all {
		r := r
		r.section, r.work, r.target = d.section, d.name+": "+r.work, atMost(0.5)
		r.ours, r.peer = d.open(job), peers[d.peer].running(argv...)
		if d.peer == "podman" {
			r.samples = 6
		}
		compare(t, r)
	}
}

func TestDoorsShell(t *testing.T) {
	all := doors(t, install(t, "max_stdout_bytes: 8MiB"), "sh", "main.sh")
	argv, text := []string{"sh", "main.sh"}, strings.Repeat("a line of text, 32 bytes in all\n", 1<<14)
	throughDoors(t, all, "shell", t.TempDir(), argv, shellEcho, row{work: "a shell line", samples: 12, pause: 50 * time.Millisecond, want: answer})
	large := sandboxtest.Request{Language: "bash", Code: "for i in 1 2 3 4; do cat <<'END'\n" + text + "END\ndone\n"}
	throughDoors(t, all, "shell", t.TempDir(), argv, large, row{work: "512 KiB in, 2 MiB out", samples: 6, pause: 50 * time.Millisecond, want: strings.Repeat(text, 4)})
}

func TestDoorsPython(t *testing.T) {
	index, dir := startIndex(t), t.TempDir()
	expect(t, barePip(t, index, dir), answer)
	env := install(t, "mirrors: {pip: '"+index+"'}", "python")
	env.Vars = []string{"RUNBOX_IMAGE=" + sandboxtest.Image(t, "python")}
	all, argv := doors(t, env, "python3", "main.py"), []string{"python3", "main.py"}
	job := sandboxtest.Request{Language: "python", Code: useAnswers, Deps: []string{newPackage() + "==1.0"}}
	throughDoors(t, all, "python", dir, argv, job, row{work: "Python with a cached package", samples: 6, pause: 100 * time.Millisecond, want: answer})

	// With no REPL, a peer has to start the program afresh.
	peer := bwrap(t, "python", dir).running(argv...)
	job.REPL = "main"
	for _, d := range all {
		if d.repl {
			compare(t, row{section: warm, work: d.name + ": the same in a REPL", samples: 15, ours: d.open(job), peer: peer, want: answer, target: atMost(0.5)})
		}
	}
}

// stream returns the pieces of stdout, joined.
func stream(srv *sandboxtest.Server, identity string, job sandboxtest.Request) (string, error) {
	req := jobRequest(srv, identity, job)
	req.Header.Set("Accept", "text/event-stream")
	body, err := send(srv.Client, req)
	if err != nil {
		return "", err
	}
	defer body.Close()
	var text strings.Builder
	var event string
	outcome := errors.New("the stream has no result")
	events := bufio.NewScanner(body)
	for events.Buffer(nil, 64*mebibyte); events.Scan(); {
		field, value, _ := strings.Cut(events.Text(), ": ")
		if field == "event" {
			event = value
		}
		if field != "data" {
			continue
		}
		var data struct {
			sandboxtest.Reply
			Text string
		}
		if err := json.Unmarshal([]byte(value), &data); err != nil {
			return "", err
		}
		switch event {
		case "stdout":
			text.WriteString(data.Text)
		case "result", "error":
			outcome = succeeded(data.Reply)
		}
	}
	return text.String(), errors.Join(events.Err(), outcome)
}

// signer adds the key and an identity to each request.
type signer struct {
	srv      *sandboxtest.Server
	identity string
}

func (s signer) RoundTrip(req *http.Request) (*http.Response, error) {
	req = req.Clone(req.Context())
	req.Header.Set("Authorization", "Bearer "+s.srv.Key)
	req.Header.Set("X-Runbox-Identity", s.identity)
	return s.srv.Client.Transport.RoundTrip(req)
}

// connect starts an MCP session, and returns the way to run code in it.
func connect(t *testing.T, transport mcp.Transport) func(sandboxtest.Request) side {
	session, err := mcp.NewClient(&mcp.Implementation{Name: "bench", Version: "1"}, nil).Connect(t.Context(), transport, nil)
	must(t, err)
	t.Cleanup(func() { session.Close() })
	return func(job sandboxtest.Request) side {
		return side{run: func(int) (string, error) {
			// The tool's arguments are named as those of /v1/run.
			result, err := session.CallTool(t.Context(), &mcp.CallToolParams{Name: "run_code", Arguments: job})
			if err != nil {
				return "", err
			}
			var text string
			for _, content := range result.Content {
				if part, ok := content.(*mcp.TextContent); ok {
					text += part.Text
				}
			}
			if result.IsError {
				return "", fmt.Errorf("the tool failed: %.2000s", text)
			}
			return text, nil
		}}
	}
}

package api_test

import (
	"bufio"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"strings"
	"testing"

	"github.com/sandboxd/sandboxd/internal/sandboxtest"
)

const acceptEvents = "text/event-stream"

type events struct {
	t    *testing.T
	body *bufio.Reader
}

func (c *client) stream(route string, r request) *events {
	c.t.Helper()
	resp, err := c.Client.Do(c.build(http.MethodPost, route, strings.NewReader(toJSON(c.t, r)), "Accept", acceptEvents)) //nolint:bodyclose // by the clean-up
	must(c.t, err)
	c.t.Cleanup(func() { resp.Body.Close() })
	if resp.StatusCode != http.StatusOK || resp.Header.Get("Content-Type") != acceptEvents {
		c.t.Fatalf("got %d with %v", resp.StatusCode, resp.Header)
	}
	return &events{c.t, bufio.NewReader(resp.Body)}
}

// next gives an event's name and data, checked against the OpenAPI file. The name is empty at the end.
func (e *events) next() (name string, data []byte) {
	e.t.Helper()
	for {
		line, err := e.body.ReadString('\n')
		if errors.Is(err, io.EOF) && line == "" {
			return "", nil
		}
		must(e.t, err)
		switch field, value, _ := strings.Cut(strings.TrimSuffix(line, "\n"), ": "); field {
		case "event":
			name = value
		case "data":
			var parsed any
			must(e.t, json.Unmarshal([]byte(value), &parsed))
			schema := map[string]string{"stdout": "Text", "stderr": "Text", "install": "Text", "result": "Result", "error": "Error"}[name]
			must(e.t, spec().Components.Schemas[schema].Value.VisitJSON(parsed))
			return name, []byte(value)
		}
	}
}

func text(t *testing.T, data []byte) string {
	t.Helper()
	return decode[struct{ Text string }](t, response{Status: http.StatusOK, Body: data}).Text
}

// await reads the events up to want, which stdout must begin with.
func (e *events) await(want string) {
	e.t.Helper()
	for got := ""; got != want; {
		name, data := e.next()
		if name == "install" {
			continue
		}
		if got += text(e.t, data); name != "stdout" || !strings.HasPrefix(want, got) {
			e.t.Fatalf("got %s %s while waiting for %q", name, data, want)
		}
	}
}

// rest reads to the end, which must be a result.
func (e *events) rest() (texts map[string]string, reply sandboxtest.Reply) {
	e.t.Helper()
	texts = map[string]string{}
	name, data := e.next()
	for ; name != "result"; name, data = e.next() {
		if name == "" || name == "error" {
			e.t.Fatalf("the stream ended with %q %s", name, data)
		}
		texts[name] += text(e.t, data)
	}
	after, _ := e.next()
	equal(e.t, "the event after the result", after, "")
	return texts, result(e.t, response{Status: http.StatusOK, Body: data})
}

func TestAFirstLineIsReadBeforeTheSecondIsPrinted(t *testing.T) {
	c := serve(t, "")
	for route, r := range map[string]request{
		"/v1/exec": {Command: "echo first; " + untilReleased + "; echo second"},
		"/v1/run":  {Language: "python", Code: "import os; print('first'); os.system('" + untilReleased + "'); print('second')"},
	} {
		stream := c.stream(route, r)
		stream.await("first\n")
		c.release()
		texts, reply := stream.rest()
		equal(t, route+" streamed", texts["stdout"], "second\n")
		equal(t, route+" replied", reply.Stdout, "first\nsecond\n")
	}
}

func TestThePiecesAddUp(t *testing.T) {
	c := serve(t, "max_stdout_bytes: 100")
	stream := c.stream("/v1/exec", request{Command: `printf 'a\360\237'; ` + untilReleased + `; printf '\230\200\r\n\nevent: result\n'
		python3 -c "print('é文😀' * 200000, end='')"; printf '\377b\346\226' >&2`})
	stream.await("a")
	c.release()
	texts, reply := stream.rest()
	equal(t, "stdout", texts["stdout"], "😀\r\n\nevent: result\n"+strings.Repeat("é文😀", 200000))
	equal(t, "stderr", texts["stderr"], "\uFFFDb\uFFFD\uFFFD")
	equal(t, "the result is cut as usual", reply.StdoutTruncated, true)
}

func TestRefusalsAndTimeoutsInAStream(t *testing.T) {
	c := serve(t, "")
	wantError(t, c.post("/v1/run", `{"language":"cobol","code":"1"}`, "Accept", acceptEvents), "bad_request", "cobol")
	equal(t, "with q=0", result(t, c.Send(c.execRequest("echo a", "Accept", acceptEvents+";q=0, */*"))).Stdout, "a\n")
	_, reply := c.stream("/v1/exec", request{Command: "sleep 600", TimeoutSeconds: 0.1}).rest()
	equal(t, "a timeout", reply.Error+" "+reply.Reason, "timeout timeout")
}

func TestAReaderThatStopsHoldsUpTheProgramAndThenLosesIt(t *testing.T) {
	c := serve(t, "client_timeout: 2s\nmax_timeout: 1h")
	// Socket buffers take a few megabytes. To let the program reach its end, the server would have to keep the rest.
	c.stream("/v1/exec", request{Command: "yes | head -c 200M; touch finished", TimeoutSeconds: 3600})
	c.awaitMetric("runbox_active_execs", 0)
	equal(t, "the workspace", c.sh("ls"), "files\nout\ntmp\n")
}

func TestAReaderThatTricklesCannotKeepItsSlot(t *testing.T) {
	c := serve(t, "client_timeout: 1s")
	stream := c.stream("/v1/exec", request{Command: "cat /dev/zero", TimeoutSeconds: 2})
	sandboxtest.WaitFor(t, "the slot", func() bool {
		_, _ = stream.body.Discard(4096)
		return c.metric("runbox_active_execs") == 0
	})
}

package api_test

import (
	"context"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"

	"github.com/sandboxd/sandboxd/internal/sandboxtest"
)

func TestExec(t *testing.T) {
	c := serve(t, "")
	equal(t, "the place", c.sh(`echo $PWD $HOME $ARTIFACT_DIR; ls`), "/workspace /workspace /workspace/out\nfiles\nout\ntmp\n")
	c.sh("rm -r files out; chmod 0 tmp /tmp/. . 2>/dev/null; true")
	c.sh("touch files/a out/a tmp/a /tmp/a")

	reply := c.Exec(c.id, request{Command: `cat; echo "$A" >&2; exit 3`, Stdin: "in", Env: map[string]string{"A": "$(x) 文"}})
	equal(t, "an exit", fmt.Sprintln(reply.Status, reply.ExitCode, reply.Reason, reply.Stdout, reply.Stderr), "200 3 exited in $(x) 文\n\n")
	reply = c.exec("kill -9 $$")
	equal(t, "a signal", fmt.Sprintln(reply.Status, reply.ExitCode, reply.Reason), "200 137 signal\n")
	equal(t, "bytes that are not UTF-8", c.sh(`printf 'a\377b'`), "a\uFFFDb")

	for _, body := range []string{
		`{"command":"echo ok","unknown":[1],"timeout_seconds":0}`, `{"command":"echo ok","timeout_seconds":-5}`, `{"command":"echo ok","timeout_seconds":1e30}`,
		`{"command":"echo ok","timeout_seconds":null,"env":null,"deps":null,"stdin":null}`, "\uFEFF{\r\n\"command\": \"echo ok\"\r\n}\r\n",
	} {
		for _, contentType := range []string{"", "Application/JSON; charset=utf-8"} {
			equal(t, body, result(t, c.post("/v1/exec", body, "Content-Type", contentType)).Stdout, "ok\n")
		}
	}
}

func TestExecRefusals(t *testing.T) {
	c := serve(t, "max_command_bytes: 100\nmax_attachments: 2\nmax_upload_bytes: 10\nmax_request_bytes: 10KB")
	for body, cause := range map[string]string{
		``: "empty", `{}`: "command", `{"command":" "}`: "command", `{"command":`: "JSON", `[]`: "object", `{"command":1}`: "command",
		`{"command":"true"} x`: "after", `{"command":"true","timeout_seconds":"5"}`: "timeout_seconds", "{\"command\":\"echo \xe9\"}": "UTF-8",
		`{"command":"true","env":{"A":1}}`: "env", `{"command":"true","env":{"A=B":"c"}}`: "A=B", `{"command":"true","deps":{}}`: "deps", `{"command":"a\u0000"}`: "NUL",
	} {
		wantError(t, c.post("/v1/exec", body), "bad_request", cause)
	}
	wantError(t, c.post("/v1/exec", `{"command":"true"}`, "Content-Type", "text/plain"), "unsupported_media_type", "text/plain")
	wantError(t, c.post("/v1/exec", "", "Content-Type", "multipart/form-data"), "bad_request", "boundary")

	c.sh("true" + strings.Repeat(" ", 96))
	wantError(t, c.exec("true"+strings.Repeat(" ", 97)).Response, "too_large", "max_command_bytes")
	// The client is still sending when the answer is ready.
	large := toJSON(t, request{Command: "true", Stdin: strings.Repeat("x", 20<<20)})
	wantError(t, c.post("/v1/exec", large), "too_large", "max_request_bytes")
	chunked := c.build(http.MethodPost, "/v1/exec", strings.NewReader(large))
	chunked.ContentLength = -1
	wantError(t, c.Send(chunked), "too_large", "max_request_bytes")

	command, a, b := part{"command", "", "true"}, part{"files", "a", "1"}, part{"files", "b", "2"}
	wantError(t, c.postForm("/v1/exec", command, a, b, part{"files", "c", ""}), "too_large", "max_attachments")
	wantError(t, c.postForm("/v1/exec", command, a, part{"files", "b", "12345678901"}), "too_large", "max_upload_bytes")
	wantError(t, c.postForm("/v1/exec", command, a, part{"files", "dir/a", ""}), "bad_request", "two files")
	wantError(t, c.postForm("/v1/exec", a, b), "bad_request", "command")
	wantError(t, c.postForm("/v1/exec", a, command, command), "bad_request", "twice")
	wantError(t, c.postForm("/v1/exec", a, command, part{"timeout_seconds", "", "NaN"}), "bad_request", "timeout_seconds")
	equal(t, "files of refused requests", names(c.list("files")), "")
}

func TestMultipartInAnyOrder(t *testing.T) {
	c := serve(t, "")
	parts := []part{
		{"command", "", `cat files/a files/b -; echo "$A"; echo >>files/a`}, {"files", "a", "1"}, {"files", "b", "2"},
		{"stdin", "", "3"}, {"env", "", `{"A":"4"}`}, {"timeout_seconds", "", "200"}, {"unknown", "", "x"},
	}
	for i := range parts {
		equal(t, "output", result(t, c.another(t).postForm("/v1/exec", slices.Concat(parts[i:], parts[:i])...)).Stdout, "1234\n")
	}
}

func listed(reply sandboxtest.Reply) string {
	var files []string
	for _, file := range reply.Files {
		files = append(files, fmt.Sprint(file.Name, ":", file.Path, ":", file.Size))
	}
	return fmt.Sprint(files, reply.FilesTruncated)
}

func TestFilesAreThoseThatTheCommandChanged(t *testing.T) {
	c := serve(t, "max_output_files: 3\nmax_output_bytes: 100")
	for _, step := range [][2]string{
		{"mkdir out/sub; echo 12 >out/sub/a; echo >out/b; echo >elsewhere", "[b:out/b:1 sub/a:out/sub/a:3] false"},
		{"cat out/b; ln -s b out/link; mkfifo out/fifo", "[] false"},
		{"echo 34 >out/sub/a", "[sub/a:out/sub/a:3] false"},
		{"rm out/b; touch out/1 out/2 out/3 out/4", "[1:out/1:0 2:out/2:0 3:out/3:0] true"},
		{"head -c 101 /dev/zero >out/big", "[] true"},
		{"mv out kept; ln -s /etc out", "[] false"},
		{"echo >out/again", "[again:out/again:1] false"},
	} {
		equal(t, step[0], listed(c.exec(step[0])), step[1])
	}
	c.wantFile("kept/4", "")
}

func TestLongOutputKeepsBothEnds(t *testing.T) {
	c := serve(t, "max_stdout_bytes: 10")
	reply := c.exec("printf start; head -c 1000000 /dev/zero; printf '=end='; printf 0123456789 >&2; exit 7")
	equal(t, "stdout", reply.Stdout, "start\n…(1000000 bytes truncated)…\n=end=")
	equal(t, "the rest", fmt.Sprintln(reply.StdoutTruncated, reply.Stderr, reply.StderrTruncated, reply.ExitCode), "true 0123456789 false 7\n")
}

// stopped runs a command that hangs after it has printed, with more time until it gets that far.
func stopped(c *client, headers ...string) (got response) {
	c.t.Helper()
	seconds := 0.25
	sandboxtest.WaitFor(c.t, "output before the timeout", func() bool {
		seconds *= 2
		got = c.post("/v1/exec", toJSON(c.t, request{Command: "echo >out/f; echo a; printf problem >&2; sleep 600", TimeoutSeconds: seconds}), headers...)
		return strings.Contains(string(got.Body), "problem")
	})
	return got
}

func TestTimeouts(t *testing.T) {
	c := serve(t, "")
	got := stopped(c)
	wantError(t, got, "timeout", "time")
	got.Status = http.StatusOK
	reply := result(t, got)
	equal(t, "the result beside the error", fmt.Sprintln(reply.Reason, reply.Stdout, listed(reply)), "timeout a\n [f:out/f:1] false\n")

	c = serve(t, "default_timeout: 200ms\nmax_timeout: 400ms")
	for _, seconds := range []float64{0, -1, 1e9} {
		wantError(t, c.Exec(c.id, request{Command: "sleep 600", TimeoutSeconds: seconds}).Response, "timeout", "time")
	}
}

func TestStderrIsMergedForRunboxsSDKs(t *testing.T) {
	const apart, merged = "out", "out\nerr\n"
	for setting, want := range map[string][2]string{"auto": {merged, apart}, "always": {merged, merged}, "never": {apart, apart}} {
		c := serve(t, "merge_stderr: "+setting)
		for agent, i := range map[string]int{"runbox-go/0.2.4": 0, "runbox-node/1": 0, "runbox-python/0.2.4 (x)": 0, "curl/8": 1, "runbox-gopher/1": 1} {
			reply := result(t, c.Send(c.execRequest("printf out; echo err >&2", "User-Agent", agent)))
			equal(t, setting+" for "+agent, reply.Stdout, want[i])
		}
		if setting == "auto" {
			body := string(stopped(c, "User-Agent", "runbox-go/0.2.4").Body)
			equal(t, "a last line names the limit in "+body, strings.Contains(body, `"stdout":"a\nproblem\nsandboxd: timeout`), true)
		}
	}
}

func TestTurnsAndSlots(t *testing.T) {
	c := serve(t, "max_concurrency: 2")
	first := c.hold(untilReleased + "; echo 1 >>order")
	second := c.background(c.execRequest("echo 2 >>order"))
	wantStatus(t, c.upload("meanwhile", "x"), 200)
	c.wantFile("files/meanwhile", "x")

	// The waiting command holds no slot, so one is left.
	other := c.another(t)
	last := other.hold(untilReleased)
	busy := c.another(t).exec("true")
	wantError(t, busy.Response, "busy", "slot")
	equal(t, "Retry-After", busy.Header.Get("Retry-After"), "1")
	equal(t, "active", c.metric("runbox_active_execs"), 2)

	queued := c.background(c.NewRequest(http.MethodPost, "/v1/run", "", strings.NewReader(`{"language":"sh","code":"echo queued"}`)))
	other.release()
	wantStatus(t, last(), 200)
	equal(t, "/v1/run waits for a slot", result(t, queued()).Stdout, "queued\n")
	c.release()
	wantStatus(t, first(), 200)
	wantStatus(t, second(), 200)
	c.wantFile("order", "1\n2\n")
}

func TestAttachmentsLandOnlyWhenTheirCommandRuns(t *testing.T) {
	c := serve(t, "")
	wantStatus(t, c.upload("in", "older"), 200)
	wantError(t, c.postForm("/v1/run", part{"language", "", "cobol"}, part{"code", "", "1"}, part{"files", "in", "refused"}), "bad_request", "cobol")
	c.wantFile("files/in", "older")

	first := c.hold(untilReleased)
	queued := map[string]func() response{}
	for _, content := range []string{"a", "b", "c"} {
		body, contentType := form(t, part{"command", "", "cat files/in"}, part{"files", "in", content})
		queued[content] = c.background(c.build(http.MethodPost, "/v1/exec", strings.NewReader(body), "Content-Type", contentType))
	}
	c.release()
	wantStatus(t, first(), 200)
	for content, wait := range queued {
		equal(t, "the attachment", result(t, wait()).Stdout, content)
	}
}

func TestLargeRequestsShareABudget(t *testing.T) {
	c := serve(t, "max_request_bytes: 10MiB")
	large := func(c *client, command string) *http.Request {
		return c.build(http.MethodPost, "/v1/exec", strings.NewReader(toJSON(t, request{Command: command, Stdin: strings.Repeat("x", 9*mib)})))
	}
	holders, waits := []*client{c, c.another(t)}, []func() response{}
	for _, holder := range holders {
		waits = append(waits, holder.background(large(holder, "touch up; "+untilReleased)))
		holder.awaitFile("up")
	}
	third := c.another(t)
	wantError(t, third.Send(large(third, "true")), "busy", "max_request_bytes")
	equal(t, "a small request", third.sh("echo in"), "in\n")
	for i, holder := range holders {
		holder.release()
		wantStatus(t, waits[i](), 200)
	}
	wantStatus(t, third.Send(large(third, "true")), 200)
}

func TestAClientThatLeavesEndsItsCommand(t *testing.T) {
	c := serve(t, "max_timeout: 1h\ndefault_timeout: 1h")
	const command = "touch running; sleep 3000"
	multipart, contentType := form(t, part{"command", "", command}, part{"files", "a", "x"})
	plain := toJSON(t, request{Command: command})
	for _, req := range []*http.Request{
		c.build(http.MethodPost, "/v1/exec", strings.NewReader(plain)),
		c.build(http.MethodPost, "/v1/exec", strings.NewReader(plain), "Accept", "text/event-stream"),
		c.build(http.MethodPost, "/v1/exec", strings.NewReader(multipart+strings.Repeat("epilogue", 100_000)), "Content-Type", contentType),
	} {
		ctx, leave := context.WithCancel(t.Context())
		wait := c.background(req.WithContext(ctx))
		c.awaitFile("running")
		leave()
		wait()
		equal(t, "sleepers", c.sh("rm running; cat /proc/[0-9]*/comm | grep -c sleep; true"), "0\n")
	}
}

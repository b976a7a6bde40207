package api_test

import (
	"fmt"
	"net/http"
	"strings"
	"testing"
)

func TestRunRefusals(t *testing.T) {
	c := serve(t, "memory: 256m\npids_limit: 64\nmax_timeout: 100s\nmax_cases: 2\nallow_network_override: false\nallowed_images: [example.org/*]")
	nobody := c.as("")
	for fields, cause := range map[string]string{
		`"command":"true"`: "command", `"sources":[{"name":"a"}]`: "name", `"cases":[{"expected":""}]`: "expected", `"args":"a"`: "args",
		`"timeout_seconds":100.5`: "timeout_seconds", `"timeout_seconds":-1`: "timeout_seconds", `"cpu_seconds":1e9`: "cpu_seconds", `"cpu_seconds":-1`: "cpu_seconds",
		`"memory":"257m"`: "memory", `"memory":"much"`: "memory", `"memory":-1`: "memory", `"pids_limit":65`: "pids", `"pids_limit":-1`: "pids", `"pids_limit":1.5`: "pids_limit",
		`"network":"host"`: "network", `"network":"bridge"`: "network", `"image":"localhost/other"`: "allowed_images", `"deps":[1]`: "deps",
		`"sources":[{"path":"../a","content":""}]`: "../a", `"repl":"main"`: "identity", `"cases":[]`: "cases",
	} {
		wantError(t, nobody.post("/v1/run", `{"language":"python","code":"1",`+fields+`}`), "bad_request", cause)
	}
	wantError(t, nobody.post("/v1/run", `{"code":"1"}`), "bad_request", "language")
	wantError(t, nobody.post("/v1/run", `{"language":"cobol","code":"1"}`), "bad_request", "cobol")
	wantError(t, nobody.post("/v1/run", `{"language":"python"}`), "bad_request", "code")
	wantError(t, nobody.post("/v1/run", `{"language":"php","code":"1","deps":"a"}`), "bad_request", "php")
	wantError(t, nobody.post("/v1/run", `{"language":"sh","code":"1","cases":[{},{},{}]}`), "too_large", "max_cases")
	wantError(t, nobody.post("/v1/run", `{"language":"sh","code":"1","cases":[`+strings.Repeat("{},", 200_000)+`{}]}`), "too_large", "200000 values")
	wantStatus(t, nobody.post("/v1/run", `{"language":"sh","code":"true","stdin":"\"`+strings.Repeat(",", 300_000)+`"}`), 200)
	wantError(t, c.post("/v1/run", `{"language":"sh","code":"1","cases":[{}]}`), "bad_request", "identity")
	wantError(t, nobody.postForm("/v1/run", part{"language", "", "sh"}, part{"code", "", "1"}, part{"lang", "", "sh"}), "bad_request", "lang")
	for _, memory := range []string{`"256m"`, `268435456`, `null`} {
		wantStatus(t, nobody.post("/v1/run", `{"language":"sh","code":"true","timeout_seconds":100,"pids_limit":64,"memory":`+memory+`}`), 200)
	}
}

func TestRunInAOneOff(t *testing.T) {
	c := serve(t, "").as("")
	reply := result(t, c.postForm("/v1/run",
		part{"files", "data.txt", "attached"}, part{"language", "", "Python"}, part{"args", "", `["a b"]`}, part{"memory", "", "128m"},
		part{"sources", "", `[{"path":"helper.py","content":"x = 42"}]`}, part{"stdin", "", "\xff"}, part{"deps", "", ""},
		part{"code", "main.py", "import helper, os, sys\r\nprint(helper.x, sys.argv[1:], open('files/data.txt').read())\r\n" +
			"open(os.environ['ARTIFACT_DIR'] + '/a.bin', 'wb').write(sys.stdin.buffer.read())\r\n"}))
	equal(t, "output", reply.Stdout+reply.Stderr, "42 ['a b'] attached\n")
	if len(reply.Files) != 1 || reply.Files[0].Name != "a.bin" || string(reply.Files[0].Content) != "\xff" {
		t.Errorf("files: %v", reply)
	}
	late := c.Run("", request{Language: "sh", Code: "sleep 600", TimeoutSeconds: 0.2})
	equal(t, "a timeout is a result", fmt.Sprintln(late.Status, late.Reason, late.Error), "200 timeout \n")
}

func TestRunInAWorkspace(t *testing.T) {
	c := serve(t, "")
	c.sh("echo mine >main.py; echo mine >helper.py")
	reply := result(t, c.post("/v1/run", `{"language":"python","sources":[{"path":"helper.py","content":"x = 1"}],
		"code":"import helper; open('out/a', 'w').write(open('main.py').read() + str(helper.x))"}`))
	equal(t, "files", listed(reply)+reply.Stderr, "[a:out/a:6] false")
	c.wantFile("out/a", "mine\n1")
	c.wantFile("helper.py", "mine\n")
}

func TestCases(t *testing.T) {
	c := serve(t, "").as("")
	for exact, want := range map[bool]string{false: "[accepted wrong_answer runtime_error completed]", true: "[wrong_answer wrong_answer runtime_error completed]"} {
		reply := result(t, c.post("/v1/run", fmt.Sprintf(`{"language":"sh","code":"cat; exit ${1:-0}","exact":%t,"cases":[
			{"stdin":"a\n","expected_stdout":"a"}, {"stdin":"a","expected_stdout":""}, {"args":["3"]}, {}]}`, exact)))
		var verdicts []string
		for _, outcome := range reply.Cases {
			verdicts = append(verdicts, outcome.Verdict)
		}
		equal(t, "verdicts", fmt.Sprint(verdicts), want)
	}
}

func TestREPLsAreListedAndDeleted(t *testing.T) {
	c := serve(t, "")
	repls := func(c *client) string {
		return fmt.Sprint(decode[struct {
			REPLs []struct{ Name, Language string }
		}](t, c.get("/v1/repls")).REPLs)
	}
	call := func(code string) string {
		reply := c.Run(c.id, request{Language: "py", Code: code, REPL: "main"})
		wantStatus(t, reply.Response, http.StatusOK)
		return fmt.Sprint(reply.REPL.Fresh, " ", reply.Stdout)
	}
	equal(t, "the first call", call("x = 6"), "true ")
	equal(t, "the second", call("x * 7"), "false 42\n")
	equal(t, "the list", repls(c), "[{main python}]")
	equal(t, "another identity's list", repls(c.another(t)), "[]")
	wantError(t, c.another(t).delete("/v1/repls/main"), "not_found", "REPL")

	for _, route := range []string{"/v1/repls/main", "/v1/workspace"} {
		wantStatus(t, c.delete(route), 200)
		equal(t, "the list after "+route, repls(c), "[]")
		equal(t, "the call after "+route, call("y, x = 'x' in dir(), 1; y"), "true False\n")
	}
}

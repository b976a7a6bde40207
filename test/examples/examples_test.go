// Package examples_test runs the files in examples/ as their README does. The poller's is run by test/poll.
package examples_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"testing"

	"github.com/sandboxd/sandboxd/internal/sandboxtest"
)

const examples = "../../examples"

// client runs an example against a server.
func client(t *testing.T, url, key, script string, args ...string) sandboxtest.Output {
	t.Helper()
	cmd := exec.CommandContext(t.Context(), "./"+script, args...)
	cmd.Dir, cmd.Env = examples, []string{"PATH=" + os.Getenv("PATH"), "SERVER=" + url, "RUNBOX_API_KEY=" + key}
	return sandboxtest.Capture(t, cmd)
}

// want checks the exit code, and stdout followed by stderr.
func want(t *testing.T, got sandboxtest.Output, code int, pattern string) {
	t.Helper()
	if got.Code != code || !regexp.MustCompile(pattern).MatchString(got.Stdout+got.Stderr) {
		t.Errorf("%v\nwant exit code %d and %s", got, code, pattern)
	}
}

func TestHello(t *testing.T) {
	got := sandboxtest.New(t, "").Run("", "run", filepath.Join(examples, "hello.py"))
	want(t, got, 0, `directory: +/workspace\n +processes: +\d\n +interfaces: +lo\n +capabilities: none\n +seccomp: +on\n`)
}

func TestAgent(t *testing.T) {
	server := sandboxtest.New(t, "").Serve()
	want(t, client(t, server.URL, server.Key, "agent/agent.py"), 0, `^>>> sales = .*
\[no output\]
>>> sales\['Rome'\]
Traceback(?s:.*)KeyError: 'Rome'
>>> max.*
'Lima'
>>> with open.*
\[saved out/total.txt\]
total.txt holds 20
$`)
	want(t, client(t, server.URL, "wrong", "agent/agent.py"), 1, `^http.*unauthorized.*\n$`)
}

func TestJudge(t *testing.T) {
	server := sandboxtest.New(t, "").Serve()
	judge := func(language, solution string) sandboxtest.Output {
		return client(t, server.URL, server.Key, "judge/judge.py", language, solution, "judge/sum")
	}
	want(t, judge("c", "judge/right.c"), 0, `^large +accepted +\d+ ms +\d+ KiB\nnegative +accepted .*\nsmall +accepted .*\n$`)
	want(t, judge("c", "judge/overflows.c"), 1, `^large +wrong_answer .*\nnegative +accepted .*\nsmall +accepted .*\n$`)
	want(t, judge("c", sandboxtest.WriteFile(t, "broken.c", "int main(void) { return missing; }")), 1, `^compile_failed\n(?s:.*)missing`)
	want(t, judge("cobol", "judge/right.c"), 1, `^http.*cobol.*\n$`)
}

package deps

import (
	"strings"
	"testing"

	"github.com/sandboxd/sandboxd/internal/sandboxtest"
)

func withWarmUp(t *testing.T, line string) *sandboxtest.Env {
	return sandboxtest.NewFresh(t, "exec_image: "+sandboxtest.Image(t, "shell")+"\nlanguages: {bash: {warm_up: '"+line+" #'}}")
}

const showWarmUp = "cat /warm 2>/dev/null || echo cold"

func TestFirstRunWarmsUp(t *testing.T) {
	env := withWarmUp(t, "echo warm >/warm")
	for _, progress := range []bool{true, false} {
		if got := env.Run(showWarmUp, "run", "--progress", "--language", "bash", "-"); got.Stdout != "warm\n" || strings.Contains(got.Stderr, "Warming up") != progress {
			t.Errorf("got %v, want progress %v", got, progress)
		}
	}
}

func TestServerWarmsUpInTheBackground(t *testing.T) {
	server := withWarmUp(t, "echo warm >/warm").Serve()
	sandboxtest.WaitFor(t, "the warm-up", func() bool { return server.Run("", request{Language: "bash", Code: showWarmUp}).Stdout == "warm\n" })
}

func TestNoJobFailsForItsWarmUp(t *testing.T) {
	slow := withWarmUp(t, "echo half >/warm; sleep 1000").Serve()
	if reply := slow.Run("", request{Language: "bash", Code: showWarmUp}); reply.Stdout != "cold\n" {
		t.Errorf("beside a slow one: %v", reply)
	}
	if code := slow.Stop(); code != 0 {
		t.Errorf("the server exited with %d", code)
	}
	env := withWarmUp(t, "echo half >/warm; exit 1")
	for _, tried := range []bool{true, false} {
		if got := env.Run(showWarmUp, "run", "--language", "bash", "-"); got.Stdout != "cold\n" || got.Code != 0 || strings.Contains(got.Stderr, "warm-up failed") != tried {
			t.Errorf("got %v, want it tried: %v", got, tried)
		}
	}
}

func TestExecImageNeedsNoPython(t *testing.T) {
	image := sandboxtest.Image(t, "shell")
	got := sandboxtest.NewFresh(t, "exec_image: "+image+"\nimages: {bash: "+sandboxtest.Image(t, "debian")+"}").Run("", "image", "pull", image)
	if got.Code != 0 || !strings.Contains(got.Stderr, "Warming up exec") || strings.Contains(got.Stderr, "failed") {
		t.Errorf("got %v", got)
	}
}

func TestPythonHasBytecode(t *testing.T) {
	// An identity cannot write bytecode of its own.
	reply := warmEnv(t, "").Serve().Run(sandboxtest.Identity(t), python("import argparse, os\nprint(os.path.exists(argparse.__cached__))"))
	if reply.Stdout != "True\n" {
		t.Errorf("got %v", reply)
	}
}

func TestGoCacheNeverLooksOld(t *testing.T) {
	env := sandboxtest.New(t, "exec_image: "+sandboxtest.Image(t, "go"))
	env.Pull("go")
	// Go would touch, and so copy, any entry older than an hour. And nothing of the standard library is left to compile.
	reply := env.Serve().Exec(sandboxtest.Identity(t), request{Command: `touch -d '+10 years' /tmp/later
find $GOCACHE -name '*-[ad]' | grep -qm1 . && find $GOCACHE -name '*-[ad]' ! -newer /tmp/later | wc -l
go list -f '{{.Stale}}' net/http`})
	if reply.Stdout != "0\nfalse\n" {
		t.Errorf("got %v", reply)
	}
}

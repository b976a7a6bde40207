// Package sandbox looks at sandboxes from the inside, through the real server.
package sandbox

import (
	"strings"
	"testing"

	"github.com/sandboxd/sandboxd/internal/sandboxtest"
)

type request = sandboxtest.Request

// Under emulation a real warm-up would take minutes, and nothing here depends on one.
const noWarmUp = "languages: {python: {warm_up: [\"true\"]}}\n"

// door runs jobs in one kind of sandbox.
type door struct {
	t        *testing.T
	server   *sandboxtest.Server
	identity string
}

// bothKinds runs a test in one-off sandboxes, and in an identity's resident one.
func bothKinds(t *testing.T, server *sandboxtest.Server, test func(d door)) {
	t.Helper()
	t.Run("one-off", func(t *testing.T) { test(door{t, server.For(t), ""}) })
	t.Run("resident", func(t *testing.T) { test(door{t, server.For(t), sandboxtest.Identity(t)}) })
}

func (d door) run(r request) sandboxtest.Reply {
	d.t.Helper()
	reply := d.server.Run(d.identity, r)
	if reply.Status != 200 {
		d.t.Fatalf("got %v, want status 200", reply)
	}
	return reply
}

// prints checks that a job succeeds with this output and no other.
func (d door) prints(r request, want string) {
	d.t.Helper()
	if reply := d.run(r); reply.Stdout != want || reply.Stderr != "" || reply.ExitCode != 0 || reply.Reason != "exited" {
		d.t.Errorf("got %v\nwant stdout %q", reply, want)
	}
}

// ends checks why a job ended, and that the next one works.
func (d door) ends(r request, reason, inMessage string) sandboxtest.Reply {
	d.t.Helper()
	reply := d.run(r)
	if reply.Reason != reason || !strings.Contains(reply.Message, inMessage) {
		d.t.Errorf("got %v\nwant reason %s and a message with %q", reply, reason, inMessage)
	}
	d.prints(request{Language: r.Language, Code: map[string]string{"bash": "echo next", "python": "print('next')"}[r.Language]}, "next\n")
	return reply
}

func shell(code string) request  { return request{Language: "bash", Code: code} }
func python(code string) request { return request{Language: "python", Code: code} }

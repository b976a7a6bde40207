//go:build bench

package bench

import (
	"fmt"
	"runtime"
	"syscall"
	"testing"
	"time"

	"github.com/sandboxd/sandboxd/internal/sandboxtest"
)

func TestWarmExec(t *testing.T) {
	srv := install(t, "").Serve()
	ours, peer := posting(srv, newIdentity(t, srv), execTrue), shellLine(t, bwrap, "true")
	for _, r := range []row{
		{work: "`/v1/exec` of `true`, back to back", samples: 900, target: atMost(0.4)},
		{work: "`/v1/exec` of `true`, 30 ms apart", samples: 120, pause: 30 * time.Millisecond, target: atMost(0.5)},
	} {
		r.section, r.ours, r.peer = warm, ours, peer
		times, _ := compare(t, r)
		reportFigure(warm, "its p99", times.percentile(99).Seconds()/times.percentile(50).Seconds(), 3, "× p50")
	}
}

func TestTwoIdentities(t *testing.T) {
	srv := install(t, "").Serve()
	identities := []string{newIdentity(t, srv), newIdentity(t, srv)}
	compare(t, row{
		section: sustained, work: "`/v1/exec` of `true` from two identities", samples: 600, loops: 2, target: atLeast(2.5),
		ours: side{run: func(loop int) (string, error) { return stdout(post(srv, identities[loop], execTrue)) }},
		peer: shellLine(t, bwrap, "true"),
	})
}

// TestRuncHasLimits is here because runc, without root, passes over the cgroups that it cannot make.
func TestRuncHasLimits(t *testing.T) {
	expect(t, shellLine(t, runc, "dd if=/dev/zero of=/dev/null bs=600M count=1; echo $?"), "137\n")
}

func TestFirstCommand(t *testing.T) {
	srv := install(t, "").Serve()
	var identity string
	compare(t, row{
		section: cold, work: "an identity's first command", samples: 30, pause: 30 * time.Millisecond, want: answer, target: atMost(1),
		ours: side{
			before: func() error { identity = newIdentity(t, srv); return nil },
			run:    func(int) (string, error) { return stdout(post(srv, identity, sandboxtest.Request{Command: echo})) },
		},
		peer: shellLine(t, runc, echo),
	})
}

func TestOneOffShell(t *testing.T) {
	r := row{
		section: warm, work: "one-off `/v1/run` of a shell line, 100 ms apart", samples: 30, pause: 100 * time.Millisecond,
		ours: posting(install(t, "").Serve(), "", shellEcho), peer: shellLine(t, bwrap, echo), want: answer, target: atMost(0.5),
	}
	compareWithCrun(t, r, echo)
	compare(t, r) // bwrap does less than crun, and runs on every host
}

func TestOneOffsWithoutPause(t *testing.T) {
	r := row{
		section: sustained, work: fmt.Sprintf("one-off shell jobs, %d loops without pause", runtime.NumCPU()), samples: 300, loops: runtime.NumCPU(),
		ours: posting(install(t, "").Serve(), "", shellEcho), peer: shellLine(t, runc, echo), want: answer, target: atLeast(1.5),
	}
	compare(t, r)
	r.target = target{}
	compareWithCrun(t, r, echo)
}

func TestCommandLine(t *testing.T) {
	compare(t, row{
		section: cold, work: "`sandboxd run` of a shell line", samples: 21, pause: 30 * time.Millisecond, want: answer, target: atMost(0.4),
		ours: commandLine(t, install(t, ""), "main.sh", echo), peer: program(t, podman, "shell", "main.sh", echo, "sh"),
	})
}

// TestPull takes Node's image as the large one, since it has no warm-up.
func TestPull(t *testing.T) {
	for _, image := range []struct{ name, size string }{{"shell", "1 MB"}, {"node", "100 MB"}} {
		store, ref := newPodmanStore(t), sandboxtest.Image(t, image.name)
		var env *sandboxtest.Env
		compare(t, row{
			section: cold, work: "pull and unpack an image of " + image.size, samples: 3, want: answer, target: atMost(0.5),
			ours: side{
				before: func() error { env = sandboxtest.NewFresh(t, "images: {bash: "+ref+"}"); syscall.Sync(); return nil },
				run:    func(int) (string, error) { return output(env.Command("image", "pull", ref)) },
				after:  func() (string, error) { return commandLine(t, env, "main.sh", echo, "--pull-policy", "never").run(0) },
			},
			peer: side{
				name:   "`podman pull`",
				before: func() error { defer syscall.Sync(); return store.clear() },
				run:    func(int) (string, error) { return store.pull(ref) },
				after:  func() (string, error) { return output(store.run(ref, "sh", "-c", echo)) },
			},
		})
	}
}

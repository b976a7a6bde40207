// Package faults breaks things around the real server. Each test ends with the same check, in leftovers_test.go.
//
// The tests run one at a time, as that check takes every descendant of this process for the server's.
package faults

import (
	"flag"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandboxd/sandboxd/internal/sandboxtest"
)

var (
	seed     = flag.Uint64("seed", 1, "picks the moments of the faults and the soak's jobs")
	rounds   = flag.Int("rounds", 4, "how many random moments each fault comes at")
	idle     = flag.Duration("idle", 300*time.Millisecond, "resident_idle; the check for leftovers waits it out")
	patience = flag.Duration("patience", sandboxtest.Patience, "how long leftovers may take to go")
)

const mib = 1 << 20

func TestMain(m *testing.M) {
	// What a killed server orphans must stay our descendant, to be found.
	if err := unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0); err != nil {
		fmt.Fprintln(os.Stderr, "become a subreaper:", err)
		os.Exit(1)
	}
	os.Exit(m.Run())
}

// rig is a server that can be killed and started again, and what it has promised so far.
type rig struct {
	*sandboxtest.Server
	t    *testing.T
	env  *sandboxtest.Env
	rand *rand.Rand
	tmp  string

	supervisor int
	trees      []string  // the cgroups of this server and of those before it
	atRest     inventory // what this server held when it had just started

	mu    sync.Mutex
	acked map[file]string
}

// newRig prepares a data directory. Shell commands run in the small image.
func newRig(t *testing.T, settings string) *rig {
	// This warm-up compiles pip alone, which is all that these tests wait for.
	env := sandboxtest.NewFresh(t, fmt.Sprintf("exec_image: %s\negress_allow: [127.0.0.1/32]\n"+
		"languages: {python: {warm_up: [python3, -m, pip, install, --help]}}\n%s", sandboxtest.Image(t, "shell"), settings))
	r := &rig{t: t, env: env, rand: rand.New(rand.NewPCG(*seed, 0)), tmp: t.TempDir(), acked: map[file]string{}}
	env.Vars = []string{"TMPDIR=" + r.tmp, "SANDBOXD_RESIDENT_IDLE=" + idle.String()}
	return r
}

// runIn runs a command in the namespaces of a process.
func (r *rig) runIn(pid int, name string, args ...string) {
	r.t.Helper()
	if out := sandboxtest.Capture(r.t, sandboxtest.Enter(pid, exec.Command(name, args...))); out.Code != 0 {
		r.t.Fatal(out)
	}
}

// withPython pulls and warms up Python's image, so that the server has nothing to do in the background.
func (r *rig) withPython() *rig {
	r.env.Pull("python")
	return r
}

// start runs the server, and leaves a file with it for the check to ask for.
func (r *rig) start(flags ...string) *rig {
	r.t.Helper()
	r.launch(flags...)
	r.Await("/ready")
	r.atRest = r.rest()
	must(r.t, r.upload(r.t.Context(), file{"keeper", sandboxtest.Identity(r.t)}, "kept"))
	return r
}

func (r *rig) launch(flags ...string) {
	r.t.Helper()
	r.Server = r.env.StartServer(flags...)
	r.Await("/health")
	launcher := r.Cmd.Process.Pid
	r.supervisor = children(launcher)[0].pid
	for _, target := range descriptors(launcher) {
		if strings.Contains(target, "/sandboxd-tree-") {
			r.trees = append(r.trees, target)
		}
	}
	if len(r.trees) == 0 {
		r.t.Fatal("the launcher holds no cgroup")
	}
}

// kill sends SIGKILL to the launcher or the supervisor, and waits for every process to end with no further help.
func (r *rig) kill(victim string) {
	r.t.Helper()
	if victim == "launcher" {
		r.Kill()
	} else {
		must(r.t, unix.Kill(r.supervisor, unix.SIGKILL))
		if code := r.Wait(); code != 128+int(unix.SIGKILL) {
			r.t.Errorf("the launcher's exit code is %d, want that of a kill", code)
		}
	}
	r.awaitNone("after the kill", func() []string {
		_, _ = unix.Wait4(r.supervisor, nil, unix.WNOHANG, nil) // if it is an orphan, it is ours
		return r.processes()
	})
}

// moment returns a random time in the round-th of as many equal parts of span as there are rounds.
func (r *rig) moment(span time.Duration, round int) time.Duration {
	return time.Duration((float64(round) + r.rand.Float64()) / float64(*rounds) * float64(span))
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// background runs work, and returns what gets its error.
func background(work func() error) <-chan error {
	done := make(chan error, 1)
	go func() { done <- work() }()
	return done
}

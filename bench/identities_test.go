//go:build bench

package bench

import (
	"fmt"
	"os"
	"path/filepath"
	"runtime/debug"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/procfs"

	"github.com/sandboxd/sandboxd/internal/sandboxtest"
)

const mebibyte = 1 << 20

func TestManyFiles(t *testing.T) {
	srv := install(t, "").Serve()
	full := newIdentity(t, srv)
	expect(t, posting(srv, full, sandboxtest.Request{Command: "cd files && seq 50000 | xargs touch && ls | wc -l"}), "50000\n")
	compare(t, row{
		section: warm, work: "`true` in a workspace of 50,000 files", samples: 900, target: atMost(2),
		ours: posting(srv, full, execTrue), peer: posting(srv, newIdentity(t, srv), execTrue).named("ours, in an empty one"),
	})
}

func TestResidentIdentities(t *testing.T) {
	count := 500
	if testing.Short() {
		count = 20
	}
	env := install(t, "")
	srv := env.Serve()
	usage := usageOf(t, srv)
	before := usage.memory()
	identities := make([]string, count)
	for i := range identities {
		identities[i] = newIdentity(t, srv)
		expect(t, posting(srv, identities[i], execTrue), "")
	}
	const idle = 2 * time.Second
	time.Sleep(idle) // the workspaces are measured after the replies
	cpu := usage.cpu()
	time.Sleep(idle)
	cpu = usage.cpu() - cpu
	after := usage.memory()
	if resident := usage.sandboxes(); resident < count {
		t.Fatalf("only %d of %d identities have a sandbox", resident, count)
	}

	what := fmt.Sprint(count, " resident identities: ")
	grown := max(after.whole-before.whole, after.parts-before.parts)
	reportFigure(sustained, what+"memory of each, with the kernel's and the supervisor's", grown/mebibyte/float64(count), 3, "MiB")
	reportFigure(sustained, what+"CPU of all when idle", 100*cpu.Seconds()/idle.Seconds(), 0.1, "% of a core")
	next, alone := 0, env.Serve()
	compare(t, row{
		section: sustained, work: what + "`true` from each in turn", samples: 3 * count, target: atMost(1.2),
		ours: side{run: func(int) (string, error) { next++; return stdout(post(srv, identities[next%count], execTrue)) }},
		peer: posting(alone, newIdentity(t, alone), execTrue).named("ours, with one identity"),
	})
}

// usage reads what a server uses.
type usage struct {
	t          *testing.T
	supervisor procfs.Proc
	// trees has, for each hierarchy, the cgroup of all its sandboxes. Their parent holds the supervisor too.
	trees []string
}

func usageOf(t *testing.T, srv *sandboxtest.Server) usage {
	u := usage{t: t}
	processes, err := procfs.AllProcs()
	must(t, err)
	for _, process := range processes {
		if stat, err := process.Stat(); err == nil && stat.PPID == srv.Cmd.Process.Pid {
			u.supervisor = process
		}
	}
	launcher, err := procfs.NewProc(srv.Cmd.Process.Pid)
	must(t, err)
	open, err := launcher.FileDescriptorTargets()
	must(t, err)
	for _, path := range open {
		if strings.HasPrefix(filepath.Base(path), "sandboxd-tree-") {
			u.trees = append(u.trees, path)
		}
	}
	if u.supervisor.PID == 0 || len(u.trees) == 0 {
		t.Fatalf("found supervisor %d and cgroups %q", u.supervisor.PID, u.trees)
	}
	return u
}

// read returns the first number in a cgroup file, which has one name on v1 and another on v2.
func (u usage) read(dir string, names ...string) (number float64, name string) {
	for _, name := range names {
		for _, tree := range u.trees {
			if text, err := os.ReadFile(filepath.Join(tree, dir, name)); err == nil {
				number, err := strconv.ParseFloat(strings.Fields(strings.TrimPrefix(string(text), "usage_usec"))[0], 64)
				must(u.t, err)
				return number, name
			}
		}
	}
	u.t.Fatalf("none of %q is in %q", names, u.trees)
	return 0, ""
}

// memory is counted in two ways, as each can err low: the whole also holds what earlier tests are
// giving back, and the parts lack the supervisor's kernel memory.
type memory struct{ whole, parts float64 }

func (u usage) memory() memory {
	debug.FreeOSMemory() // on v1 the harness is in the whole
	whole, _ := u.read("..", "memory.usage_in_bytes", "memory.current")
	sandboxes, _ := u.read(".", "memory.usage_in_bytes", "memory.current")
	return memory{whole, sandboxes + float64(u.status().VmRSS)}
}

func (u usage) status() procfs.ProcStatus {
	status, err := u.supervisor.NewStatus()
	must(u.t, err)
	return status
}

func (u usage) cpu() time.Duration {
	number, name := u.read("..", "cpuacct.usage", "cpu.stat")
	if name == "cpu.stat" {
		return time.Duration(number) * time.Microsecond
	}
	return time.Duration(number)
}

func (u usage) sandboxes() int {
	groups, err := filepath.Glob(u.trees[0] + "/*/cgroup.procs")
	must(u.t, err)
	return len(groups)
}

package sandbox

import (
	"fmt"
	"strings"
	"testing"

	"github.com/sandboxd/sandboxd/internal/sandboxtest"
)

func TestLimitOfMemory(t *testing.T) {
	bothKinds(t, sandboxtest.New(t, noWarmUp+"memory: 128m").Serve(), func(d door) {
		d.ends(python("x = b'x' * (1 << 30)"), "memory", "128MiB")
		lower := python("print(len(b'x' * (64 << 20)))")
		d.prints(lower, "67108864\n")
		lower.Memory = "32m"
		d.ends(lower, "memory", "32MiB")
		// The job's own limit is gone with it.
		lower.Memory = ""
		d.prints(lower, "67108864\n")

		// Many small processes, each smaller than the agent.
		small := shell(`x=$(head -c 300000 /dev/zero | tr '\0' x); for i in $(seq 200); do (y=$x$i; sleep 1000; echo $y) & done; sleep 2; exit 1`)
		small.Memory = "16m"
		d.ends(small, "memory", "16MiB")
		d.prints(shell(`head -c 200000000 /dev/zero 2>/dev/null >/dev/shm/x || echo full`), "full\n")
		shared := shell("exec head -c 60000000 /dev/zero >/dev/shm/x")
		shared.Memory = "16m"
		d.ends(shared, "memory", "16MiB")
	})
}

func TestLimitOfProcesses(t *testing.T) {
	bothKinds(t, sandboxtest.New(t, noWarmUp+"pids_limit: 32").Serve(), func(d door) {
		reply := d.ends(python(`import os, signal
count = 1
try:
    while count < 200:
        if os.fork() == 0:
            signal.pause()
        count += 1
finally:
    print(count)`), "pids", "32")
		var count int
		if _, err := fmt.Sscan(reply.Stdout, &count); err != nil || count < 32 || count > 34 {
			d.t.Errorf("the job had %q processes under a limit of 32", reply.Stdout)
		}
	})
}

func TestLimitOfCPU(t *testing.T) {
	bothKinds(t, sandboxtest.New(t, noWarmUp+"cpus: 0.25").Serve(), func(d door) {
		spin := shell("while :; do :; done & while :; do :; done")
		spin.TimeoutSeconds = 2
		// A loaded machine only lowers the share.
		if reply := d.ends(spin, "timeout", "2s"); reply.CPUMS < 1 || reply.CPUMS > reply.DurationMS/4+150 {
			d.t.Errorf("used %d ms of CPU in %d ms under cpus: 0.25", reply.CPUMS, reply.DurationMS)
		}
		spin.TimeoutSeconds, spin.CPUSeconds = 200, 0.2
		if reply := d.ends(spin, "cpu_time", "200ms"); reply.CPUMS < 200 {
			d.t.Errorf("stopped after %d ms of CPU, under a limit of 200", reply.CPUMS)
		}
	})
}

func TestLimitOfTime(t *testing.T) {
	bothKinds(t, sandboxtest.New(t, noWarmUp).Serve(), func(d door) {
		job := shell("trap '' TERM INT; echo a; kill -STOP 1; sleep 1000")
		job.TimeoutSeconds = 3
		if reply := d.ends(job, "timeout", "3s"); reply.Stdout != "a\n" {
			d.t.Errorf("the output before the kill is %q", reply.Stdout)
		}
	})
}

func TestLimitOfDisk(t *testing.T) {
	server := sandboxtest.New(t, noWarmUp+"disk_limit: 16MiB\nquota_bytes: 16MiB").Serve()
	// Each writes a bounded amount and then waits, so that only the watchdog can end it.
	for name, code := range map[string]string{
		"one file":         `exec head -c 64000000 /dev/zero >/tmp/x`,
		"several files":    `for i in 1 2 3 4 5 6; do head -c 8000000 /dev/zero >/tmp/$i; done; sleep 1000`,
		"the root":         `for i in 1 2 3 4 5 6; do head -c 8000000 /dev/zero >/.cache/$i; done; sleep 1000`,
		"deleted and open": `cd /tmp; for i in 3 4 5 6 7 8; do eval "exec $i>f"; rm f; head -c 8000000 /dev/zero >&$i; done; sleep 1000`,
	} {
		t.Run(name, func(t *testing.T) {
			bothKinds(t, server, func(d door) { d.ends(shell(code), "disk", "16MiB") })
		})
	}
}

func TestLimitsAreMetered(t *testing.T) {
	bothKinds(t, sandboxtest.New(t, noWarmUp).Serve(), func(d door) {
		// The work is a child's that nobody waits for, which wait4 would miss.
		big := d.run(python(`import os, time
r, w = os.pipe()
if os.fork() == 0:
    x = b"x" * (100 << 20)
    while time.process_time() < 0.3: pass
    os.write(w, b"done")
    time.sleep(1000)
os.read(r, 4)`))
		if big.CPUMS < 300 || big.MemoryPeakBytes < 100<<20 || big.MemoryPeakBytes > 160<<20 {
			d.t.Errorf("100 MiB and 300 ms were metered as %d bytes and %d ms", big.MemoryPeakBytes, big.CPUMS)
		}
		if small := d.run(python("pass")); small.MemoryPeakBytes <= 0 || small.MemoryPeakBytes > 40<<20 {
			d.t.Errorf("the next job's peak is %d bytes", small.MemoryPeakBytes)
		}
	})
}

func TestInsecureGoesWithout(t *testing.T) {
	script := sandboxtest.WriteFile(t, "x.sh", `echo $(id -u) $(cat /proc/self/uid_map); grep -E '^(CapEff|Seccomp):' /proc/self/status
x=$(head -c 40000000 /dev/zero | tr '\0' x); echo ${#x}`)
	guarded := "CapEff:\t0000000000000000\nSeccomp:\t2\n"
	for insecure, want := range map[string]sandboxtest.Output{
		"":                       {Stdout: "0 0 1 65536\n" + guarded, Code: 137},
		"no-cgroups":             {Stdout: "0 0 1 65536\n" + guarded + "40000000\n"},
		"single-uid":             {Stdout: "0 0 0 1\n" + guarded, Code: 137},
		"no-cgroups, single-uid": {Stdout: "0 0 0 1\n" + guarded + "40000000\n"},
	} {
		got := sandboxtest.NewFresh(t, "memory: 32m\ninsecure: ["+insecure+"]").Run("", "run", script)
		named, _, _ := strings.Cut(insecure, ",")
		if got.Stdout != want.Stdout || got.Code != want.Code || !strings.Contains(got.Stderr, named) {
			t.Errorf("insecure: [%s] gave %v\nwant %v", insecure, got, want)
		}
	}
}

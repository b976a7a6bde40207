package sandbox

import (
	"fmt"
	"net"
	"os"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/sandboxd/sandboxd/internal/sandboxtest"
)

func TestIsolation(t *testing.T) {
	canary := sandboxtest.WriteFile(t, "canary", "secret")
	env := sandboxtest.New(t, noWarmUp)
	env.Vars = append(env.Vars, "HOST_SECRET=secret")
	bothKinds(t, env.Serve(), func(d door) {
		const none = "\t0000000000000000\n"
		status := "CapInh:" + none + "CapPrm:" + none + "CapEff:" + none + "CapBnd:" + none + "CapAmb:" + none + "NoNewPrivs:\t1\nSeccomp:\t2\n"
		d.prints(shell(`for p in self 1; do grep -E '^(Cap...|NoNewPrivs|Seccomp):' /proc/$p/status; done`), status+status)
		d.prints(shell(`grep -E '^Sig(Blk|Ign)' /proc/self/status`), "SigBlk:"+none+"SigIgn:"+none)
		d.prints(shell(`tail -n +3 /proc/net/dev | cut -d: -f1 | tr -d ' '`), "lo\n")
		d.prints(shell(`cat /proc/self/oom_score_adj; until [ $(cat /proc/1/oom_score_adj) -lt 1000 ]; do :; done`), "1000\n")
		d.prints(shell(`cd /proc; set -- [0-9]*; echo $# $1`), "2 1\n")
		d.prints(shell(`cut -d: -f3 /proc/self/cgroup | sort -u`), "/\n")
		d.prints(shell(`env | grep -ci 'secret\|sandboxd_\|`+sandboxtest.Key+`' || true`), "0\n")
		d.prints(shell(fmt.Sprintf(`for f in %s %s /sys/kernel /dev/kmsg; do test ! -e $f || echo $f; done`, canary, env.DataDir)), "")
		// The agent's memory, descriptors and binary are out of reach.
		d.prints(shell(`for f in environ mem exe fd/3; do head -c1 /proc/1/$f 2>/dev/null && echo $f; done; true`), "")
		d.prints(shell(`for f in /proc/sys/kernel/hostname /dev/new; do (echo x >$f) 2>/dev/null && echo $f; done; true`), "")
		d.prints(shell(`for f in $(find /proc/sysrq-trigger /proc/irq /proc/bus /proc/fs -type f 2>/dev/null); do (: >>$f) 2>/dev/null && echo $f; done
cat /proc/keys /proc/interrupts /proc/timer_list 2>/dev/null; head -c1 /proc/kcore 2>/dev/null; true`), "")

		// Twice, as the second one-off finds its interpreter started ahead.
		for range 2 {
			d.prints(python("import os\nprint([fd for fd in range(1024) if os.path.exists(f'/proc/self/fd/{fd}')])"), "[0, 1, 2]\n")
		}
		for _, name := range []string{"user", "mnt", "pid", "net", "ipc", "uts", "cgroup"} {
			own, err := os.Readlink("/proc/self/ns/" + name)
			if inside := d.run(shell("readlink /proc/self/ns/" + name)).Stdout; err != nil || !strings.HasPrefix(inside, name) || inside == own+"\n" {
				d.t.Errorf("the %s namespace is %q inside, and %q (%v) outside", name, inside, own, err)
			}
		}
	})
}

func TestIsolationFromTheServersUser(t *testing.T) {
	server := sandboxtest.New(t, noWarmUp).Serve()
	// One level up, 0 is the user who runs the server.
	bothKinds(t, server, func(d door) {
		d.prints(shell(`echo $(cat /proc/self/uid_map /proc/self/gid_map)`), "0 1 65536 0 1 65536\n")
		// A group of the server's user would show as the overflow id.
		d.prints(shell(`grep -c '^Groups:.*65534' /proc/self/status || true`), "0\n")
	})
}

func TestIsolationFromTheHostsLoopback(t *testing.T) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	control, err := net.Dial("tcp", listener.Addr().String())
	if err != nil {
		t.Fatalf("the canary cannot be reached even from outside: %v", err)
	}
	defer control.Close()
	code := fmt.Sprintf("import socket, errno\nprint(errno.errorcode[socket.socket().connect_ex(('127.0.0.1', %d))])", listener.Addr().(*net.TCPAddr).Port)
	bothKinds(t, sandboxtest.New(t, noWarmUp).Serve(), func(d door) { d.prints(python(code), "ECONNREFUSED\n") })
}

func TestIsolationRefusesSystemCalls(t *testing.T) {
	// The arguments are such that, but for the filter, a call would succeed or fail in another way.
	calls := []struct {
		name string
		want unix.Errno
		args []int
	}{
		{"unshare", unix.EPERM, []int{unix.SYS_UNSHARE, 0}},
		{"clone a user namespace", unix.EPERM, []int{unix.SYS_CLONE, unix.CLONE_NEWUSER | unix.CLONE_FS}},
		{"clone3", unix.ENOSYS, []int{unix.SYS_CLONE3}},
		{"setns", unix.EPERM, []int{unix.SYS_SETNS, -1}},
		{"mount", unix.EPERM, []int{unix.SYS_MOUNT}},
		{"open_tree", unix.EPERM, []int{unix.SYS_OPEN_TREE}},
		{"keyctl", unix.EPERM, []int{unix.SYS_KEYCTL, -1}},
		{"add_key", unix.EPERM, []int{unix.SYS_ADD_KEY}},
		{"io_uring_setup", unix.EPERM, []int{unix.SYS_IO_URING_SETUP}},
		{"bpf", unix.EPERM, []int{unix.SYS_BPF, -1}},
		{"perf_event_open", unix.EPERM, []int{unix.SYS_PERF_EVENT_OPEN, 0, 0, 0, 0, -1}},
		{"userfaultfd", unix.EPERM, []int{unix.SYS_USERFAULTFD, 1}},
		{"ptrace", unix.EPERM, []int{unix.SYS_PTRACE, unix.PTRACE_PEEKDATA, 99999}},
		{"process_vm_readv", unix.EPERM, []int{unix.SYS_PROCESS_VM_READV}},
		{"a packet socket", unix.EAFNOSUPPORT, []int{unix.SYS_SOCKET, unix.AF_PACKET, unix.SOCK_RAW}},
		{"a vsock", unix.EAFNOSUPPORT, []int{unix.SYS_SOCKET, unix.AF_VSOCK, unix.SOCK_STREAM}},
		{"a family with high bits", unix.EAFNOSUPPORT, []int{unix.SYS_SOCKET, 1<<32 | unix.AF_NETLINK, unix.SOCK_RAW, unix.NETLINK_GENERIC}},
		{"a netfilter socket", unix.EPROTONOSUPPORT, []int{unix.SYS_SOCKET, unix.AF_NETLINK, unix.SOCK_RAW, unix.NETLINK_NETFILTER}},
		{"an MPTCP socket", unix.EPROTONOSUPPORT, []int{unix.SYS_SOCKET, unix.AF_INET, unix.SOCK_STREAM, unix.IPPROTO_MPTCP}},
		{"a huge fallocate", unix.EOPNOTSUPP, []int{unix.SYS_FALLOCATE, -1, 0, 0, 1 << 30}},
		{"the preallocating ioctl", unix.EOPNOTSUPP, []int{unix.SYS_IOCTL, -1, 0x40305828}},
		{"a small fallocate", unix.EBADF, []int{unix.SYS_FALLOCATE, -1, 0, 0, 4096}},
		{"a route socket", 0, []int{unix.SYS_SOCKET, unix.AF_NETLINK, unix.SOCK_RAW, unix.NETLINK_ROUTE}},
	}
	job, want := python(`import ctypes, sys
libc = ctypes.CDLL(None, use_errno=True)
for call in sys.argv[1:]:
    name, *args = call.split(",")
    failed = libc.syscall(*(ctypes.c_long(int(arg)) for arg in (args + [0] * 7)[:7])) < 0
    print(name, ctypes.get_errno() if failed else 0)`), ""
	for _, call := range calls {
		arg := call.name
		for _, n := range call.args {
			arg += "," + strconv.Itoa(n)
		}
		job.Args, want = append(job.Args, arg), want+fmt.Sprintf("%s %d\n", call.name, int(call.want))
	}
	bothKinds(t, sandboxtest.New(t, noWarmUp).Serve(), func(d door) { d.prints(job, want) })
}

func TestOneOffsShareNothing(t *testing.T) {
	d := door{t, sandboxtest.New(t, noWarmUp).Serve(), ""}
	for range 6 {
		d.prints(shell(`for f in /mark /etc/mark /tmp/mark /dev/shm/mark mark; do test ! -e $f || echo $f; touch $f; done`), "")
	}
}

// A result may not depend on whether the resident sandbox was replaced in between.
func TestResidentKeepsOnlyItsFiles(t *testing.T) {
	server := sandboxtest.New(t, noWarmUp).Serve()
	const setUp = "import ctypes, os, resource, socket\nlibc = ctypes.CDLL(None)\n"
	for name, c := range map[string]struct{ leave, look string }{
		"root file":      {`open("/var/tmp/x", "w")`, `os.listdir("/var/tmp")`},
		"shared memory":  {`open("/dev/shm/x", "w")`, `os.listdir("/dev/shm")`},
		"POSIX queue":    {`open("/dev/mqueue/x", "w")`, `os.listdir("/dev/mqueue")`},
		"SysV segment":   {`assert libc.shmget(7, 4096, 0o1600) >= 0`, `libc.shmget(7, 0, 0)`},
		"SysV queue":     {`assert libc.msgget(7, 0o1600) >= 0`, `libc.msgget(7, 0)`},
		"SysV semaphore": {`assert libc.semget(7, 1, 0o1600) >= 0`, `libc.semget(7, 0, 0)`},
		"agent's limit":  {`resource.prlimit(1, resource.RLIMIT_NOFILE, (50, 50))`, `resource.getrlimit(resource.RLIMIT_NOFILE)`},
		"agent's nice":   {`os.setpriority(os.PRIO_PROCESS, 1, 19)`, `os.nice(0)`},
		"agent's cores":  {`os.sched_setaffinity(1, [min(os.sched_getaffinity(0))])`, `os.sched_getaffinity(0)`},
		"the code":       {`open("/code/x", "w")`, `os.listdir("/code")`},
		"closed port": {`s = socket.socket(); s.bind(("", 8000)); s.listen(); c = socket.create_connection(("localhost", 8000)); s.accept()[0].close(); c.close()`,
			`socket.socket().bind(("", 8000))`},
	} {
		t.Run(name, func(t *testing.T) {
			d, look := door{t, server.For(t), sandboxtest.Identity(t)}, python(setUp+"print("+c.look+")")
			before := d.run(look).Stdout
			d.prints(python(setUp+c.leave+"\nopen('kept', 'w'); open('/tmp/kept', 'w')"), "")
			d.prints(look, before)
			d.prints(python("import os; print(os.listdir('/tmp'), os.path.exists('kept'))"), "['kept'] True\n")
		})
	}
}

func TestResidentIsReused(t *testing.T) {
	server, identity := sandboxtest.New(t, noWarmUp).Serve(), sandboxtest.Identity(t)
	pid := func() int {
		n, _ := strconv.Atoi(strings.TrimSpace(server.Run(identity, shell("echo $$")).Stdout))
		return n
	}
	// Enough commands for the agent to collect its garbage several times.
	first := pid()
	for range 300 {
		pid()
	}
	if last := pid(); last < first+300 {
		t.Errorf("the pid went from %d to %d, so the sandbox was replaced", first, last)
	}
}

func TestLongestIdleResidentGoesAtTheCap(t *testing.T) {
	server := sandboxtest.New(t, noWarmUp+"max_resident: 2").Serve()
	// A sandbox is known by when its agent started.
	born := func(identity string) string {
		return server.Run(identity, shell("cut -d' ' -f22 /proc/1/stat; sleep 0.02")).Stdout
	}
	a, b, c := sandboxtest.Identity(t), sandboxtest.Identity(t), sandboxtest.Identity(t)
	firstA, firstB := born(a), born(b)
	born(a)
	born(c)
	if nowA, nowB := born(a), born(b); firstA == "" || nowA != firstA || nowB == firstB {
		t.Errorf("a's sandbox went from %q to %q, and b's from %q to %q; want only b's replaced", firstA, nowA, firstB, nowB)
	}
}

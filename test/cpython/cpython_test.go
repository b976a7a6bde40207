//go:build cpython

// Package cpython runs CPython's regression suite inside a sandbox and outside, and compares the two test by test.
package cpython

import (
	"encoding/xml"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/sandboxd/sandboxd/internal/sandboxtest"
)

// modules are those that lean on the kernel, the slowest first.
var modules = strings.Fields(`multiprocessing_spawn multiprocessing_forkserver multiprocessing_fork asyncio subprocess
	signal socket threading os posix mmap fcntl tempfile shutil
	eintr epoll file_eintr fileio fork1 glob grp ioctl openpty pathlib poll popen posixpath pty pwd resource select selectors
	socketserver stat termios thread threadsignals time tty uuid wait3 wait4`)

// nobody is the user on both sides. As root, many tests would expect more than root in a namespace can do.
const nobody = 65534

// suite runs one module, with its log on stderr and its report on stdout.
// The filter refuses UDP-Lite, and those tests then end the whole module without a report.
const suite = `python3 -m test --timeout 900 -u network,walltime -i "*UDPLITE*" --junit-xml /tmp/report.xml test_%s >&2; cat /tmp/report.xml`

// plain runs a shell line in a tree with no filter, no cgroup and no limits. It has a network namespace because
// the suite looks names up, and a pid namespace because mounting /proc takes one.
const plain = `set -e
tree=$1 root_id=$2 user=$3 line=$4
cd "$5"
mkdir upper work root tmp
chown "$root_id" upper
chmod 1777 tmp
mount -t overlay overlay -o "userxattr,lowerdir=$tree,upperdir=upper,workdir=work" root
mount --bind tmp root/tmp
mount --rbind /dev root/dev
mount --rbind /sys root/sys
mount -t devpts -o newinstance,ptmxmode=666 devpts root/dev/pts
mount -t tmpfs shm root/dev/shm
mount -t proc proc root/proc
ip link set lo up
printf '127.0.0.1 localhost\n::1 ip6-localhost\n127.0.1.1 %s\n' "$(uname -n)" >root/etc/hosts
chmod 644 root/etc/hosts
sed -i "s/^nobody:.:65534:65534/nobody:x:$user/" root/etc/passwd # here the tree's ids are shifted
sed -i "s/^nogroup:.:65534/nogroup:x:${user#*:}/" root/etc/group
env -i PATH=/usr/sbin:/usr/bin HOME=/tmp LANG=C.UTF-8 setsid chroot --userspec="$user" root sh -c "cd /tmp; $line"
`

func TestCPython(t *testing.T) {
	image := os.Getenv("SANDBOXTEST_REGISTRY") + "/standin/cpython:latest"
	// One of multiprocessing's tests starts a hundred interpreters.
	settings := fmt.Sprintf("user: '%d:%[1]d'\ndefault_timeout: 1h\nmemory: 2g", nobody)
	env := sandboxtest.NewFresh(t, settings)
	env.Pull(image)
	trees, _ := filepath.Glob(env.DataDir + "/images/trees/*/root")
	if len(trees) != 1 {
		t.Fatalf("the store has the trees %v, want one", trees)
	}
	ns := sandboxtest.NewNamespace(t)
	user, group := ns.IDs.Owner(nobody, nobody)

	for _, module := range modules {
		t.Run(module, func(t *testing.T) {
			t.Parallel()
			line := fmt.Sprintf(suite, module)
			inside := env.With(t, settings).Run(line, "run", "--language", "sh", "--image", image, "-")
			outside := sandboxtest.Capture(t, sandboxtest.Enter(ns.Pid, exec.CommandContext(t.Context(),
				"unshare", "--mount", "--net", "--pid", "--kill-child", "sh", "-c", plain, "plain",
				trees[0], fmt.Sprint(ns.IDs.UID), fmt.Sprint(user, ":", group), line, sandboxtest.TempDir(t))))
			compare(t, module, parse(t, "inside", inside), parse(t, "outside", outside))
		})
	}
}

// result is how one test went: passed, skipped or failed, and CPython's words for why.
type result struct{ status, detail string }

func parse(t *testing.T, side string, out sandboxtest.Output) map[string]result {
	var report struct {
		Cases []struct {
			Name     string   `xml:"name,attr"`
			Skipped  []string `xml:"skipped"`
			Failures []string `xml:"failure"`
			Errors   []string `xml:"error"`
		} `xml:"testsuite>testcase"`
	}
	if err := xml.Unmarshal([]byte(out.Stdout), &report); err != nil {
		t.Fatalf("no report from %s (%v): %v", side, err, out)
	}
	results, passed := map[string]result{}, 0
	for _, c := range report.Cases {
		name, r := strings.TrimPrefix(c.Name, "test."), result{status: "passed"}
		if problems := append(c.Failures, c.Errors...); len(problems) > 0 {
			r = result{"failed", problems[0]}
		} else if len(c.Skipped) > 0 {
			r = result{"skipped", c.Skipped[0]}
		} else {
			passed++
		}
		if results[name].status != "failed" { // subtests repeat a name
			results[name] = r
		}
	}
	if passed == 0 {
		t.Fatalf("nothing passed %s: %v", side, out)
	}
	return results
}

func compare(t *testing.T, module string, inside, outside map[string]result) {
	all, counts := maps.Clone(inside), map[string]int{}
	maps.Copy(all, outside)
	for _, name := range slices.Sorted(maps.Keys(all)) {
		in, out := inside[name], outside[name]
		known := slices.IndexFunc(differences, func(d difference) bool { return d.covers(name, in) })
		switch {
		case in.status == out.status:
			counts[in.status]++
			if in.status == "failed" {
				t.Logf("%s fails on both sides: %s", name, lastLine(in.detail))
			}
		case known >= 0:
			counts["differ"]++
			t.Logf("%s %s inside and %s outside: %s", name, in.status, out.status, differences[known].reason)
		default:
			t.Errorf("%s is not a listed difference\ninside:  %s %s\noutside: %s %s", name, in.status, in.detail, out.status, out.detail)
		}
	}
	t.Logf("%s: %d tests; on both sides %d passed, %d were skipped and %d failed; %d differ as listed",
		module, len(all), counts["passed"], counts["skipped"], counts["failed"], counts["differ"])
}

func lastLine(text string) string {
	text = strings.TrimSpace(text)
	return text[strings.LastIndex(text, "\n")+1:]
}

package api_test

import (
	"fmt"
	"net/http"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/sandboxd/sandboxd/internal/sandboxtest"
)

const mib = 1 << 20

func TestQuota(t *testing.T) {
	c := serve(t, "quota_bytes: 4MiB")
	c.sh("for i in 1 2 3; do head -c 1600000 /dev/zero >/tmp/$i; done")
	equal(t, "/tmp, once it broke the quota", c.sh("ls /tmp"), "")

	c.sh("for i in 1 2 3; do head -c 1600000 /dev/zero >out/$i; done")
	wantError(t, c.exec("true").Response, "quota_exceeded", "delete")
	wantError(t, c.Run(c.id, request{Language: "sh", Code: "true"}).Response, "quota_exceeded", "delete")
	wantError(t, c.upload("a", "x"), "quota_exceeded", "delete")
	c.another(t).sh("true")
	equal(t, "the list", names(c.list("out")), "1 2 3")
	wantStatus(t, c.get(at("/v1/path", "out/1")), 200)
	wantStatus(t, c.delete(at("/v1/path", "out")), 200)

	c.sh("mkdir many; cd many; seq 4200 | xargs touch")
	wantError(t, c.exec("true").Response, "quota_exceeded", "delete")
	wantStatus(t, c.delete(at("/v1/path", "many")), 200)
	c.sh("true")
}

func TestConcurrentUploadsCannotPassTheQuota(t *testing.T) {
	c := serve(t, "quota_bytes: 8MiB")
	var waits []func() response
	for i := range 6 {
		body, contentType := form(t, part{"file", fmt.Sprint(i), strings.Repeat("x", 3*mib)})
		waits = append(waits, c.background(c.build(http.MethodPost, "/v1/files", strings.NewReader(body), "Content-Type", contentType)))
	}
	stored := 0
	for _, wait := range waits {
		if got := wait(); got.Status == http.StatusOK {
			stored++
		} else {
			wantError(t, got, "quota_exceeded", "upload")
		}
	}
	if listed := len(c.list("files")); stored != 2 || listed != 2 {
		t.Errorf("%d uploads were acknowledged and %d kept; two fit", stored, listed)
	}
}

// Each of these would write about 2 GiB, and no more, if nothing stopped it.
var fillers = map[string]string{
	"one huge fallocate":      "fallocate -l 2G big",
	"many small fallocates":   `python3 -c "import ctypes as c, os, sys; sys.exit(any(c.CDLL(None).fallocate(f := os.open(str(i), 0o101), 0, c.c_long(0), c.c_long(1 << 20)) or os.close(f) for i in range(2048)))"`,
	"one huge file":           "head -c 2G /dev/zero >big",
	"many large files":        "for i in $(seq 512); do head -c 4M /dev/zero >$i || exit; done",
	"many small files":        `python3 -c "for i in range(400_000): open(str(i), 'w').write('x')"`,
	"deleted files held open": `python3 -c "import tempfile; held = [(f := tempfile.TemporaryFile(dir='.'), f.write(bytes(8 << 20))) for _ in range(256)]"`,
	"/tmp":                    "for i in $(seq 512); do head -c 4M /dev/zero >/tmp/$i || exit; done",
	"/var/tmp":                "for i in $(seq 512); do head -c 4M /dev/zero >/var/tmp/$i || exit; done",
	"/dev/shm":                "for i in $(seq 512); do head -c 4M /dev/zero >/dev/shm/$i || exit; done",
}

// fill checks that a filler is stopped or fails, and that the identity can then delete its way back.
func fill(c *client, filler string) {
	c.t.Helper()
	reply := c.Exec(c.id, request{Command: "mkdir fill && cd fill && " + filler, TimeoutSeconds: 300})
	if reply.Status != http.StatusOK {
		wantError(c.t, reply.Response, "quota_exceeded", "")
	} else if reply.ExitCode == 0 || strings.Contains(reply.Stderr, "not found") || strings.Contains(reply.Stderr, "SyntaxError") {
		c.t.Errorf("the disk did not stop it: %v", reply)
	}
	equal(c.t, "the root", names(c.list("")), "files fill out tmp")
	wantStatus(c.t, c.delete(at("/v1/path", "fill")), 200)
}

func TestACommandCannotFillTheDisk(t *testing.T) {
	server := serve(t, "quota_bytes: 16MiB")
	for name, filler := range fillers {
		t.Run(name, func(t *testing.T) {
			c := server.another(t)
			fill(c, filler)
			c.sh("echo fine >out/a")
		})
	}
}

func TestTheReserveHoldsWithNoQuota(t *testing.T) {
	env := sandboxtest.NewFresh(t, "quota_bytes: 0\nlanguages: {python: {warm_up: [\"true\"]}}")
	c := serveEnv(t, env)
	wantStatus(t, c.upload("older", "x"), 200)
	c.Stop()

	var disk unix.Statfs_t
	must(t, unix.Statfs(env.DataDir, &disk))
	free := disk.Bavail * uint64(disk.Bsize)
	full := serveEnv(t, env, "--disk-reserve", fmt.Sprint(2*free)).as(c.id)
	wantError(t, full.upload("a", "x"), "quota_exceeded", "disk_reserve")
	wantStatus(t, full.delete(at("/v1/path", "files/older")), 200)
	full.Stop()

	nearlyFull := serveEnv(t, env, "--disk-reserve", fmt.Sprint(free-256*mib))
	fill(nearlyFull, "for i in $(seq 1024); do head -c 4194304 /dev/zero >$i || exit; done")
	// These files are deleted and closed, and live on in the mappings.
	fill(nearlyFull, `python3 -c "import ctypes, tempfile
for _ in range(1024):
    with tempfile.TemporaryFile(dir='.') as f: f.write(bytes(4 << 20)); ctypes.CDLL(None).mmap(None, 4096, 1, 1, f.fileno(), None)"`)
}

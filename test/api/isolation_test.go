package api_test

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/sandboxd/sandboxd/internal/sandboxtest"
)

const canaryText = "canary's content"

// canary makes a directory outside any workspace, which the server can read and write as it belongs to its user.
func canary(t *testing.T) (dir string) {
	t.Helper()
	file := sandboxtest.WriteFile(t, "bait", canaryText)
	dir = filepath.Dir(file)
	must(t, os.WriteFile(dir+"/canary-name", nil, 0o644))
	t.Cleanup(func() {
		equal(t, "the canary", readFile(t, file), canaryText)
		beside, _ := filepath.Glob(dir + "/*")
		equal(t, "the canary's directory", fmt.Sprint(beside), fmt.Sprint([]string{file, dir + "/canary-name"}))
	})
	return dir
}

func TestLinksThatLeadOut(t *testing.T) {
	server, dir := serve(t, ""), canary(t)
	for name, target := range map[string]string{"absolute": dir, "relative": strings.Repeat("../", 30) + dir, "by way of the mount point": "/workspace/.." + dir} {
		t.Run(name, func(t *testing.T) {
			c := server.another(t)
			c.sh(fmt.Sprintf("ln -s %[1]s out/dir; ln -s %[1]s/bait out/last; ln -s %[1]s/bait files/bait", target))
			for _, route := range []string{"/v1/path", "/v1/list", "/v1/archive"} {
				for _, path := range []string{"out/last", "out/dir", "out/dir/bait"} {
					wantError(t, c.get(at(route, path)), "bad_request", "leads out")
				}
			}
			equal(t, "an archive of the links' directory", members(t, c.get(at("/v1/archive", "."))), "")
			equal(t, "the listing tells of the target", c.list("out")[0].IsDir, false)
			wantError(t, c.delete(at("/v1/path", "out/dir/bait")), "bad_request", "leads out")
			wantStatus(t, c.delete(at("/v1/path", "out/last")), 200)
			wantStatus(t, c.delete(at("/v1/path", "out")), 200)

			wantStatus(t, c.upload("bait", "in place of the link"), 200)
			c.wantFile("files/bait", "in place of the link")
			c.sh("rm -r files; ln -s " + target + " files")
			wantError(t, c.upload("bait", "x"), "bad_request", "leads out")
			wantError(t, c.postForm("/v1/files/batch", part{"files", "new", "x"}), "bad_request", "leads out")
			wantStatus(t, c.delete("/v1/workspace"), 200)
		})
	}
}

func TestLinksThatStayInside(t *testing.T) {
	c := serve(t, "")
	c.sh(`mkdir real; echo 1 >real/a; ln -s ../real/a out/relative; ln -s "$HOME/real" out/absolute; rmdir files; ln -s real files`)
	c.wantFile("out/relative", "1\n")
	wantStatus(t, c.upload("b", "2"), 200)
	equal(t, "archive", members(t, c.get(at("/v1/archive", "out/absolute"))), "out/absolute/a=1\n out/absolute/b=2")
	wantStatus(t, c.delete(at("/v1/path", "out/absolute/a")), 200)
	equal(t, "list", names(c.list("out/absolute")), "b")
}

// swapper keeps turning files/ and files/bait into links to the canary, and back.
const swapper = `
import os, sys
dir = sys.argv[1]
def attempt(step, *args):
    try: step(*args)
    except OSError: pass
open('running', 'w').close()
while os.path.exists('running'):
    attempt(os.mkdir, 'files')
    attempt(os.symlink, dir + '/bait', 'next'); attempt(os.rename, 'next', 'files/bait')
    attempt(lambda: open('plain', 'w').write('mine')); attempt(os.rename, 'plain', 'files/bait')
    attempt(os.rename, 'files', 'aside'); attempt(os.symlink, dir, 'files')
    attempt(os.unlink, 'files'); attempt(os.rename, 'aside', 'files')
    if os.path.isdir('aside'): attempt(os.unlink, 'aside/bait'); attempt(os.rmdir, 'aside')
`

func TestLinksSwappedByARunningCommand(t *testing.T) {
	c, dir := serve(t, ""), canary(t)
	wantStatus(t, c.upload("swap.py", swapper), 200)
	wait := c.hold("mv files/swap.py .; python3 swap.py " + dir)
	upload, contentType := form(t, part{"file", "bait", "uploaded"})
	statuses, rounds := map[int]int{}, 0
	// Both kinds of answer show that the race was really run.
	for ; rounds < 300 || (rounds < 30_000 && (statuses[200] < 50 || statuses[400] < 50)); rounds++ {
		for _, req := range []*http.Request{
			c.build("GET", "/v1/path?path=files/bait", nil), c.build("GET", "/v1/list?path=files", nil),
			c.build("GET", "/v1/archive?path=files", nil), c.build("GET", "/v1/archive?path=files/bait", nil),
			c.build("POST", "/v1/files", strings.NewReader(upload), "Content-Type", contentType),
			c.build("DELETE", []string{"/v1/path?path=files/bait", "/v1/path?path=files"}[rounds%2], nil),
		} {
			resp, err := c.Client.Do(req)
			must(t, err)
			body, _ := io.ReadAll(resp.Body)
			resp.Body.Close()
			if statuses[resp.StatusCode]++; strings.Contains(string(body), "canary") || resp.StatusCode >= 500 {
				t.Fatalf("%s %s: %d %s", req.Method, req.URL, resp.StatusCode, body)
			}
		}
	}
	wantStatus(t, c.delete(at("/v1/path", "running")), 200)
	equal(t, "the swapper's exit code", result(t, wait()).ExitCode, 0)
	if statuses[200] < 50 || statuses[400] < 50 {
		t.Errorf("after %d rounds: %v", rounds, statuses)
	}
}

const (
	occupant = `
import ctypes, socket, subprocess, sys
for path in 'private', '/tmp/private', '/dev/shm/private': open(path, 'w').close()
assert ctypes.CDLL(None).msgget(4242, 0o1666) >= 0
tcp = socket.create_server(('127.0.0.1', int(sys.argv[1])))
abstract = socket.socket(socket.AF_UNIX); abstract.bind('\0sandboxd-test-' + sys.argv[1]); abstract.listen()
subprocess.run(sys.argv[2], shell=True, check=True)
`
	lookAround = `
import ctypes, glob, os, socket, sys
print([os.path.exists(path) for path in ('private', '/tmp/private', '/dev/shm/private')],
      any(b'occupant' in open(path, 'rb').read() for path in glob.glob('/proc/[0-9]*/cmdline')),
      ctypes.CDLL(None).msgget(4242, 0) >= 0,
      socket.socket().connect_ex(('127.0.0.1', int(sys.argv[1]))) == 0,
      socket.socket(socket.AF_UNIX).connect_ex('\0sandboxd-test-' + sys.argv[1]) == 0)
`
)

func TestIdentitiesSeeNothingOfEachOther(t *testing.T) {
	a := serve(t, "")
	b := a.another(t)
	_, port, _ := strings.Cut(sandboxtest.FreeAddr(t), ":")
	look := "python3 files/look.py " + port
	wantStatus(t, a.postForm("/v1/files/batch", part{"files", "occupant.py", occupant}, part{"files", "look.py", lookAround}), 200)
	wantStatus(t, b.upload("look.py", lookAround), 200)

	wait := a.hold(fmt.Sprintf("python3 files/occupant.py %s '%s; %s'", port, look, untilReleased))
	equal(t, "the other identity sees", b.sh(look), "[False, False, False] False False False False\n")
	a.release()
	equal(t, "the identity itself sees", result(t, wait()).Stdout, "[True, True, True] True True True True\n")
	if uid := a.sh("id -u"); uid == b.sh("id -u") || uid == "0\n" {
		t.Errorf("both have uid %s", uid)
	}
}

// Package deps installs packages with the real installers, and then runs offline.
package deps

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"

	it "github.com/sandboxd/sandboxd/internal/imagefs/imagetest"
	"github.com/sandboxd/sandboxd/internal/sandboxtest"
)

type request = sandboxtest.Request

const password = "mirror-password-7f3a"

// index is a package index on loopback that wants a password.
type index struct {
	*httptest.Server
	mu      sync.Mutex
	files   map[string][]byte
	fetched map[string]int
}

func newIndex(t *testing.T) *index {
	x := &index{files: map[string][]byte{}, fetched: map[string]int{}}
	x.Server = httptest.NewServer(withPassword(http.HandlerFunc(x.serve)))
	t.Cleanup(x.Close)
	return x
}

func withPassword(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if _, given, _ := r.BasicAuth(); given != password {
			http.Error(w, "wrong password", http.StatusUnauthorized)
			return
		}
		next.ServeHTTP(w, r)
	})
}

func signedIn(url string) string { return strings.Replace(url, "://", "://user:"+password+"@", 1) }

func (x *index) serve(w http.ResponseWriter, r *http.Request) {
	x.mu.Lock()
	data, ok := x.files[r.URL.Path]
	x.fetched[r.URL.Path]++
	x.mu.Unlock()
	if !ok {
		http.NotFound(w, r)
		return
	}
	if strings.HasSuffix(r.URL.Path, "/") {
		w.Header().Set("Content-Type", "text/html")
	}
	_, _ = w.Write(data)
}

func (x *index) put(path string, data []byte) {
	x.mu.Lock()
	defer x.mu.Unlock()
	x.files[path] = append(x.files[path], data...)
}

func (x *index) count(path string) int {
	x.mu.Lock()
	defer x.mu.Unlock()
	return x.fetched[path]
}

func (x *index) pipMirror() string { return "mirrors: {pip: '" + signedIn(x.URL) + "/simple'}\n" }

func (x *index) publish(name, file string, data []byte) string {
	x.put("/simple/"+name+"/", fmt.Appendf(nil, `<a href="%s/files/%s">%[2]s</a>`, x.URL, file))
	x.put("/files/"+file, data)
	return "/files/" + file
}

// wheel publishes a package with a VERSION, and a command of its name that prints it. It returns the file's path.
func (x *index) wheel(name, version string) string {
	return x.publish(name, name+"-"+version+"-py3-none-any.whl", makeWheel(name, version))
}

func makeWheel(name, version string) []byte {
	info := name + "-" + version + ".dist-info/"
	return sandboxtest.Wheel(name, version, map[string]string{
		name + ".py":              fmt.Sprintf("VERSION = %q\ndef main(): print('command', VERSION)\n", version),
		info + "METADATA":         "Metadata-Version: 2.1\nName: " + name + "\nVersion: " + version + "\nProvides-Extra: a\nProvides-Extra: b\n",
		info + "entry_points.txt": "[console_scripts]\n" + name + " = " + name + ":main\n",
	})
}

// script publishes a source package whose build runs this Python code.
func (x *index) script(name, code string) {
	wheel := name + "-1.0-py3-none-any.whl"
	var entries []it.Entry
	for path, text := range map[string]string{
		"pyproject.toml": "[build-system]\nrequires = []\nbuild-backend = 'backend'\nbackend-path = ['.']\n",
		"backend.py":     code + "\ndef build_wheel(into, *_, **__):\n    import shutil\n    shutil.copy('" + wheel + "', into)\n    return '" + wheel + "'\n",
		wheel:            string(makeWheel(name, "1.0")),
	} {
		entries = append(entries, it.File(name+"-1.0/"+path, text).WithMode(0o644))
	}
	x.publish(name, name+"-1.0.tar.gz", it.Gzip(it.Tar(entries...)))
}

// warmEnv has Python's bytecode, which makes pip several times as fast.
func warmEnv(t *testing.T, yaml string) *sandboxtest.Env {
	t.Helper()
	return sandboxtest.New(t, yaml).Pull("python")
}

func python(code string, deps ...string) request {
	return request{Language: "python", Code: code, Deps: deps}
}

// check wants a job to have printed this, after an install or from the cache.
func check(t *testing.T, reply sandboxtest.Reply, stdout string, cached bool) {
	t.Helper()
	if reply.Stdout != stdout || reply.ExitCode != 0 || reply.Install == nil || reply.Install.Cached != cached {
		t.Errorf("got %v\nwant %q, cached %v", reply, stdout, cached)
	}
}

func failed(t *testing.T, reply sandboxtest.Reply, inMessage, inLog string) {
	t.Helper()
	if reply.Reason != "install_failed" || reply.ExitCode == 0 || reply.Stdout != "" ||
		!strings.Contains(reply.Message, inMessage) || !strings.Contains(reply.Install.Log, inLog) {
		t.Errorf("got %v\nwant a failed install with %q in its message and %q in its log", reply, inMessage, inLog)
	}
}

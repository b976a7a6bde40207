package imagetest

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path"
	"path/filepath"
	"runtime"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote"
)

// Registry is a read-only registry on loopback that a test can make misbehave.
type Registry struct {
	Host string

	mu        sync.Mutex
	content   map[string][]byte
	requests  []*http.Request
	intercept func(http.ResponseWriter, *http.Request) bool
}

// NewRegistry starts a registry that lasts as long as the test.
func NewRegistry(t testing.TB) *Registry {
	r := &Registry{content: map[string][]byte{"/v2/": []byte("{}")}}
	server := httptest.NewServer(http.HandlerFunc(r.serve))
	t.Cleanup(func() {
		server.CloseClientConnections()
		server.Close()
	})
	r.Host = server.Listener.Addr().String()
	return r
}

// Add serves an image as "REPOSITORY:TAG", and returns its reference.
func (r *Registry) Add(name string, image Image) string {
	repository, tag, _ := strings.Cut(name, ":")
	r.Set("/v2/"+repository+"/manifests/"+tag, image.Manifest)
	for digest, data := range image.parts() {
		r.Set("/v2/"+repository+"/manifests/"+digest, data)
		r.Set("/v2/"+repository+"/blobs/"+digest, data)
	}
	return r.Host + "/" + name
}

// Set serves data at a path. Nil means not found.
func (r *Registry) Set(path string, data []byte) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.content[path] = data
}

// Intercept has handle see each request first, and say whether it has answered it.
func (r *Registry) Intercept(handle func(http.ResponseWriter, *http.Request) bool) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.intercept = handle
}

// Requests returns those so far whose path contains text.
func (r *Registry) Requests(text string) (matching []*http.Request) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, req := range r.requests {
		if strings.Contains(req.URL.Path, text) {
			matching = append(matching, req)
		}
	}
	return matching
}

func (r *Registry) serve(w http.ResponseWriter, req *http.Request) {
	r.mu.Lock()
	r.requests = append(r.requests, req)
	data, intercept := r.content[req.URL.Path], r.intercept
	r.mu.Unlock()
	switch {
	case intercept != nil && intercept(w, req):
	case data == nil:
		http.NotFound(w, req)
	default:
		http.ServeContent(w, req, "", time.Time{}, bytes.NewReader(data))
	}
}

// AsksFor reports whether a request is for that blob.
func AsksFor(req *http.Request, blob []byte) bool { return path.Base(req.URL.Path) == Digest(blob) }

// SendPart promises all of blob and sends its first n bytes.
func SendPart(w http.ResponseWriter, blob []byte, n int) {
	w.Header().Set("Content-Length", fmt.Sprint(len(blob)))
	_, _ = w.Write(blob[:n])
	_ = http.NewResponseController(w).Flush()
}

// Push uploads an image as "REPOSITORY:TAG" to the real registry at a URL.
func Push(t testing.TB, url, name string, image Image) {
	t.Helper()
	repository, tag, _ := strings.Cut(name, ":")
	base := url + "/v2/" + repository
	for _, child := range image.Children {
		Push(t, url, repository+":"+child.Digest(), child)
	}
	for _, blob := range image.blobs() {
		upload := must(send(t, http.MethodPost, base+"/blobs/uploads/", "", nil).Location())
		send(t, http.MethodPut, url+upload.RequestURI()+"&digest="+Digest(blob), "application/octet-stream", blob)
	}
	send(t, http.MethodPut, base+"/manifests/"+tag, image.MediaType, image.Manifest)
}

func send(t testing.TB, method, url, mediaType string, body []byte) *http.Response {
	t.Helper()
	req := must(http.NewRequest(method, url, bytes.NewReader(body)))
	req.Header.Set("Content-Type", mediaType)
	resp, err := http.DefaultClient.Do(req)
	if err != nil {
		t.Fatal(err)
	}
	defer resp.Body.Close()
	if answer, _ := io.ReadAll(resp.Body); resp.StatusCode/100 != 2 {
		t.Fatalf("%s %s: %s %s", method, url, resp.Status, answer)
	}
	return resp
}

// Tars downloads the layers of an image, to build others on.
func Tars(t testing.TB, ref string) (tars [][]byte) {
	t.Helper()
	image, err := remote.Image(must(name.ParseReference(ref)), remote.WithPlatform(v1.Platform{OS: "linux", Architecture: runtime.GOARCH}))
	if err != nil {
		t.Fatal(err)
	}
	for _, layer := range must(image.Layers()) {
		r := must(layer.Uncompressed())
		tars = append(tars, must(io.ReadAll(r)))
		must(0, r.Close())
	}
	return tars
}

// WriteDir writes regular files into a temporary directory, and returns that.
func WriteDir(t testing.TB, files ...Entry) string {
	dir := t.TempDir()
	for _, file := range files {
		name := filepath.Join(dir, file.Name)
		must(0, os.MkdirAll(filepath.Dir(name), 0o700))
		must(0, os.WriteFile(name, []byte(file.Content), 0o600))
	}
	return dir
}

package imagefs

import (
	"bytes"
	"context"
	"fmt"
	"net/http"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"go.uber.org/goleak"

	it "github.com/sandboxd/sandboxd/internal/imagefs/imagetest"
	"github.com/sandboxd/sandboxd/internal/sandboxtest"
)

func TestCompressions(t *testing.T) {
	content := it.Noise(3*chunkSize + 17)
	for _, compression := range []string{"gzip", "zstd", ""} {
		image := it.Build(runtime.GOARCH, compression, it.Tar(it.File("f", "old")), it.Tar(it.File("f", content)))
		s, ref := newStore(t), it.NewRegistry(t).Add("app:1", image)
		wantFetch(t, s, ref, Pull{}, content)
		img, err := s.Get(t.Context(), ref, Pull{})
		check(t, err)
		if img.Digest != image.Digest() || img.User != "app" || !slices.Equal(img.Env, []string{"FROM=image"}) {
			t.Errorf("%q: got %s, user %q, env %q", compression, img.Digest, img.User, img.Env)
		}
		img.Release()
	}
}

func TestIndexResolvesForThisMachine(t *testing.T) {
	s, reg := newStore(t), it.NewRegistry(t)
	foreign := it.Build(otherArch(), "gzip", it.Tar(it.File("f", "foreign")))
	index := it.Index(foreign, saying("native"))
	wantFetch(t, s, reg.Add("multi:1", index), Pull{}, "native")
	wantFetch(t, s, reg.Host+"/multi:ignored@"+index.Digest(), Pull{}, "native")
	wantFetch(t, s, reg.Add("nested:1", it.Index(index)), Pull{}, "native")
	for _, image := range []it.Image{foreign, it.Index(foreign)} {
		wantError(t, fetchError(s, reg.Add("foreign:1", image), Pull{}), `built for "linux/`+otherArch())
	}
}

func TestChoosePlatform(t *testing.T) {
	var listed []v1.Descriptor
	for _, text := range []string{"windows/amd64", "linux/amd64/v3", "linux/amd64", "linux/arm/v6", "linux/arm/v7", "linux/arm64/v8", "linux/riscv64/rva22u64"} {
		platform, err := v1.ParsePlatform(text)
		check(t, err)
		listed = append(listed, v1.Descriptor{Platform: platform})
	}
	for arch, want := range map[string]string{"amd64": "linux/amd64", "arm": "linux/arm/v7", "arm64": "linux/arm64/v8", "riscv64": "linux/riscv64/rva22u64"} {
		if got, err := choosePlatform(listed, arch); err != nil || got.Platform.String() != want {
			t.Errorf("%s: got %v, %v; want %s", arch, got.Platform, err, want)
		}
	}
}

func TestPolicies(t *testing.T) {
	s, reg := newStore(t), it.NewRegistry(t)
	ref := reg.Add("app:1", saying("first"))
	wantIs(t, fetchError(s, ref, Pull{Policy: PullNever}), ErrNotFound)
	wantError(t, fetchError(s, ref, Pull{Policy: "sometimes"}), "unknown pull policy")
	if n := len(reg.Requests("")); n != 0 {
		t.Fatalf("%d requests before any pull", n)
	}
	wantFetch(t, s, ref, Pull{Policy: PullIfNotPresent}, "first")
	wantFetch(t, s, ref, Pull{Policy: PullAlways}, "first")
	if n := len(reg.Requests("/blobs/")); n != 2 {
		t.Errorf("%d blob requests, want one each for the configuration and the layer", n)
	}

	reg.Add("app:1", saying("second"))
	before := len(reg.Requests(""))
	wantFetch(t, s, ref, Pull{Policy: PullIfNotPresent}, "first")
	wantFetch(t, s, ref, Pull{Policy: PullNever}, "first")
	if n := len(reg.Requests("")) - before; n != 0 {
		t.Errorf("%d requests for a cached image", n)
	}
	wantFetch(t, s, ref, Pull{Policy: PullAlways}, "second")
	wantFetch(t, sibling(t, s), ref, Pull{Policy: PullNever}, "second")
	if trees := names(t, s.path(treesDir)); len(trees) != 1 {
		t.Errorf("the image that lost its name was kept: %v", trees)
	}
	wantIs(t, fetchError(s, reg.Host+"/app:2", Pull{}), ErrNotFound)
}

func TestLyingRegistry(t *testing.T) {
	image, other := saying(strings.Repeat("a", 5000)), saying(strings.Repeat("b", 5000))
	layer := image.Layers[0]
	flipped := bytes.Clone(layer)
	flipped[len(layer)/2] ^= 1
	layerPath, manifestPath := "/v2/app/blobs/"+it.Digest(layer), "/v2/app/manifests/1"
	for name, c := range map[string]struct {
		path    string
		data    []byte
		refusal string
	}{
		"another layer":         {layerPath, it.Zstd(it.Tar(it.File("f", "x"))), "wrong digest"},
		"a flipped bit":         {layerPath, flipped, "wrong digest"},
		"a short layer":         {layerPath, layer[:len(layer)-9], "wrong digest"},
		"a long layer":          {layerPath, append(bytes.Clone(layer), 0), "longer than"},
		"no layer":              {layerPath, nil, "404"},
		"another configuration": {"/v2/app/blobs/" + it.Digest(image.Config), other.Config, "wrong digest"},
		"another manifest":      {"/v2/app/manifests/" + image.Digest(), other.Manifest, "wrong digest"},
		"a huge manifest":       {manifestPath, make([]byte, 5<<20), "over 4 MiB"},
		"a web page":            {manifestPath, []byte("<html>"), "read the manifest"},
		"not an image":          {manifestPath, []byte(`{"schemaVersion":1}`), "not an OCI or Docker schema 2 image"},
		"a path as a digest":    {manifestPath, []byte(`{"manifests":[{"digest":"sha256:../../x"}]}`), "read the manifest"},
		"a layer with no hash":  {manifestPath, bytes.Replace(image.Manifest, []byte(`"layers":[`), []byte(`"layers":[{},`), 1), "layer"},
	} {
		t.Run(name, func(t *testing.T) {
			s, reg := newStore(t), it.NewRegistry(t)
			ref := reg.Add("app:1", it.Index(image))
			reg.Set(c.path, c.data)
			wantError(t, fetchError(s, ref, Pull{}), c.refusal)
			wantEmpty(t, s)
			wantFetch(t, s, reg.Add("app:1", it.Index(image)), Pull{}, strings.Repeat("a", 5000))
		})
	}
}

func TestCutDownloadIsResumed(t *testing.T) {
	content := it.Noise(1 << 20)
	image := saying(content)
	layer := image.Layers[0]
	for _, ranges := range []bool{true, false} {
		s, reg := newStore(t), it.NewRegistry(t)
		var attempts atomic.Int32
		reg.Intercept(func(w http.ResponseWriter, r *http.Request) bool {
			switch {
			case !it.AsksFor(r, layer):
				return false
			case attempts.Add(1) == 1:
				it.SendPart(w, layer, 300_000)
			case ranges:
				return false
			default:
				it.SendPart(w, layer, len(layer))
			}
			return true
		})
		wantFetch(t, s, reg.Add("app:1", image), Pull{}, content)
		if got := reg.Requests(it.Digest(layer))[1].Header.Get("Range"); got != "bytes=300000-" {
			t.Errorf("resumed with Range %q", got)
		}
	}
}

func TestDownloadThatIsAlwaysCut(t *testing.T) {
	before := goleak.IgnoreCurrent()
	t.Cleanup(func() { goleak.VerifyNone(t, before) })
	s, reg, image := newStore(t), it.NewRegistry(t), it.New(it.Tar(it.File("f", it.Noise(1<<20))), it.Tar(it.File("g", "")))
	reg.Intercept(func(w http.ResponseWriter, r *http.Request) bool {
		if it.AsksFor(r, image.Layers[0]) {
			it.SendPart(w, image.Layers[0], 300_000)
		}
		return it.AsksFor(r, image.Layers[0])
	})
	wantError(t, fetchError(s, reg.Add("app:1", image), Pull{}), "closed the connection early")
	wantEmpty(t, s)
}

func TestRetries(t *testing.T) {
	for _, c := range []struct{ status, failures, wantRequests int }{
		{http.StatusServiceUnavailable, maxRetries, maxRetries + 1},
		{http.StatusTooManyRequests, 1, 2},
		{http.StatusBadGateway, 99, maxRetries + 1},
		{http.StatusForbidden, 99, 1},
	} {
		image := saying("ok")
		for _, step := range []string{"/v2/", "/manifests/1", it.Digest(image.Config), it.Digest(image.Layers[0])} {
			s, reg := newStore(t), it.NewRegistry(t)
			var requests atomic.Int32
			reg.Intercept(func(w http.ResponseWriter, r *http.Request) bool {
				fail := strings.HasSuffix(r.URL.Path, step) && int(requests.Add(1)) <= c.failures
				if fail {
					http.Error(w, `{"errors":[{"code":"X","message":"\u001b[2J"}]}`, c.status)
				}
				return fail
			})
			err := fetchError(s, reg.Add("app:1", image), Pull{})
			if c.failures < c.wantRequests {
				check(t, err)
			} else {
				wantError(t, err, fmt.Sprintf(`%d %s, "\x1b[2J"`, c.status, http.StatusText(c.status)))
			}
			if got := int(requests.Load()); got != c.wantRequests {
				t.Errorf("%d at %s: %d requests, want %d", c.status, step, got, c.wantRequests)
			}
		}
	}
}

func TestStalledRegistryTimesOut(t *testing.T) {
	image := saying(it.Noise(1 << 20))
	for _, step := range []string{"/v2/", "/manifests/1", it.Digest(image.Layers[0])} {
		for _, afterHeaders := range []bool{false, true} {
			if afterHeaders && step == "/v2/" {
				continue // only the headers of that answer count
			}
			s, reg := newStore(t), it.NewRegistry(t)
			s.stallTimeout = 100 * time.Millisecond
			reg.Intercept(func(w http.ResponseWriter, r *http.Request) bool {
				if !strings.HasSuffix(r.URL.Path, step) {
					return false
				}
				if afterHeaders {
					it.SendPart(w, image.Layers[0], 1000)
				}
				<-r.Context().Done()
				return true
			})
			wantIs(t, fetchError(s, reg.Add("app:1", image), Pull{}), errStalled)
			wantEmpty(t, s)
		}
	}
}

// holdBack keeps a blob from being served until release is called.
func holdBack(reg *it.Registry, blob []byte) (release func()) {
	gate := make(chan struct{})
	reg.Intercept(func(_ http.ResponseWriter, r *http.Request) bool {
		if it.AsksFor(r, blob) {
			select {
			case <-gate:
			case <-r.Context().Done():
			}
		}
		return false
	})
	return func() { close(gate) }
}

func waitForWaiters(t *testing.T, s *Store, want int) {
	sandboxtest.WaitFor(t, "callers to wait", func() bool {
		s.flights.mu.Lock()
		defer s.flights.mu.Unlock()
		for _, f := range s.flights.active {
			return f.waiters == want
		}
		return false
	})
}

func TestConcurrentCallersShareOnePull(t *testing.T) {
	s, reg, image := newStore(t), it.NewRegistry(t), saying("shared")
	other, ref, release := sibling(t, s), reg.Add("app:1", image), holdBack(reg, image.Layers[0])

	first, leave := context.WithCancel(t.Context())
	left := make(chan error)
	go func() {
		_, err := s.Get(first, ref, Pull{})
		left <- err
	}()
	waitForWaiters(t, s, 1)
	var callers sync.WaitGroup
	for _, store := range []*Store{s, s, s, other, other} {
		callers.Go(func() {
			if got, err := fetch(store, ref, Pull{}); got != "shared" {
				t.Errorf("got %q, %v", got, err)
			}
		})
	}
	waitForWaiters(t, s, 4)
	waitForWaiters(t, other, 2)
	leave()
	wantIs(t, <-left, context.Canceled)
	release()
	callers.Wait()
	if n := len(reg.Requests(it.Digest(image.Layers[0]))); n != 1 {
		t.Errorf("the layer was asked for %d times", n)
	}
}

func TestLastCallerLeavingEndsThePull(t *testing.T) {
	s, reg, image := newStore(t), it.NewRegistry(t), saying("x")
	ctx, leave := context.WithCancel(t.Context())
	reg.Intercept(func(_ http.ResponseWriter, r *http.Request) bool {
		if it.AsksFor(r, image.Layers[0]) {
			leave()
			<-r.Context().Done()
		}
		return false
	})
	_, err := s.Get(ctx, reg.Add("app:1", image), Pull{})
	wantIs(t, err, context.Canceled)
	wantEmpty(t, s)
}

func TestPlainProgress(t *testing.T) {
	s, ref := newStore(t), it.NewRegistry(t).Add("app:1", saying("x"))
	var out strings.Builder
	wantFetch(t, s, ref, Pull{Progress: &out}, "x")
	if got := out.String(); !strings.HasPrefix(got, "Pulling "+ref) || !strings.Contains(got, "\nUnpacked "+ref) || strings.ContainsAny(got, "\r\x1b") {
		t.Errorf("progress = %q", got)
	}
	out.Reset()
	wantFetch(t, s, ref, Pull{Policy: PullAlways, Progress: &out}, "x")
	if out.Len() > 0 {
		t.Errorf("progress for an image that is up to date = %q", &out)
	}
}

func BenchmarkGetCached(b *testing.B) {
	s, ref := newStore(b), it.NewRegistry(b).Add("app:1", saying("x"))
	get := func() *Image {
		img, err := s.Get(b.Context(), ref, Pull{})
		if err != nil {
			b.Fatal(err)
		}
		return img
	}
	loop := func(b *testing.B) {
		for b.Loop() {
			get().Release()
		}
	}
	held := get()
	b.Run("held", loop)
	held.Release()
	b.Run("idle", loop)
}

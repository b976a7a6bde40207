package faults

import (
	"context"
	"errors"
	"net/http"
	"slices"
	"strings"
	"sync"
	"testing"

	it "github.com/sandboxd/sandboxd/internal/imagefs/imagetest"
)

// stall has a registry send half of what is at a path, and then nothing. The channel closes once it has.
func stall(registry *it.Registry, path string, content []byte) <-chan struct{} {
	stalled := make(chan struct{})
	announce := sync.OnceFunc(func() { close(stalled) })
	misbehave(registry, path, func(w http.ResponseWriter, req *http.Request) {
		it.SendPart(w, content, len(content)/2)
		announce()
		<-req.Context().Done()
	})
	return stalled
}

func misbehave(registry *it.Registry, path string, answer http.HandlerFunc) {
	registry.Intercept(func(w http.ResponseWriter, req *http.Request) bool {
		if req.URL.Path == path {
			answer(w, req)
		}
		return req.URL.Path == path
	})
}

func serving(content []byte) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write(content) }
}

func endless(start []byte) http.HandlerFunc {
	return func(w http.ResponseWriter, _ *http.Request) {
		for _, err := w.Write(start); err == nil; {
			_, err = w.Write(make([]byte, 64<<10))
		}
	}
}

// refused checks that a job does not run, and that the answer has one of these words.
func (r *rig) refused(job request, causes ...string) {
	r.t.Helper()
	got := r.Run("", job)
	named := slices.ContainsFunc(causes, func(cause string) bool { return strings.Contains(got.Message+got.Stderr, cause) })
	if got.Status != http.StatusBadRequest && got.Reason != "install_failed" || !named {
		r.t.Errorf("got %v, want a refusal with one of %q", got, causes)
	}
}

func TestRegistryThatLies(t *testing.T) {
	r, registry := newRig(t, "").start(), it.NewRegistry(t)
	image, job, want := newImage(r.shellLayers(), 1)
	other, _, _ := newImage(r.shellLayers(), 2)
	registry.Add("app:1", image)
	registry.Add("app:2", other)
	job.Image = registry.Host + "/app@" + image.Digest()
	last := len(image.Layers) - 1
	manifest, layer := "/v2/app/manifests/"+image.Digest(), "/v2/app/blobs/"+it.Digest(image.Layers[last])
	for _, lie := range []struct {
		path   string
		answer http.HandlerFunc
	}{
		{manifest, serving(other.Manifest)},
		{manifest, endless(image.Manifest)},
		{"/v2/app/blobs/" + it.Digest(image.Config), serving(other.Config)},
		{layer, serving(other.Layers[last])},
		{layer, endless(image.Layers[last])},
	} {
		misbehave(registry, lie.path, lie.answer)
		r.refused(job, "digest", "bytes", "large", "long")
	}
	misbehave(registry, manifest, func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusTooManyRequests) })
	if got := r.Run("", job); got.Status != http.StatusInternalServerError || !strings.Contains(got.Message, "429") {
		t.Errorf("got %v, want an error that is worth another try", got)
	}
	r.check()
	registry.Intercept(nil)
	must(t, r.prints(t.Context(), "", job, want))
	r.finish()
}

func TestRegistryAndIndexThatStall(t *testing.T) {
	r, registry := newRig(t, ""), it.NewRegistry(t)
	x := r.withIndex()
	image, pull, pulled := newImage(r.shellLayers(), 1)
	pull.Image = registry.Add("app:1", image)
	layer := image.Layers[len(image.Layers)-1]
	path, wheel, install, installed := x.add(1)
	pullStalled, installStalled := stall(registry, "/v2/app/blobs/"+it.Digest(layer), layer), stall(x.Registry, path, wheel)

	t.Log("others are served meanwhile, and both end when their callers leave")
	r.start()
	ctx, leave := context.WithCancel(t.Context())
	done := background(func() error {
		return together(2, func(i int) work {
			return func(ctx context.Context) error { return r.prints(ctx, "", []request{pull, install}[i], "") }
		})(ctx)
	})
	<-pullStalled
	<-installStalled
	must(t, r.answers(ctx, "a", 1))
	leave()
	if err := <-done; !errors.Is(err, errCut) {
		t.Fatal(err)
	}
	r.finish()

	t.Log("callers who stay are told of the time limits")
	r.start("--pull-timeout", "500ms", "--install-timeout", "1500ms")
	if got := r.Run("", pull); got.Status != http.StatusInternalServerError || !strings.Contains(got.Message, "pull_timeout") {
		t.Errorf("got %v, want an error that is worth another try", got)
	}
	r.refused(install, "install_timeout")
	r.finish()

	t.Log("no failure was cached, nor a wheel that is not the one listed")
	r.start()
	_, swapped, _, _ := x.add(2)
	misbehave(x.Registry, path, serving(swapped))
	r.refused(install, "HASHES")
	registry.Intercept(nil)
	x.Intercept(nil)
	must(t, errors.Join(r.prints(t.Context(), "", pull, pulled), r.prints(t.Context(), "", install, installed)))
	r.finish()
}

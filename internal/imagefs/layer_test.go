package imagefs

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	it "github.com/sandboxd/sandboxd/internal/imagefs/imagetest"
)

// writing builds a layer whose file "f" holds content.
func writing(content string) func(context.Context, string) error {
	return func(_ context.Context, dst string) error {
		return errors.Join(os.Mkdir(dst, 0o755), os.WriteFile(filepath.Join(dst, "f"), []byte(content), 0o644))
	}
}

func buildLayer(t *testing.T, s *Store, spec LayerSpec, content string) *Layer {
	t.Helper()
	layer, built, err := s.Layer(t.Context(), spec, writing(content))
	if err != nil || !built {
		t.Fatalf("built = %v, %v", built, err)
	}
	return layer
}

func isCached(s *Store, spec LayerSpec) bool {
	layer, ok := s.CachedLayer(spec)
	if ok {
		layer.Release()
	}
	return ok
}

func TestLayerIsBuiltOnce(t *testing.T) {
	s, spec := newStore(t), LayerSpec{Key: "aa"}
	other, gate := sibling(t, s), make(chan struct{})
	var builds atomic.Int32
	build := func(ctx context.Context, dst string) error {
		builds.Add(1)
		<-gate
		return errors.Join(ctx.Err(), writing("x")(ctx, dst))
	}
	first, leave := context.WithCancel(t.Context())
	left := make(chan error)
	go func() {
		_, _, err := s.Layer(first, spec, build)
		left <- err
	}()
	waitForWaiters(t, s, 1)
	var callers sync.WaitGroup
	for _, store := range []*Store{s, s, other, other} {
		callers.Go(func() {
			layer, _, err := store.Layer(t.Context(), spec, build)
			if err != nil {
				t.Error(err)
				return
			}
			defer layer.Release()
			wantTree(t, layer.Root, "f=x")
		})
	}
	waitForWaiters(t, s, 3)
	waitForWaiters(t, other, 2)
	leave()
	wantIs(t, <-left, context.Canceled)
	close(gate)
	callers.Wait()
	layer, built, err := s.Layer(t.Context(), spec, build)
	check(t, err)
	layer.Release()
	if built || builds.Load() != 1 {
		t.Errorf("built again = %v, builds = %d", built, builds.Load())
	}
}

func TestFailedBuildPublishesNothing(t *testing.T) {
	s, spec, gate := newStore(t), LayerSpec{Key: "aa"}, make(chan struct{})
	failure, results := errors.New("the installer's log"), make(chan error)
	for range 3 {
		go func() {
			_, _, err := s.Layer(t.Context(), spec, func(ctx context.Context, dst string) error {
				<-gate
				return errors.Join(writing("half")(ctx, dst), failure)
			})
			results <- err
		}()
	}
	waitForWaiters(t, s, 3)
	close(gate)
	for range 3 {
		wantIs(t, <-results, failure)
	}
	wantEmpty(t, s)
	buildLayer(t, s, spec, "whole").Release()
}

func TestSparseLayerIsRefused(t *testing.T) {
	s := newStore(t)
	_, _, err := s.Layer(t.Context(), LayerSpec{Key: "aa"}, func(ctx context.Context, dst string) error {
		return errors.Join(writing("")(ctx, dst), os.Truncate(filepath.Join(dst, "f"), 1<<40))
	})
	wantIs(t, err, ErrTooLarge)
	wantEmpty(t, s)
}

func TestExpiry(t *testing.T) {
	s, spec := newStore(t), LayerSpec{Key: "aa", TTL: time.Nanosecond}
	old := buildLayer(t, sibling(t, s), spec, "old")
	if isCached(s, spec) {
		t.Error("an expired layer is served")
	}
	spec.TTL = time.Hour
	if !isCached(s, spec) {
		t.Error("a layer within its time is not served")
	}
	spec.TTL = time.Nanosecond
	fresh := buildLayer(t, s, spec, "new")
	if fresh.ID == old.ID {
		t.Error("two builds have one id")
	}
	wantTree(t, old.Root, "f=old")
	old.Release()
	fresh.Release()
	last := buildLayer(t, s, LayerSpec{Key: "bb"}, "")
	defer last.Release()
	if trees := names(t, s.path(treesDir)); !slices.Equal(trees, []string{last.ID}) || len(names(t, s.path(namesDir))) != 1 {
		t.Errorf("expired layers stay: %v", trees)
	}
}

func TestCapEvictsTheLeastRecentlyUsed(t *testing.T) {
	s, reg := newStore(t, func(o *Options) { o.LayerCacheBytes = 3500 << 10 }), it.NewRegistry(t)
	megabyte := it.Noise(1 << 20)
	operators, callers := reg.Add("operator:1", saying(megabyte)), reg.Add("caller:1", saying(megabyte+"."))
	wantFetch(t, s, operators, Pull{}, megabyte)
	held := buildLayer(t, sibling(t, s), LayerSpec{Key: "held"}, megabyte)
	defer held.Release()
	buildLayer(t, s, LayerSpec{Key: "used"}, megabyte).Release()
	wantFetch(t, s, callers, Pull{Anonymous: true}, megabyte+".")
	isCached(s, LayerSpec{Key: "used"})

	buildLayer(t, s, LayerSpec{Key: "new"}, megabyte).Release()
	wantIs(t, fetchError(s, callers, Pull{Anonymous: true, Policy: PullNever}), ErrNotFound)
	if !isCached(s, LayerSpec{Key: "used"}) {
		t.Error("a layer went although the rest fitted")
	}
	buildLayer(t, s, LayerSpec{Key: "newest"}, megabyte).Release()
	for key, want := range map[string]bool{"held": true, "used": true, "new": false, "newest": true} {
		if isCached(s, LayerSpec{Key: key}) != want {
			t.Errorf("%s cached = %v", key, !want)
		}
	}
	wantFetch(t, s, operators, Pull{Policy: PullNever}, megabyte)
}

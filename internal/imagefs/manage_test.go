package imagefs

import (
	"errors"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	it "github.com/sandboxd/sandboxd/internal/imagefs/imagetest"
)

func wantRemoved(t *testing.T, want ...string) func([]Entry, error) {
	return func(removed []Entry, err error) {
		t.Helper()
		check(t, err)
		var got []string
		for _, e := range removed {
			got = append(got, e.ID)
		}
		slices.Sort(got)
		if slices.Sort(want); !slices.Equal(got, want) {
			t.Errorf("removed %v, want %v", got, want)
		}
	}
}

func TestListAndRemove(t *testing.T) {
	s, reg, image := newStore(t), it.NewRegistry(t), saying(it.Noise(1<<20))
	refs, start := []string{reg.Add("app:1", image), reg.Add("app:2", image)}, time.Now()
	check(t, errors.Join(fetchError(s, refs[0], Pull{}), fetchError(s, refs[1], Pull{})))
	layer := buildLayer(t, s, LayerSpec{Key: "aa", Image: image.Digest(), Description: "pip: rich", TTL: time.Hour}, "x")

	list, err := sibling(t, s).List()
	check(t, err)
	if e := list[0]; len(list) != 2 || e.ID != image.Digest() || !slices.Equal(e.Names, refs) || e.Size != 1<<20 || e.InUse || e.LastUsed.Before(start.Add(-time.Second)) {
		t.Fatalf("list = %+v", list)
	}
	if e := list[1]; e.Kind != KindLayer || e.ID != layer.ID || e.Description != "pip: rich" || !e.InUse || !e.Expires.After(start) {
		t.Errorf("layer = %+v", e)
	}
	_, err = s.Remove(list[1].ShortID())
	wantIs(t, err, ErrInUse)
	layer.Release()

	for _, target := range []string{"", "app", list[0].ShortID()[:3], "../trees"} {
		_, err = s.Remove(target)
		wantIs(t, err, ErrNotFound)
	}
	wantRemoved(t)(s.Remove(refs[0]))
	wantIs(t, fetchError(s, refs[0], Pull{Policy: PullNever}), ErrNotFound)
	wantRemoved(t, image.Digest(), layer.ID)(s.Remove(refs[1]))
	wantEmpty(t, s)

	check(t, fetchError(s, refs[0], Pull{}))
	wantRemoved(t, image.Digest())(s.Remove(image.Digest()))
	wantEmpty(t, s)
}

func TestPrune(t *testing.T) {
	s, reg := newStore(t), it.NewRegistry(t)
	kept, own, callers := reg.Add("kept:1", saying("kept")), reg.Add("own:1", saying("own")), reg.Add("caller:1", saying("caller"))
	check(t, errors.Join(fetchError(s, kept, Pull{}), fetchError(s, callers, Pull{Anonymous: true})))
	layer := buildLayer(t, s, LayerSpec{Key: "aa"}, "x")
	layer.Release()
	img, err := sibling(t, s).Get(t.Context(), own, Pull{})
	check(t, err)
	img.Hold()
	img.Release()

	wantRemoved(t)(s.Prune(Prune{All: true, UnusedFor: time.Hour}))
	wantRemoved(t, layer.ID, saying("caller").Digest())(s.Prune(Prune{}))
	wantRemoved(t)(s.Prune(Prune{All: true, Keep: []string{kept}}))
	wantTree(t, img.Root, "f=own")
	img.Release()
	wantRemoved(t, img.Digest, saying("kept").Digest())(s.Prune(Prune{All: true}))
	wantEmpty(t, s)
}

func TestPruneNeverTakesAHeldImage(t *testing.T) {
	s, ref := newStore(t), it.NewRegistry(t).Add("app:1", saying("x"))
	var getters sync.WaitGroup
	for _, store := range []*Store{s, s, sibling(t, s)} {
		getters.Go(func() {
			for range 100 {
				if got, err := fetch(store, ref, Pull{}); got != "x" {
					t.Errorf("got %q, %v", got, err)
				}
				time.Sleep(200 * time.Microsecond)
			}
		})
	}
	done := make(chan struct{})
	go func() { getters.Wait(); close(done) }()
	for pruner := sibling(t, s); ; {
		if _, err := pruner.Prune(Prune{All: true}); err != nil {
			t.Error(err)
		}
		select {
		case <-done:
			return
		default:
		}
	}
}

func TestOpenClearsOnlyAbandonedWork(t *testing.T) {
	s := newStore(t)
	live, err := s.scratch()
	check(t, err)
	defer live.discard()
	check(t, os.MkdirAll(s.path(stagingDir, "abandoned", "tree"), 0o700))
	_, err = Open(s.opts)
	check(t, err)
	if left := names(t, s.path(stagingDir)); !slices.Equal(left, []string{filepath.Base(live.dir)}) {
		t.Errorf("staging holds %v", left)
	}
}

func TestTreesAreCheckedAfterARestart(t *testing.T) {
	for name, damage := range map[string]func(root string) error{
		"nothing":        nil,
		"an empty file":  func(root string) error { return os.Truncate(root+"/f", 0) },
		"a zeroed file":  func(root string) error { return os.WriteFile(root+"/f", make([]byte, 4), 0) },
		"a missing file": func(root string) error { return os.Remove(root + "/f") },
		"no files":       os.RemoveAll,
		"empty metadata": func(root string) error { return os.Truncate(root+"/../"+metaFile, 0) },
	} {
		t.Run(name, func(t *testing.T) {
			s, spec := newStore(t), LayerSpec{Key: "aa"}
			image := it.New(it.Tar(it.File("f", "data"), it.Link("l", "f"), it.File("gone", "1")), it.Tar(it.File(".wh.gone", "")))
			ref := it.NewRegistry(t).Add("app:1", image)
			img, err := s.Get(t.Context(), ref, Pull{})
			check(t, err)
			layer := buildLayer(t, s, spec, "data")
			img.Release()
			layer.Release()
			if damage != nil {
				check(t, errors.Join(damage(img.Root), damage(layer.Root)))
			}

			s.bootID = func() ([]byte, error) { return []byte("the next boot"), nil }
			if err := fetchError(s, ref, Pull{Policy: PullNever}); damage == nil {
				check(t, err)
			} else {
				wantIs(t, err, ErrNotFound)
			}
			if got := isCached(s, spec); got != (damage == nil) {
				t.Errorf("layer served = %v", got)
			}
			wantFetch(t, s, ref, Pull{}, "data")
		})
	}
}

package imagefs

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"github.com/docker/go-units"
	"golang.org/x/sys/unix"

	"github.com/sandboxd/sandboxd/internal/fstree"
)

// Each layer passes through three goroutines: one downloads and hashes, one decompresses, and one,
// shared by all layers, makes the files. These bound what waits in between, and so a pull's memory.
const (
	layersAtOnce    = 3
	downloadAhead   = 16 << 20
	decompressAhead = 16 << 20
)

// unpack makes an image's tree in work, publishes it and holds it.
func (s *Store) unpack(ctx context.Context, work *staging, r recipe, bar *progress) (t *tree, err error) {
	total, err := s.storedSize(r)
	if err != nil {
		return nil, err
	}
	bar.start(total)
	defer func() {
		bar.finish(err)
		if errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) {
			err = fmt.Errorf("%w: %w", ErrNoSpace, err)
		}
		// Leaves work ready for the next mirror or image.
		err = errors.Join(err, ignoreMissing(fstree.RemoveAll(work.path(pendingDir))))
	}()
	root, err := work.newRoot()
	if err != nil {
		return nil, err
	}
	a, err := newApplier(root, s.opts.IDs, s.newBudget(root))
	if err != nil {
		return nil, err
	}
	defer a.close()
	if err := s.applyLayers(ctx, a, r.layers, bar); err != nil {
		return nil, err
	}
	m := meta{Kind: KindImage, Created: time.Now(), Env: r.config.Config.Env, User: r.config.Config.User}
	if m.Seal, m.Size, err = a.finish(); err != nil {
		return nil, err
	}
	return s.publish(work, r.id, m)
}

// storedSize adds up the layers, and refuses what is too large before any of it is fetched.
func (s *Store) storedSize(r recipe) (int64, error) {
	if len(r.layers) > maxLayers {
		return 0, fmt.Errorf("%w: %d layers, and the limit is %d", ErrTooLarge, len(r.layers), maxLayers)
	}
	var total int64
	for _, layer := range r.layers {
		if layer.size < 0 || layer.size > s.opts.MaxImageBytes-total {
			return 0, overMaxBytes(s.opts.MaxImageBytes)
		}
		total += layer.size
	}
	return total, nil
}

func overMaxBytes(most int64) error {
	return fmt.Errorf("%w: over max_image_bytes (%s)", ErrTooLarge, units.BytesSize(float64(most)))
}

// layerFeed turns layers into tar streams in the background.
type layerFeed struct {
	workers  sync.WaitGroup
	bar      *progress
	tarBytes atomic.Int64
	maxBytes int64
}

func (s *Store) applyLayers(ctx context.Context, a *applier, layers []layerBlob, bar *progress) error {
	feed := &layerFeed{bar: bar, maxBytes: s.opts.MaxImageBytes}
	defer feed.workers.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	var tars []*pipe
	for i, layer := range layers {
		for len(tars) < min(i+layersAtOnce, len(layers)) {
			tars = append(tars, feed.start(ctx, layers[len(tars)]))
		}
		err := a.apply(ctx, tars[i])
		if err == nil || errors.Is(err, errBadTar) {
			// The verdict on the digest comes after the archive's end, and explains a garbled one.
			_, verdict := io.Copy(io.Discard, tars[i])
			err = cmp.Or(verdict, err)
		}
		if err != nil {
			return fmt.Errorf("layer %.19s: %w", layer.digest, err)
		}
	}
	return nil
}

func (f *layerFeed) start(ctx context.Context, layer layerBlob) *pipe {
	stored, tar := newPipe(downloadAhead), newPipe(decompressAhead)
	f.workers.Go(func() { stored.end(download(ctx, layer, stored)) })
	f.workers.Go(func() {
		err := f.inflate(ctx, layer, stored, tar)
		if !errors.Is(err, ErrTooLarge) {
			_, verdict := io.Copy(io.Discard, stored)
			err = cmp.Or(verdict, err)
		}
		tar.end(err)
	})
	return tar
}

func download(ctx context.Context, layer layerBlob, to *pipe) error {
	blob, err := layer.open(ctx)
	if err != nil {
		return err
	}
	defer func() { _ = blob.Close() }()
	r := limit(blob, layer.size, fmt.Errorf("longer than the %d bytes that the manifest gives", layer.size))
	if !layer.digestOfTar {
		r = verify(r, layer.digest)
	}
	return to.fill(ctx, r)
}

func (f *layerFeed) inflate(ctx context.Context, layer layerBlob, from io.Reader, to *pipe) error {
	tar, err := decompress(io.TeeReader(from, f.bar))
	if err != nil {
		return err
	}
	defer func() { _ = tar.Close() }()
	// The applier counts files; this also counts padding and whatever else it skips.
	r := limitShared(tar, &f.tarBytes, f.maxBytes, overMaxBytes(f.maxBytes))
	if layer.digestOfTar {
		r = verify(r, layer.digest)
	}
	return to.fill(ctx, r)
}

package imagefs

import (
	"context"
	"crypto/rand"
	"encoding/hex"
	"errors"
	"fmt"
	"io/fs"
	"time"

	"github.com/sandboxd/sandboxd/internal/fstree"
)

// LayerSpec names a derived layer.
type LayerSpec struct {
	// Key is a hash of all that goes into the layer.
	Key string
	// Image is the digest of the image that the layer lies on. Removing that removes the layer.
	Image string
	// Description is shown in listings.
	Description string
	// TTL is how long a build is served. Zero means for ever.
	TTL time.Duration
}

// Layer is a derived layer, held until Release.
type Layer struct {
	*tree
	// ID differs for each build, also of one spec.
	ID   string
	Root string
}

func (spec LayerSpec) label() label { return label{layerScope, spec.Image + "/" + spec.Key} }

// CachedLayer returns the layer if it is built and has not expired.
func (s *Store) CachedLayer(spec LayerSpec) (*Layer, bool) {
	t, err := s.freshLayer(spec)
	if err != nil {
		return nil, false
	}
	return &Layer{t, t.id, t.root}, true
}

func (s *Store) freshLayer(spec LayerSpec) (*tree, error) {
	t, err := s.lookup(spec.label())
	if err == nil && spec.TTL > 0 && time.Since(t.Created) >= spec.TTL {
		t.Release()
		return nil, fs.ErrNotExist
	}
	return t, err
}

// Layer returns the layer, and whether the caller had to wait for this process to build it. To build
// it, one caller's build renames a finished tree to dst. That runs on a goroutine of its own for as
// long as any caller waits, and its error reaches all of them.
func (s *Store) Layer(ctx context.Context, spec LayerSpec, build func(ctx context.Context, dst string) error) (layer *Layer, built bool, err error) {
	cached := func() (*tree, error) { return s.freshLayer(spec) }
	t, err := cached()
	if errors.Is(err, fs.ErrNotExist) {
		t, built, err = s.obtain(ctx, spec.label(), cached, func(ctx context.Context, work *staging) (*tree, error) {
			dst, err := work.newRoot()
			if err != nil {
				return nil, err
			}
			if err := build(ctx, dst); err != nil {
				return nil, err
			}
			return s.publishLayer(work, dst, spec)
		})
	}
	if err != nil {
		return nil, false, err
	}
	return &Layer{t, t.id, t.root}, built, nil
}

func (s *Store) publishLayer(work *staging, root string, spec LayerSpec) (*tree, error) {
	m := meta{Kind: KindLayer, Created: time.Now(), Image: spec.Image, Description: spec.Description}
	if spec.TTL > 0 {
		m.Expires = m.Created.Add(spec.TTL)
	}
	var err error
	if m.Seal, err = sealTree(root, s.opts.MaxImageBytes); err == nil {
		m.Size, err = fstree.Usage(root)
	}
	if err != nil {
		return nil, fmt.Errorf("store the layer: %w", err)
	}
	return s.publish(work, newID(), m)
}

func newID() string {
	var id [16]byte
	_, _ = rand.Read(id[:]) // documented never to fail
	return hex.EncodeToString(id[:])
}

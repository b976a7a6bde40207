package imagefs

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
)

// The pull policies.
const (
	PullIfNotPresent = "if-not-present"
	PullAlways       = "always"
	PullNever        = "never"
)

// Pull says how Get may reach an image.
type Pull struct {
	// Policy is one of the pull policies. Empty means PullIfNotPresent.
	Policy string
	// Dial makes every connection, to token servers and redirects too, except to the registry's own
	// mirrors. Nil means plain connections, through the proxy that the environment names.
	Dial func(ctx context.Context, network, addr string) (net.Conn, error)
	// Anonymous sends no credentials, and sees no image that was not pulled in the same way.
	Anonymous bool
	// Progress gets a bar if it is a terminal, else plain lines. It may be nil.
	Progress io.Writer
}

// Image is an unpacked image, held until Release.
type Image struct {
	*tree
	// Digest is that of the manifest for this machine's architecture.
	Digest string
	// Root is the directory with all layers applied.
	Root string
	// Env is shared between holders, and must not be changed.
	Env  []string
	User string
}

const digestPrefix = "sha256:"

// Get returns an image from the cache or its registry. Concurrent callers share one pull.
func (s *Store) Get(ctx context.Context, ref string, pull Pull) (*Image, error) {
	r, err := parseReference(ref)
	if err != nil {
		return nil, err
	}
	t, err := s.get(ctx, r, pull)
	if err != nil {
		return nil, fmt.Errorf("pull %s: %w", r, err)
	}
	// The capacity is cut so that one holder's append cannot reach another's.
	return &Image{t, digestPrefix + t.id, t.root, t.Env[:len(t.Env):len(t.Env)], t.User}, nil
}

func (s *Store) get(ctx context.Context, r reference, pull Pull) (*tree, error) {
	l := label{operatorScope, r.String()}
	if pull.Anonymous {
		l.scope = callerScope
	}
	switch pull.Policy {
	case "", PullIfNotPresent, PullAlways, PullNever:
	default:
		return nil, fmt.Errorf("unknown pull policy %q", pull.Policy)
	}
	// What a digest names cannot have changed.
	refresh := pull.Policy == PullAlways && !r.pinned()
	cached := func() (*tree, error) {
		if refresh {
			return nil, fs.ErrNotExist
		}
		return s.lookup(l)
	}
	if t, err := cached(); !errors.Is(err, fs.ErrNotExist) {
		return t, err
	}
	if pull.Policy == PullNever {
		return nil, notCached(pull)
	}
	t, _, err := s.obtain(ctx, l, cached, func(ctx context.Context, work *staging) (*tree, error) {
		return s.pull(ctx, work, r, l, pull)
	})
	return t, err
}

func notCached(pull Pull) error {
	fix := `add it with "sandboxd image pull --pull-policy always" or "sandboxd image load"`
	if pull.Anonymous {
		fix = "a caller can use the operator's images only if allowed_images lists them"
	}
	return fmt.Errorf("%w in the cache, and pull_policy is never (%s)", ErrNotFound, fix)
}

// obtain gives l a tree, once for all callers in all processes: whoever has the turn looks in the
// cache again, and only then creates it.
func (s *Store) obtain(ctx context.Context, l label, cached func() (*tree, error),
	create func(context.Context, *staging) (*tree, error),
) (t *tree, made bool, err error) {
	return s.flights.do(ctx, l, func(ctx context.Context) (*tree, bool, error) {
		if err := s.working.Acquire(ctx, 1); err != nil {
			return nil, false, err
		}
		defer s.working.Release(1)
		s.sweep()
		work, err := s.claim(ctx, l.file())
		if err != nil {
			return nil, false, err
		}
		defer work.discard()
		if t, err := cached(); !errors.Is(err, fs.ErrNotExist) {
			return t, false, err
		}
		t, err := create(ctx, work)
		if err != nil {
			s.Trim() // in case it was for want of space
			return nil, false, err
		}
		if before, err := s.readBinding(l.file()); err == nil && before.id == t.id {
			return t, true, nil
		}
		if err := s.bind(l, t, work); err != nil {
			t.Release()
			return nil, false, err
		}
		s.Trim()
		return t, true, nil
	})
}

// pull tries the registry's mirrors in order, and then the registry.
func (s *Store) pull(ctx context.Context, work *staging, r reference, l label, pull Pull) (*tree, error) {
	var mirrorFaults string
	for _, mirror := range s.mirrors[r.registry] {
		t, err := s.pullFrom(ctx, work, mirror, r, l, pull)
		if err == nil || ctx.Err() != nil || errors.Is(err, ErrTooLarge) || errors.Is(err, ErrNoSpace) {
			return t, err
		}
		mirrorFaults += fmt.Sprintf("; mirror %s: %v", mirror.host, err)
	}
	t, err := s.pullFrom(ctx, work, endpoint{host: r.registry}, r, l, pull)
	if err != nil {
		return nil, fmt.Errorf("%w%s", err, mirrorFaults)
	}
	return t, nil
}

func (s *Store) pullFrom(ctx context.Context, work *staging, from endpoint, r reference, l label, pull Pull) (*tree, error) {
	wire := newWire(from, pull, s.stallTimeout)
	defer wire.close()
	reg, err := s.connect(ctx, wire, from, r, pull.Anonymous)
	if err != nil {
		return nil, err
	}
	top, err := reg.manifest(ctx, r.version[1:])
	if err != nil {
		return nil, err
	}
	manifest, err := forThisMachine(ctx, reg, top)
	if err != nil {
		return nil, err
	}
	// Serving a manifest does not prove that one has its layers, so a caller gets a tree that is
	// here under another name only after downloading all of it too.
	id := treeID(manifest)
	if known, _ := s.readBinding(l.file()); !pull.Anonymous || known.id == id {
		if t, err := s.hold(id); !errors.Is(err, fs.ErrNotExist) {
			return t, err
		}
	}
	recipe, err := readRecipe(ctx, reg, manifest)
	if err != nil {
		return nil, err
	}
	return s.unpack(ctx, work, recipe, newProgress(pull.Progress, "Pulling", r.String()))
}

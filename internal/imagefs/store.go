// Package imagefs keeps the read-only trees that sandboxes run on: OCI images, flattened, and the
// layers derived from them. Any number of processes can share one store.
//
// A tree becomes visible whole and verified or not at all, and stays while anyone holds it. Its
// contents are still a stranger's: resolve paths beneath Root, and never follow them on the host.
//
// The store's directory holds:
//
//	trees/ID/root       the files
//	trees/ID/meta.json  what they are
//	names/KIND-HASH     a symbolic link whose text is "ID NAME"
//	staging/NAME        work in progress, locked by the process that does it
package imagefs

import (
	"cmp"
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/sandboxd/sandboxd/internal/userns"
)

var (
	// ErrBadReference means that a text is not an image reference.
	ErrBadReference = errors.New("bad image reference")
	// ErrNotFound means that there is no such image, or none that the asker may have.
	ErrNotFound = errors.New("image not found")
	// ErrInUse means that a process holds the image or layer.
	ErrInUse = errors.New("in use")
	// ErrTooLarge means that an image or layer is past a limit.
	ErrTooLarge = errors.New("too large")
	// ErrUnavailable means that the registry kept failing in a way that may pass.
	ErrUnavailable = errors.New("the registry is unavailable")
	// ErrNoSpace means that the disk is down to its reserve.
	ErrNoSpace = errors.New("not enough disk space")
)

// Options says where a store lives and what it may take.
type Options struct {
	Dir string
	// IDs gives unpacked files their owners.
	IDs userns.IDs
	// Mirrors maps a registry to those tried before it, each as [http://]host[:port][/prefix].
	Mirrors map[string][]string
	// MaxImageBytes bounds one image or layer, unpacked.
	MaxImageBytes int64
	// LayerCacheBytes bounds derived layers and callers' images together.
	LayerCacheBytes int64
	// Reserve is the free space that unpacking leaves on the disk.
	Reserve int64
	// MaxWork bounds the pulls and builds that this process does at once. Zero is no bound.
	MaxWork int
	// Crowded, if set, is asked to release what it can when held trees keep the cache over LayerCacheBytes.
	Crowded func()
}

// Store is a cache of images and derived layers. It is safe for concurrent use.
type Store struct {
	opts    Options
	mirrors map[string][]endpoint
	flights flights
	working *semaphore.Weighted

	stallTimeout time.Duration // how long a registry may say nothing
	retryDelay   time.Duration // before the first retry; it doubles
	maxFiles     int
	bootID       func() ([]byte, error)

	mu   sync.Mutex
	held map[string]*tree
}

// Open makes the store's directory if need be, and clears what killed processes left in it.
func Open(opts Options) (*Store, error) {
	if opts.MaxImageBytes <= 0 || opts.LayerCacheBytes <= 0 {
		return nil, errors.New("max_image_bytes and layer_cache_bytes must be above zero")
	}
	mirrors, err := parseMirrors(opts.Mirrors)
	if err != nil {
		return nil, err
	}
	s := &Store{
		opts:         opts,
		mirrors:      mirrors,
		flights:      flights{active: map[label]*flight{}},
		working:      semaphore.NewWeighted(int64(cmp.Or(opts.MaxWork, math.MaxInt))),
		stallTimeout: 30 * time.Second,
		retryDelay:   250 * time.Millisecond,
		maxFiles:     1_000_000,
		bootID:       sync.OnceValues(readBootID),
		held:         map[string]*tree{},
	}
	for _, dir := range []string{treesDir, namesDir, stagingDir} {
		if err := os.MkdirAll(s.path(dir), 0o700); err != nil {
			return nil, fmt.Errorf("open the image store: %w", err)
		}
	}
	s.sweep()
	return s, nil
}

const (
	treesDir   = "trees"
	namesDir   = "names"
	stagingDir = "staging"
	rootDir    = "root"
	metaFile   = "meta.json"
)

func (s *Store) path(elem ...string) string {
	return filepath.Join(s.opts.Dir, filepath.Join(elem...))
}

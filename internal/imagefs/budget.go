package imagefs

import (
	"fmt"

	"github.com/docker/go-units"
	"golang.org/x/sys/unix"
)

const (
	blockSize = 4096
	// freeSpaceInterval is how much may be written between two looks at the disk.
	freeSpaceInterval = 4 << 20
)

// budget bounds what one image may write. Deleted files are not refunded, so it bounds the work too.
type budget struct {
	dir               string
	maxBytes, reserve int64
	maxFiles, files   int
	bytes, knownToFit int64
}

func (s *Store) newBudget(dir string) *budget {
	return &budget{dir: dir, maxBytes: s.opts.MaxImageBytes, reserve: s.opts.Reserve, maxFiles: s.maxFiles}
}

// onDisk is what a file of that size takes; an empty one still has an inode and a name.
func onDisk(size int64) int64 {
	return max(1, (size+blockSize-1)/blockSize) * blockSize
}

// admit counts one more file before any of it is written.
func (b *budget) admit(size int64) error {
	if b.files++; b.files > b.maxFiles {
		return fmt.Errorf("%w: more than %d files", ErrTooLarge, b.maxFiles)
	}
	if size > b.maxBytes-b.bytes {
		return overMaxBytes(b.maxBytes)
	}
	b.bytes += onDisk(size)
	return b.keepReserve(blockSize)
}

// keepReserve is called before n bytes are written. Others fill the disk too, so it looks often.
func (b *budget) keepReserve(n int64) error {
	if b.knownToFit < n {
		var disk unix.Statfs_t
		if err := unix.Statfs(b.dir, &disk); err != nil {
			return fmt.Errorf("measure the free space: %w", err)
		}
		free := int64(disk.Bavail) * int64(disk.Bsize)
		if b.knownToFit = min(free-b.reserve, freeSpaceInterval); b.knownToFit < n {
			return fmt.Errorf(`%w: %s is free, and disk_reserve keeps %s (try "sandboxd image prune")`,
				ErrNoSpace, units.BytesSize(float64(free)), units.BytesSize(float64(b.reserve)))
		}
	}
	b.knownToFit -= n
	return nil
}

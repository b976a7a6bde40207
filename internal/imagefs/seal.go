package imagefs

import (
	"bytes"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"github.com/sandboxd/sandboxd/internal/fstree"
)

// seal sums up a tree's regular files, in any order.
//
// Trees are published without waiting for the disk, which can take longer than the pull. Only a
// restart of the machine can lose what was not yet written, so the first use in a later boot
// compares the tree with its seal, and discards it if they differ. It guards against accidents only.
type seal struct {
	Files int64  `json:"files"`
	Bytes int64  `json:"bytes"`
	CRCs  uint64 `json:"crcs"`
}

// intactFile marks a tree that has been found whole in a later boot, and so is on the disk.
const intactFile = "intact"

func (s *seal) add(size int64, crc uint32) {
	s.Files++
	s.Bytes += size
	s.CRCs += uint64(crc)
}

func castagnoli() *crc32.Table { return crc32.MakeTable(crc32.Castagnoli) }

func readBootID() ([]byte, error) {
	id, err := os.ReadFile("/proc/sys/kernel/random/boot_id")
	return bytes.TrimSpace(id), err
}

// checkSurvived returns errDamaged if a restart has cost the tree some of its data.
func (s *Store) checkSurvived(id string, m meta) error {
	boot, err := s.bootID()
	if err != nil || string(boot) == m.Boot {
		return err
	}
	marker := s.path(treesDir, id, intactFile)
	if _, err := os.Lstat(marker); err == nil {
		return nil
	}
	found, err := sealTree(s.path(treesDir, id, rootDir), m.Seal.Bytes)
	if err != nil && !errors.Is(err, ErrTooLarge) && !errors.Is(err, unix.ENOENT) {
		return fmt.Errorf("check the cached tree %s: %w", id, err)
	}
	if err != nil || found != m.Seal {
		return errDamaged
	}
	// Without the marker, on a full disk, it is only checked again.
	_ = os.WriteFile(marker, nil, 0o600)
	return nil
}

// sealTree reads a tree, but no more than maxBytes: sparse files cost their maker nothing.
func sealTree(root string, maxBytes int64) (sum seal, err error) {
	buf := make([]byte, chunkSize)
	linked := map[uint64]uint32{}
	left := maxBytes
	err = fstree.Walk(unix.AT_FDCWD, root, fstree.Visitor{Visit: func(n *fstree.Node) (err error) {
		if !n.IsRegular() {
			return nil
		}
		crc, known := linked[n.Stat.Ino]
		if !known && n.Stat.Size > 0 {
			if left -= n.Stat.Size; left < 0 {
				return overMaxBytes(maxBytes)
			}
			crc, err = checksum(n.Dir, n.Name, buf)
		}
		if n.Stat.Nlink > 1 {
			linked[n.Stat.Ino] = crc
		}
		sum.add(n.Stat.Size, crc)
		return err
	}})
	return sum, err
}

func checksum(dir int, name string, buf []byte) (uint32, error) {
	fd, err := unix.Openat(dir, name, unix.O_RDONLY|unix.O_NOFOLLOW|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return 0, &os.PathError{Op: "open", Path: name, Err: err}
	}
	file := os.NewFile(uintptr(fd), name)
	hash := crc32.New(castagnoli())
	// Wrapped to hide the file's WriteTo, which would allocate a buffer of its own.
	_, err = io.CopyBuffer(hash, readerFunc(file.Read), buf)
	return hash.Sum32(), errors.Join(err, file.Close())
}

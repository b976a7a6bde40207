package fstree

import (
	"io/fs"

	"golang.org/x/sys/unix"
)

// InodeCharge is what an inode costs beside its blocks, so that empty files are not free.
const InodeCharge = 1024

// Charge is what one inode counts for.
func Charge(stat *unix.Stat_t) int64 { return stat.Blocks*512 + InodeCharge }

// Usage is the disk space that the directory path and all below it take. Hard links count once.
func Usage(path string) (bytes int64, err error) {
	var root unix.Stat_t
	if err := unix.Lstat(path, &root); err != nil {
		return 0, &fs.PathError{Op: "stat", Path: path, Err: err}
	}
	bytes = Charge(&root)
	linked := map[uint64]bool{}
	err = Walk(unix.AT_FDCWD, path, Visitor{Visit: func(n *Node) error {
		if n.Stat.Nlink > 1 && !n.IsDir() {
			if linked[n.Stat.Ino] {
				return nil
			}
			linked[n.Stat.Ino] = true
		}
		bytes += Charge(&n.Stat)
		return nil
	}})
	return bytes, err
}

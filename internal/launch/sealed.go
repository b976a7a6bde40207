package launch

import (
	"os"
	"unsafe"

	"github.com/opencontainers/runc/libcontainer/exeseal"
	"golang.org/x/sys/unix"
)

// sealedCopy returns an unchangeable copy of the binary, where that is better than the overlay
// which libcontainer would mount for each sandbox, or where a sandbox's users could not run the original.
func sealedCopy(opts Options) (*os.File, error) {
	self, err := os.Open("/proc/self/exe")
	if err != nil {
		return nil, err
	}
	defer self.Close()
	info, err := self.Stat()
	if err != nil || !opts.LongLived && info.Mode()&0o005 == 0o005 {
		return nil, err
	}
	sealed, err := exeseal.CloneBinary(self, info.Size(), "sandboxd", os.TempDir())
	if err == nil && opts.LongLived {
		useHugePages(sealed, int(info.Size()))
	}
	return sealed, err
}

// useHugePages spares each sandbox most of the work of mapping the binary, which it does twice.
// It is advice, which Linux takes from 6.1.
func useHugePages(file *os.File, size int) {
	const huge = 2 << 20
	room, err := unix.Mmap(-1, 0, size+huge, unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return
	}
	defer unix.Munmap(room) //nolint:errcheck // it was just mapped
	aligned := room[-uintptr(unsafe.Pointer(&room[0]))%huge:][:size]
	if _, err := unix.MmapPtr(int(file.Fd()), 0, unsafe.Pointer(&aligned[0]), uintptr(size), unix.PROT_READ, unix.MAP_PRIVATE|unix.MAP_FIXED); err == nil {
		_ = unix.Madvise(aligned, unix.MADV_COLLAPSE)
	}
}

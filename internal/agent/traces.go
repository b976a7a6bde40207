package agent

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// traces is what a command can leave for the next one, apart from files that the supervisor sees.
type traces struct {
	// A command shares our uid, so it can change what the next one inherits from us.
	limits    [unix.RLIMIT_RTTIME + 1]unix.Rlimit
	cores     unix.CPUSet
	scheduler unix.SchedAttr
	ioClass   uintptr

	segments, queues, semaphores int32
	// The size of a tmpfs or mqueue directory follows its number of entries.
	shm, mqueue int64
	dirs        [6]dirTraces
}

type dirTraces struct {
	mode   uint32
	xattrs int
}

// These commands of shmctl, msgctl and semctl fill a struct with counts of what is in use.
const (
	shmInfo = 14
	msgInfo = 12
	semInfo = 19
)

func findTraces() (t traces) {
	for resource := range t.limits {
		_ = unix.Getrlimit(resource, &t.limits[resource])
	}
	_ = unix.SchedGetaffinity(0, &t.cores)
	if attr, err := unix.SchedGetAttr(0, 0); err == nil {
		t.scheduler = *attr
	}
	const whoProcess = 1
	t.ioClass, _, _ = unix.RawSyscall(unix.SYS_IOPRIO_GET, whoProcess, 0, 0)

	var info [16]int32
	_, _, _ = unix.RawSyscall(unix.SYS_SHMCTL, 0, shmInfo, uintptr(unsafe.Pointer(&info)))
	t.segments = info[0] // used_ids
	_, _, _ = unix.RawSyscall(unix.SYS_MSGCTL, 0, msgInfo, uintptr(unsafe.Pointer(&info)))
	t.queues = info[0] // msgpool
	_, _, _ = unix.RawSyscall6(unix.SYS_SEMCTL, 0, 0, semInfo, uintptr(unsafe.Pointer(&info)), 0, 0)
	t.semaphores = info[7] // semusz

	var sizes [len(t.dirs)]int64
	for i, dir := range [...]string{"/dev/shm", "/dev/mqueue", "/", "/workspace", "/tmp", "/code"} {
		var stat unix.Stat_t
		_ = unix.Stat(dir, &stat)
		t.dirs[i].mode, sizes[i] = stat.Mode, stat.Size
		t.dirs[i].xattrs, _ = unix.Listxattr(dir, nil)
	}
	t.shm, t.mqueue = sizes[0], sizes[1]
	return t
}

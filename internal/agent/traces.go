package agent

import (
	"syscall"
	"unsafe"
)

// traces is what a command can leave for the next one, apart from files that the supervisor sees.
type traces struct {
	// A command shares our uid, so it can change what the next one inherits from us.
	limits    [16]syscall.Rlimit
	cores     [128]byte
	scheduler [7]uint64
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
		_ = syscall.Getrlimit(resource, &t.limits[resource])
	}
	_, _, _ = syscall.RawSyscall(syscall.SYS_SCHED_GETAFFINITY, 0, unsafe.Sizeof(t.cores), uintptr(unsafe.Pointer(&t.cores)))
	_, _, _ = syscall.RawSyscall6(sysSchedGetattr, 0, uintptr(unsafe.Pointer(&t.scheduler)), unsafe.Sizeof(t.scheduler), 0, 0, 0)
	const whoProcess = 1
	t.ioClass, _, _ = syscall.RawSyscall(syscall.SYS_IOPRIO_GET, whoProcess, 0, 0)

	var info [16]int32
	_, _, _ = syscall.RawSyscall(sysShmctl, 0, shmInfo, uintptr(unsafe.Pointer(&info)))
	t.segments = info[0] // used_ids
	_, _, _ = syscall.RawSyscall(sysMsgctl, 0, msgInfo, uintptr(unsafe.Pointer(&info)))
	t.queues = info[0] // msgpool
	_, _, _ = syscall.RawSyscall6(sysSemctl, 0, 0, semInfo, uintptr(unsafe.Pointer(&info)), 0, 0)
	t.semaphores = info[7] // semusz

	var sizes [len(t.dirs)]int64
	for i, dir := range [...]string{"/dev/shm", "/dev/mqueue", "/", "/workspace", "/tmp", "/code"} {
		var stat syscall.Stat_t
		_ = syscall.Stat(dir, &stat)
		t.dirs[i].mode, sizes[i] = stat.Mode, stat.Size
		t.dirs[i].xattrs, _ = syscall.Listxattr(dir, nil)
	}
	t.shm, t.mqueue = sizes[0], sizes[1]
	return t
}

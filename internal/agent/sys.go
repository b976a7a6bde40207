package agent

// #include <sys/syscall.h>
import "C"

import (
	"syscall"
	"unsafe"
)

// What package syscall lacks, as this package does without x/sys/unix.
const (
	sysSeccomp      = C.SYS_seccomp
	sysSchedGetattr = C.SYS_sched_getattr
	sysShmctl       = C.SYS_shmctl
	sysMsgctl       = C.SYS_msgctl
	sysSemctl       = C.SYS_semctl

	pollIn  = 1
	waitAll = 0x40000000
)

type pollFD struct {
	fd              int32
	events, revents int16
}

func poll(fds []pollFD) syscall.Errno {
	_, _, errno := syscall.Syscall6(syscall.SYS_PPOLL, uintptr(unsafe.Pointer(&fds[0])), uintptr(len(fds)), 0, 0, 0, 0)
	return errno
}

func setDumpable(value uintptr) {
	if _, _, errno := syscall.RawSyscall(syscall.SYS_PRCTL, syscall.PR_SET_DUMPABLE, value, 0); errno != 0 {
		must(errno)
	}
}

// loadFilter gives the program to all our threads.
func loadFilter(program []byte) syscall.Errno {
	const setModeFilter, tsync, tsyncESRCH = 1, 1, 16
	prog := syscall.SockFprog{Len: uint16(len(program) / syscall.SizeofSockFilter), Filter: (*syscall.SockFilter)(unsafe.Pointer(&program[0]))}
	_, _, errno := syscall.RawSyscall(sysSeccomp, setModeFilter, tsync|tsyncESRCH, uintptr(unsafe.Pointer(&prog)))
	return errno
}

func split(text string, separator byte) (fields []string) {
	start := 0
	for i := range len(text) {
		if text[i] == separator {
			fields, start = append(fields, text[start:i]), i+1
		}
	}
	return append(fields, text[start:])
}

// Numbers on the wire are little-endian.
func appendNumber(b []byte, number uint64, size int) []byte {
	for i := range size {
		b = append(b, byte(number>>(8*i)))
	}
	return b
}

func number(b []byte) (n uint64) {
	for i, digit := range b {
		n |= uint64(digit) << (8 * i)
	}
	return n
}

// Package seccomp compiles the system call filters that every sandbox runs under.
// A refusal is an errno, never a kill.
package seccomp

import (
	"errors"
	"fmt"
	"io"
	"os"
	"sync"

	libseccomp "github.com/seccomp/libseccomp-golang"
	"golang.org/x/sys/unix"
)

// Programs returns the filters as classic BPF, compiled on first use. The kernel runs both, and obeys the stricter.
// There are two because libseccomp cannot say "allow, but for these arguments" in a filter that refuses by default.
func Programs(powerlessRoot bool) ([][]byte, error) {
	narrowing := forUsers
	if powerlessRoot {
		narrowing = forRoot
	}
	allowed, err := allowList()
	narrowed, narrowErr := narrowing()
	if err := errors.Join(err, narrowErr); err != nil {
		return nil, fmt.Errorf("compile the seccomp filters: %w", err)
	}
	return [][]byte{allowed, narrowed}, nil
}

var (
	// A call that we have not heard of looks missing, so that C libraries fall back to an older one.
	allowList = sync.OnceValues(func() ([]byte, error) { return compile(fail(unix.ENOSYS), byName()) })
	forUsers  = sync.OnceValues(func() ([]byte, error) { return compile(libseccomp.ActAllow, byArgument()) })
	forRoot   = sync.OnceValues(func() ([]byte, error) {
		return compile(libseccomp.ActAllow, append(byArgument(), chownIsIgnored()...))
	})
)

// rule gives a system call an action, when all its conditions hold.
type rule struct {
	call   string
	action libseccomp.ScmpAction
	when   []libseccomp.ScmpCondition
}

func fail(errno unix.Errno) libseccomp.ScmpAction {
	return libseccomp.ActErrno.SetReturnCode(int16(errno))
}

func compile(otherwise libseccomp.ScmpAction, rules []rule) ([]byte, error) {
	filter, err := libseccomp.NewFilter(otherwise)
	if err != nil {
		return nil, err
	}
	defer filter.Release()
	if err := filter.SetBadArchAction(fail(unix.ENOSYS)); err != nil {
		return nil, err
	}
	const binaryTree = 2
	if err := filter.SetOptimize(binaryTree); err != nil {
		return nil, err
	}
	for _, r := range rules {
		call, err := libseccomp.GetSyscallFromName(r.call)
		if err != nil || call < 0 { // newer than libseccomp, or another architecture's
			continue
		}
		if err := filter.AddRuleConditional(call, r.action, r.when); err != nil {
			return nil, fmt.Errorf("%s: %w", r.call, err)
		}
	}

	// ExportBPFMem needs libseccomp 2.6.
	fd, err := unix.MemfdCreate("seccomp", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("memfd_create", err)
	}
	file := os.NewFile(uintptr(fd), "seccomp")
	defer file.Close()
	if err := filter.ExportBPF(file); err != nil {
		return nil, err
	}
	return io.ReadAll(io.NewSectionReader(file, 0, 1<<20))
}

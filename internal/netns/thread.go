package netns

import (
	"fmt"
	"runtime"

	"golang.org/x/sys/unix"
)

// onSpareThread runs f on a thread that ends with it. The supervisor has no rights
// over the host's network namespace, so a thread that has left it cannot return.
func onSpareThread(f func() error) error {
	result := make(chan error)
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() != unix.Getpid() {
			result <- f()
			return
		}
		// The main thread cannot end, and /proc/self shows its namespace.
		// While we hold it, the next goroutine must get another.
		defer runtime.UnlockOSThread()
		result <- onSpareThread(f)
	}()
	return <-result
}

// enter moves the calling thread into the network namespace of process pid.
func enter(pid int) error {
	fd, err := unix.PidfdOpen(pid, 0)
	if err == nil {
		err = unix.Setns(fd, unix.CLONE_NEWNET)
		_ = unix.Close(fd)
	}
	if err != nil {
		return fmt.Errorf("enter the network namespace of process %d: %w", pid, err)
	}
	return nil
}

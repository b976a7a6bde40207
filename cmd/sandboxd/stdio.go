package main

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
	"golang.org/x/term"
)

var errOutputClosed = errors.New("the reader of our output has gone")

func isTerminal(f *os.File) bool { return term.IsTerminal(int(f.Fd())) }

// output passes one of a program's streams on, and ends the job when that fails.
type output struct {
	file *os.File
	fail context.CancelCauseFunc
	// midLine says that what was written did not end in a line break.
	midLine atomic.Bool
}

func (o *output) Write(p []byte) (int, error) {
	n, err := o.file.Write(p)
	if n > 0 {
		o.midLine.Store(p[n-1] != '\n')
	}
	if errors.Is(err, unix.EPIPE) {
		o.fail(errOutputClosed)
	} else if err != nil {
		o.fail(fmt.Errorf("pass on the program's output: %w", err))
	}
	return n, err
}

// programInput is our stdin, as a program's.
func programInput() io.Reader {
	if isTerminal(os.Stdin) {
		return terminalInput{}
	}
	return os.Stdin
}

// terminalInput reads the terminal only while we are in its foreground. We read ahead of the program,
// so a plain read would stop "sandboxd run FILE &" with SIGTTIN although the program wants no input.
type terminalInput struct{}

func (terminalInput) Read(p []byte) (int, error) {
	for {
		n, err := readWithoutStopping(os.Stdin, p)
		if !errors.Is(err, unix.EIO) {
			return n, err
		}
		time.Sleep(100 * time.Millisecond)
	}
}

// readWithoutStopping blocks SIGTTIN on this thread, which makes a background read fail with EIO.
// Ignoring the signal would do that too, but children would inherit it.
func readWithoutStopping(terminal *os.File, p []byte) (int, error) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var block, before unix.Sigset_t
	block.Val[0] = 1 << (unix.SIGTTIN - 1)
	if err := unix.PthreadSigmask(unix.SIG_BLOCK, &block, &before); err != nil {
		return 0, err
	}
	defer func() { _ = unix.PthreadSigmask(unix.SIG_SETMASK, &before, nil) }() // the same call has just worked
	return terminal.Read(p)
}

package main

import (
	"context"
	"errors"
	"os"
	"os/signal"
	"syscall"
)

// stoppedBy is the cause of a context that a signal cancelled.
type stoppedBy syscall.Signal

func (s stoppedBy) Error() string { return "stopped by signal: " + syscall.Signal(s).String() }

// cancelOnSignal returns a context that ends at the first signal to stop. Later ones do nothing:
// a terminal's Ctrl-C reaches us twice, directly and through the launcher.
func cancelOnSignal(ctx context.Context) context.Context {
	ctx, cancel := context.WithCancelCause(ctx)
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGINT, syscall.SIGTERM)
	if !signal.Ignored(syscall.SIGHUP) { // as under nohup
		signal.Notify(signals, syscall.SIGHUP)
	}
	// With a handler, a write to a closed stdout is an error and we can clean up.
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)
	go func() { cancel(stoppedBy((<-signals).(syscall.Signal))) }()
	return ctx
}

// explainSignal turns work that a signal, or a closed pipe, cut short into the shell's silent exit code for it.
func explainSignal(ctx context.Context, err error) error {
	var sig stoppedBy
	switch {
	case errors.Is(err, errOutputClosed):
		return exitError{code: 128 + int(syscall.SIGPIPE)}
	case errors.As(context.Cause(ctx), &sig) && (errors.Is(err, context.Canceled) || errors.Is(err, sig)):
		return exitError{code: 128 + int(sig)}
	}
	return err
}

// untilDone gives up on work that may never return, such as reading a terminal.
func untilDone[T any](ctx context.Context, work func() (T, error)) (none T, _ error) {
	var result T
	done := make(chan error, 1)
	go func() {
		var err error
		result, err = work()
		done <- err
	}()
	select {
	case err := <-done:
		return result, err
	case <-ctx.Done():
		return none, ctx.Err()
	}
}

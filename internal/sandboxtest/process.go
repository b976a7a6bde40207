package sandboxtest

import (
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"
	"time"
)

// Process is a program that runs beside a test. Its output is shown if the test fails.
type Process struct {
	Cmd *exec.Cmd

	t       testing.TB
	logFile string
	ended   chan struct{}
}

// Start starts a command, which is stopped when the test ends.
func Start(t testing.TB, cmd *exec.Cmd) *Process {
	t.Helper()
	p := &Process{Cmd: cmd, t: t, logFile: filepath.Join(t.TempDir(), "log"), ended: make(chan struct{})}
	log, err := os.Create(p.logFile)
	if err != nil {
		t.Fatal(err)
	}
	defer log.Close()
	cmd.Stdout, cmd.Stderr = log, log
	if cmd.Cancel != nil {
		cmd.Cancel = p.terminate
	}
	if err := cmd.Start(); err != nil {
		t.Fatal(err)
	}
	go func() {
		_ = cmd.Wait() // Wait reports the exit code
		close(p.ended)
	}()
	t.Cleanup(func() {
		p.Stop()
		if text := p.Log(); t.Failed() {
			t.Logf("the end of the log of %s:\n%s", cmd, text[max(0, len(text)-6000):])
		}
	})
	return p
}

func (p *Process) terminate() error { return p.Cmd.Process.Signal(syscall.SIGTERM) }

// Log returns what the process has written to stdout and stderr so far.
func (p *Process) Log() string {
	text, err := os.ReadFile(p.logFile)
	if err != nil {
		p.t.Error(err)
	}
	return string(text)
}

// Ended reports whether the process has ended.
func (p *Process) Ended() bool {
	select {
	case <-p.ended:
		return true
	default:
		return false
	}
}

// Wait returns the exit code once the process has ended, or -1 if a signal ended it.
func (p *Process) Wait() int {
	p.t.Helper()
	select {
	case <-p.ended:
	case <-time.After(Patience):
		p.t.Errorf("%s did not end", p.Cmd)
		p.Kill()
	}
	return p.Cmd.ProcessState.ExitCode()
}

// Stop sends SIGTERM and waits.
func (p *Process) Stop() int {
	p.t.Helper()
	_ = p.terminate() // it may have ended already
	return p.Wait()
}

// Kill sends SIGKILL and waits.
func (p *Process) Kill() {
	_ = p.Cmd.Process.Kill() // it may have ended already
	<-p.ended
}

// FreeAddr returns a loopback address on which nothing listens.
func FreeAddr(t testing.TB) string {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	defer listener.Close()
	return listener.Addr().String()
}

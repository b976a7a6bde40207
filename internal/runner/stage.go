package runner

import (
	"context"
	"fmt"
	"io"
	"strings"
	"time"

	"github.com/docker/go-units"
	"golang.org/x/sys/unix"

	"github.com/sandboxd/sandboxd/internal/cgroups"
	"github.com/sandboxd/sandboxd/internal/container"
)

// stage is the limits and streams of one command.
type stage struct {
	limits           cgroups.Limits
	timeout, cpuTime time.Duration
	stdin            io.Reader
	stdout, stderr   io.Writer
	// keep is how much of each stream the Outcome holds.
	keep int64
}

// run starts a command and sees it to its end.
func (b *box) run(ctx context.Context, c container.Command, s stage) (Outcome, error) {
	if err := b.setLimits(s.limits); err != nil {
		return Outcome{}, err
	}
	p, err := b.Start(c, false)
	if err != nil {
		b.spent = true
		return Outcome{}, err
	}
	defer p.Close()
	outcome, _ := b.follow(ctx, p, nil, s)
	return outcome, ctx.Err()
}

// call hands a request to the waiting interpreter, and reports too whether that lives on.
func (b *box) call(ctx context.Context, request []byte, s stage) (_ Outcome, alive bool, err error) {
	if err := b.setLimits(s.limits); err != nil {
		return Outcome{}, true, err
	}
	b.waiting.Remeter()
	outcome, alive := b.follow(ctx, b.waiting, request, s)
	return outcome, alive, ctx.Err()
}

func (b *box) setLimits(limits cgroups.Limits) error {
	err := b.SetLimits(limits)
	if err != nil {
		b.spent = true
	}
	return err
}

// follow passes a command's streams on, and holds it to its limits, until it ends or answers.
func (b *box) follow(ctx context.Context, p *container.Process, request []byte, s stage) (_ Outcome, answered bool) {
	start := time.Now()
	w := startWatchdog(ctx, b, p, s)
	p.Feed(s.stdin)
	if request != nil {
		p.Send(request)
	}
	stdout, stderr := capture{limit: int(s.keep), also: s.stdout}, capture{limit: int(s.keep), also: s.stderr}
	exit := p.Wait(&stdout, &stderr)
	verdict, killed := w.stop()
	b.spent = b.spent || killed || exit.Died || exit.Dirty
	if exit.OutOfPids == cgroups.Own && b.role != forREPL {
		b.spent = true // its peak cannot be reset, and would blame the next refusal on the job too
	}

	o := Outcome{
		ExitCode: exit.Code, DurationMS: time.Since(start).Milliseconds(),
		CPUMS: exit.CPU.Milliseconds(), MemoryPeakBytes: exit.PeakMemory,
	}
	o.Stdout, o.StdoutTruncated = stdout.text()
	o.Stderr, o.StderrTruncated = stderr.text()
	if verdict.reason == "" || killed && !exit.Died && !exit.Answered { // it ended just before the kill
		verdict = b.explain(exit, s)
	}
	o.Reason, o.Message = verdict.reason, verdict.message
	if b.link != nil {
		if refusals := b.link.Refusals(); len(refusals) > 0 && o.ExitCode != 0 {
			o.Message = strings.TrimPrefix(o.Message+"; "+strings.Join(refusals, "; "), "; ")
		}
	}
	return o, exit.Answered && !killed
}

// ending is a Reason, and the words for it.
type ending struct {
	reason  Reason
	message string
}

// explain says why a command ended that the watchdog did not stop.
func (b *box) explain(exit container.Exit, s stage) ending {
	failed := exit.Code != 0
	switch {
	case failed && exit.OutOfMemory == cgroups.Own:
		return ending{OutOfMemory, "the memory limit of " + size(s.limits.Memory) + " was reached"}
	case failed && exit.OutOfMemory == cgroups.Shared:
		return ending{OutOfMemory, "the host ran short, or all sandboxes together reached their total_memory of " + size(b.runner.Config.TotalMemory)}
	case exit.Died:
		return ending{SandboxDied, "the sandbox's first process ended, and the command with it"}
	case s.cpuTime > 0 && exit.CPU > s.cpuTime:
		return outOfCPUTime(s.cpuTime)
	case exit.Code == 128+int(unix.SIGXFSZ) && b.diskUsage() >= b.diskLimit()-slack:
		return b.outOfDisk()
	case failed && exit.OutOfPids == cgroups.Own:
		return ending{OutOfPids, fmt.Sprintf("the limit of %d processes and threads was reached", s.limits.Pids)}
	case failed && exit.OutOfPids == cgroups.Shared:
		return ending{OutOfPids, b.runner.allPidsTaken()}
	case exit.Signaled:
		return ending{reason: Signaled}
	}
	return ending{reason: Exited}
}

func (r *Runner) allPidsTaken() string {
	return fmt.Sprintf("all sandboxes together reached their total_pids of %d", r.Config.TotalPids)
}

func outOfCPUTime(limit time.Duration) ending {
	return ending{OutOfCPUTime, fmt.Sprintf("the CPU time limit of %v was reached", limit)}
}

func (b *box) outOfDisk() ending {
	if b.workspace != nil {
		return ending{OutOfDisk, "the workspace far outgrew its disk quota of " + size(b.runner.Config.QuotaBytes)}
	}
	return ending{OutOfDisk, "the disk limit of " + size(b.diskLimit()) + " was reached"}
}

// cause says why a command of ours failed.
func (o Outcome) cause() string {
	if o.Message != "" {
		return o.Message
	}
	return fmt.Sprintf("exit code %d", o.ExitCode)
}

func size(bytes int64) string { return units.BytesSize(float64(bytes)) }

package runner

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandboxd/sandboxd/internal/fstree"
	"github.com/sandboxd/sandboxd/internal/workspace"
)

// maxCasesOutput bounds what a result keeps of all cases' output. Verdicts are on the whole of it.
const maxCasesOutput = 16 << 20

func (t *task) checkCases() error {
	switch limit := t.runner.Config.MaxCases; {
	case len(t.Cases) == 0:
		return nil
	case len(t.Cases) > limit:
		return tooLarge("%d cases are more than max_cases, which is %d", len(t.Cases), limit)
	case t.Workspace != nil:
		return invalid("cases run in a one-off sandbox: send them without an identity")
	case t.Stdin != nil:
		return invalid("with cases, stdin belongs in each case")
	}
	for _, c := range t.Cases {
		if err := checkStrings("a case's arguments", slices.Concat(t.Args, c.Args)); err != nil {
			return err
		}
	}
	return nil
}

// runCases runs the compiled program once for each case. It may replace the sandbox.
func (t *task) runCases(ctx context.Context, b **box) error {
	r := t.runner
	start := time.Now()
	defer r.stats.spent("run", start)
	// We make the copies, with no watchdog: one to keep, and one for each case.
	if bytes, err := (*b).code.CopySize(); err != nil {
		return err
	} else if room := min((*b).diskLimit(), freeSpace(r.Data.Run)-r.Config.DiskReserve); bytes > room/2 {
		t.result.Outcome = Outcome{ExitCode: 1, Reason: OutOfDisk, Message: fmt.Sprintf(
			"the program's files are %s long, and disk_limit and disk_reserve leave no room for two copies", size(bytes))}
		return nil
	}
	built, err := (*b).emptyDir("built")
	if err != nil {
		return err
	}
	first := *b // it holds built, so it is destroyed last
	defer func() {
		if _ = built.Close(); *b != first {
			r.pool.discard(first)
		}
	}()
	if err := built.CopyFrom(first.code); err != nil {
		return err
	}

	t.result.Reason = Exited
	for _, c := range t.Cases {
		result := CaseResult{Verdict: Skipped, Outcome: Outcome{Reason: TimedOut, Message: "the cases before it took all of max_timeout"}}
		if time.Since(start) < max(r.Config.MaxTimeout, t.Timeout) {
			if !(*b).reusable() {
				fresh, err := t.takeBox(first.root)
				if err != nil {
					return err
				}
				if *b != first {
					r.pool.discard(*b)
				}
				*b = fresh
			}
			if result, err = t.runCase(ctx, *b, built, c); err != nil {
				return err
			}
		}
		t.result.Cases = append(t.result.Cases, result)
		t.result.CPUMS += result.CPUMS
		t.result.MemoryPeakBytes = max(t.result.MemoryPeakBytes, result.MemoryPeakBytes)
	}
	t.result.DurationMS = time.Since(start).Milliseconds()
	return nil
}

func (t *task) runCase(ctx context.Context, b *box, built *workspace.Dir, c Case) (result CaseResult, err error) {
	if err := errors.Join(b.code.Clear(), fstree.Clear(unix.AT_FDCWD, b.Tmp), b.code.CopyFrom(built)); err != nil {
		return result, err
	}
	s := t.stage()
	s.stdout, s.stderr, s.keep = nil, nil, min(s.keep, maxCasesOutput/2/int64(len(t.Cases)))
	if c.Stdin != "" {
		s.stdin = strings.NewReader(c.Stdin)
	}
	// The expected output stays here, in the supervisor.
	var judge *comparer
	if c.ExpectedStdout != nil {
		judge = newComparer(*c.ExpectedStdout, t.Exact)
		s.stdout = judge
	}
	result.Outcome, err = b.run(ctx, t.command(b, slices.Concat(t.Args, c.Args)), s)
	result.Verdict = verdictOf(result.Outcome, judge)
	return result, err
}

func verdictOf(o Outcome, judge *comparer) Verdict {
	switch {
	case o.Reason == TimedOut || o.Reason == OutOfCPUTime:
		return TimeLimit
	case o.Reason == OutOfMemory:
		return MemoryLimit
	case o.Reason == OutOfPids || o.Reason == OutOfDisk:
		return OtherLimit
	case o.ExitCode != 0:
		return RuntimeError
	case judge == nil:
		return Completed
	case judge.matched():
		return Accepted
	}
	return WrongAnswer
}

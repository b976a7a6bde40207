package runner

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"strings"
	"syscall"
	"time"

	"github.com/sandboxd/sandboxd/internal/container"
	"github.com/sandboxd/sandboxd/internal/language"
	"github.com/sandboxd/sandboxd/internal/workspace"
)

// run takes a job that is not a REPL's through its stages.
func (t *task) run(ctx context.Context) error {
	root, err := t.prepareRoot(ctx)
	if root == nil {
		return err
	}
	defer root.release()
	b, err := t.takeBox(root)
	if err != nil {
		return err
	}
	defer func() { t.runner.pool.release(b) }()

	if err := t.placeCode(b); err != nil {
		return err
	}
	if ok, err := t.compile(ctx, b); !ok {
		return err
	}
	if len(t.Cases) > 0 {
		return t.runCases(ctx, &b)
	}
	return t.withOutputs(b, func() error { return t.runProgram(ctx, b) })
}

func (t *task) takeBox(root *root) (*box, error) {
	defer t.runner.stats.spent("sandbox", time.Now())
	s := spec{root: root.key, workspace: t.Workspace, network: t.network}
	if t.canStartAhead(root) {
		s.ahead, s.plots = t.lang, t.Plots
	}
	b, err := t.runner.pool.take(s, root)
	if err == nil && t.Workspace != nil && b.setLimits(t.limits) != nil { // earlier commands' unwritten pages exceed the job's memory
		t.runner.pool.discard(b)
		return t.runner.pool.take(s, root)
	}
	return b, err
}

func (t *task) placeCode(b *box) error {
	for path, content := range t.files {
		err := b.code.WriteFile(path, strings.NewReader(content), 0o644)
		if errors.Is(err, workspace.ErrBadPath) || errors.Is(err, fs.ErrExist) || errors.Is(err, syscall.ENOTDIR) || errors.Is(err, syscall.EISDIR) {
			return invalid("cannot save source %.80q: %v", path, err)
		} else if err != nil {
			return err
		}
	}
	if t.Prepare != nil && t.Workspace == nil {
		return t.Prepare(b.code)
	}
	return nil
}

func (t *task) placement(b *box) language.Placement {
	return language.Placement{Dir: b.codeDir(), Sources: t.sources, CPUs: t.runner.cores(), Memory: t.limits.Memory}
}

// command is the job's program, with these arguments.
func (t *task) command(b *box, args []string) container.Command {
	if t.Command != "" {
		args = []string{t.Command}
	}
	return container.Command{Dir: workspace.MountPoint, Args: append(t.lang.Run.Expand(t.placement(b)), args...), Env: t.environment(b)}
}

// compile reports whether there is a program to run. It has the operator's limits, as the job's are meant for the program.
func (t *task) compile(ctx context.Context, b *box) (bool, error) {
	if len(t.lang.Compile) == 0 {
		return true, nil
	}
	r := t.runner
	defer r.stats.spent("compile", time.Now())
	s := stage{limits: r.limits(), timeout: r.Config.CompileTimeout, keep: r.Config.MaxStdoutBytes}
	if len(t.lang.WarmUp) > 0 && !b.root.warm { // this compiler has the warm-up's work to do as well
		s.timeout += r.Config.InstallTimeout
	}
	c := container.Command{Dir: b.codeDir(), Args: t.lang.Compile.Expand(t.placement(b)), Env: t.environment(b)}
	outcome, err := b.run(ctx, c, s)
	if err != nil || outcome.ExitCode == 0 {
		return err == nil, err
	}

	// Some compilers complain on stdout.
	outcome.Stdout, outcome.Stderr = "", outcome.Stdout+outcome.Stderr
	outcome.StdoutTruncated, outcome.StderrTruncated = false, outcome.StdoutTruncated || outcome.StderrTruncated
	outcome.Reason, outcome.Message = CompileFailed, "Compiling failed: "+outcome.cause()
	t.result.Outcome = outcome
	say(t.Stderr, outcome.Stderr)
	return false, nil
}

func (t *task) stage() stage {
	return stage{
		limits: t.limits, timeout: t.Timeout, cpuTime: t.CPUTime,
		stdin: t.Stdin, stdout: t.Stdout, stderr: t.Stderr, keep: t.runner.Config.MaxStdoutBytes,
	}
}

func (t *task) runProgram(ctx context.Context, b *box) (err error) {
	defer t.runner.stats.spent("run", time.Now())
	if b.waiting != nil {
		t.runner.stats.count(&t.runner.stats.AheadHits)
		var alive bool
		if t.result.Outcome, alive, err = b.call(ctx, t.request(b), t.stage()); !alive {
			b.waiting.Close()
			b.waiting = nil
		}
	} else {
		if t.lang.Driver != nil {
			t.runner.stats.count(&t.runner.stats.AheadMisses)
		}
		t.result.Outcome, err = b.run(ctx, t.command(b, t.Args), t.stage())
	}
	if hint := t.offlineHint(); hint != "" {
		t.result.Stderr += hint
		say(t.Stderr, hint)
	}
	return err
}

// offlineHint is for a shell line that failed to install something for want of a network.
func (t *task) offlineHint() string {
	if t.network || t.result.ExitCode == 0 {
		return ""
	}
	for _, install := range []string{"pip install", "pip3 install", "npm install", "npm i ", "npm add", "gem install"} {
		if strings.Contains(t.Command, install) {
			return "sandboxd: commands have no network. To have packages installed first, name them in the request's `deps`.\n"
		}
	}
	return ""
}

// say writes to one of a job's writers, which may be nil. One that fails is its front door's to notice.
func say(w io.Writer, text string) {
	if w != nil && text != "" {
		_, _ = io.WriteString(w, text)
	}
}

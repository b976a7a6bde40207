package runner

import (
	"path"
	"slices"
	"strings"

	"github.com/sandboxd/sandboxd/internal/container"
	"github.com/sandboxd/sandboxd/internal/language"
	"github.com/sandboxd/sandboxd/internal/workspace"
)

// canStartAhead reports whether an interpreter that is already running would do all that a new one would.
func (t *task) canStartAhead(root *root) bool {
	r := t.runner
	roomy := t.limits.Memory >= 64<<20 && t.limits.Pids >= 32 // it was started under the operator's limits
	if !r.Serving || r.Config.StartAhead == 0 || t.lang.Driver == nil || len(t.Cases) > 0 || !roomy || !t.lang.Driver.Accepts(t.env) {
		return false
	}
	if slices.ContainsFunc(append(root.env(), pairs(t.lang.Env)...), leadsToJobsFiles) {
		return false
	}
	return t.Workspace == nil || !hasUserInstalls(t.Workspace)
}

// leadsToJobsFiles reports whether a variable may have an interpreter start from files that are not there yet.
func leadsToJobsFiles(variable string) bool {
	name, value, _ := strings.Cut(variable, "=")
	changes := func(dir string) bool {
		return !path.IsAbs(dir) || language.Within(dir, container.CodeDir) || language.Within(dir, "/tmp")
	}
	return strings.Contains(value, workspace.MountPoint) || name == "NODE_OPTIONS" ||
		(name == "PATH" || name == "PYTHONPATH") && slices.ContainsFunc(strings.Split(value, ":"), changes)
}

// hasUserInstalls reports whether the workspace may have its own interpreter, or packages that one reads as it starts.
func hasUserInstalls(w *workspace.Workspace) bool {
	return !w.Home.Lacks(userDir+"/bin") || !w.Home.Lacks(userDir+"/lib")
}

// startInterpreter has the language's usual command wait for the job. Until then it reads nothing in the workspace.
func (b *box) startInterpreter() (err error) {
	t := &task{Job: &Job{Workspace: b.workspace, Plots: b.plots}, runner: b.runner, lang: b.ahead, sources: []string{b.ahead.File}, limits: b.runner.limits()}
	if err := b.setLimits(t.limits); err != nil {
		return err
	}
	c, driver := t.command(b, nil), b.ahead.Driver
	c.Dir, c.Env = "/", append(c.Env, language.AheadVar+"="+c.Dir)
	for _, name := range driver.Searched {
		dirs := strings.Split(lookup(c.Env, name), ":")
		if others := slices.DeleteFunc(dirs, func(dir string) bool { return language.Within(dir, workspace.MountPoint) }); len(others) < len(dirs) {
			c.Env = merge(c.Env, []string{name + "=" + strings.Join(others, ":")})
		}
	}
	if driver.SearchVar != "" {
		c.Env = prepend(c.Env, driver.SearchVar, driver.SearchDir)
	}
	b.waitingEnv = c.Env
	b.disk = diskWatch{box: b}
	b.waiting, err = b.Start(c, true)
	return err
}

// request is what the waiting interpreter lacks to be the job's.
func (t *task) request(b *box) []byte {
	env := slices.DeleteFunc(t.environment(b), func(variable string) bool { return slices.Contains(b.waitingEnv, variable) })
	return t.lang.Driver.Request(t.Args, env, "")
}

// prime starts the interpreter in an identity's idle sandbox, unless enough of them wait already.
// None is ended to make room: with many identities, each would be started in vain.
func (p *pool) prime(b *box) {
	p.awaitQuiet()
	b.priming.Lock()
	defer b.priming.Unlock()
	p.mu.Lock()
	wanted := b.idle != nil && !p.primed[b] && len(p.primed) < p.maxPrimed && p.runner.life.Err() == nil
	if wanted {
		p.primed[b] = true
	}
	p.mu.Unlock()
	if !wanted {
		return
	}
	if b.startInterpreter() != nil {
		b.Stop() // so that it is not taken
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if b.idle != nil {
		p.watch(b)
	}
}

package runner

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/sandboxd/sandboxd/internal/container"
	"github.com/sandboxd/sandboxd/internal/language"
	"github.com/sandboxd/sandboxd/internal/workspace"
)

const maxREPLName = 64

func checkREPLName(name string) error {
	const letters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-."
	if name == "" || len(name) > maxREPLName || name[0] == '.' || strings.Trim(name, letters) != "" {
		return invalid("a REPL's name is 1 to %d letters, digits, '_', '-' and '.', with no '.' first", maxREPLName)
	}
	return nil
}

// checkREPL fills in what a call leaves out from the calls before it.
func (t *task) checkREPL() error {
	switch {
	case t.REPL == "":
		return nil
	case t.Workspace == nil:
		return invalid("a REPL belongs to an identity: name one")
	case t.Command != "" || t.Stdin != nil || len(t.Args)+len(t.Sources)+len(t.Cases) > 0:
		return invalid("a REPL takes code only: no stdin, args, sources or cases")
	}
	if err := checkREPLName(t.REPL); err != nil {
		return err
	}
	added, err := language.ParsePackages(t.Deps...)
	if err != nil {
		return invalid("%v", err)
	}
	was, job, env := t.runner.repls.recall(t.Workspace, t.REPL), *t.Job, t.Env
	job.Language, job.Image, job.Network = cmp.Or(job.Language, was.Language), cmp.Or(job.Image, was.Image), cmp.Or(job.Network, was.Network)
	job.Memory = cmp.Or(job.Memory, min(was.Memory, t.runner.Config.Memory))
	t.Job = &job
	if lang, err := t.runner.languages.Lookup(job.Language); err == nil && lang.Name == was.Language {
		job.Deps, job.DepsFile = language.AddPackages(was.Packages, added), cmp.Or(job.DepsFile, was.DepsFile)
		// The whole set may be installed again, and a private package must not then come from a public index.
		job.Env = map[string]string{}
		maps.Copy(job.Env, was.Registry)
		maps.Copy(job.Env, env)
	}
	return nil
}

// runInREPL runs the code in the identity's interpreter of that name, which it starts if need be.
func (t *task) runInREPL(ctx context.Context) error {
	if t.lang.Driver == nil || t.lang.Driver.REPL == nil {
		return invalid("there is no REPL for %s: use python or node", t.lang.Name)
	}
	rs := t.runner.repls
	setup := replSetup{
		Language: t.lang.Name, Image: t.Image, Network: "none", Memory: t.Memory,
		Packages: t.deps.Packages, DepsFile: t.deps.File, Registry: t.registry,
	}
	if t.network {
		setup.Network = bridge
	}
	live := rs.claim(t.Workspace, t.REPL)
	t.result.REPL = &REPLState{Name: t.REPL, Fresh: live == nil}
	var err error
	if live == nil {
		live, err = t.startREPL(ctx, setup)
	} else {
		err = t.updateREPL(ctx, live, setup)
	}
	if live == nil {
		return err
	}
	lost := ""
	t.result.REPL.StateLost, t.result.REPL.LostReason = live.untold != "", live.untold
	defer func() {
		if err == nil && ctx.Err() == nil {
			live.untold = ""
		}
		rs.release(live, lost)
	}()
	if err != nil || t.result.Reason == InstallFailed {
		return err
	}

	return t.withOutputs(live.box, func() error {
		defer t.runner.stats.spent("run", time.Now())
		live.box.waiting.Signal(unix.SIGCONT, true)
		var alive bool
		t.result.Outcome, alive, err = live.box.call(ctx, t.lang.Driver.Request(nil, t.env, t.files[t.lang.File]), t.stage())
		if !alive {
			lost = "the interpreter ended: " + t.result.cause()
			t.result.REPL.StateLost, t.result.REPL.LostReason = true, lost
		}
		return err
	})
}

// startREPL returns no REPL and no error if the install failed.
func (t *task) startREPL(ctx context.Context, setup replSetup) (*repl, error) {
	r := t.runner
	lost := r.repls.records.read(t.Workspace.Key, t.REPL).Lost
	t.result.REPL.StateLost, t.result.REPL.LostReason = lost != "", lost
	root, err := t.prepareRoot(ctx)
	if root == nil {
		return nil, err
	}
	defer root.release()
	b, err := r.startBox(spec{workspace: t.Workspace, network: t.network, role: forREPL}, root)
	if err != nil {
		return nil, err
	}
	live := &repl{id: replID{t.Workspace.Key, t.REPL}, setup: setup, box: b, untold: lost}
	b.waiting, err = b.Start(container.Command{Dir: workspace.MountPoint, Args: t.lang.Driver.REPL, Env: t.environment(b)}, true)
	if err == nil {
		err = r.repls.add(live)
	}
	if err != nil {
		b.destroy()
		return nil, err
	}
	return live, nil
}

// updateREPL gives a running interpreter the packages that it lacks.
func (t *task) updateREPL(ctx context.Context, live *repl, setup replSetup) error {
	was := live.setup
	if setup.Language != was.Language || setup.Image != was.Image || setup.Network != was.Network || t.limits.Memory != cmp.Or(was.Memory, t.runner.Config.Memory) {
		return invalid("REPL %q runs %s, and its language, image, network and memory cannot change: delete it, or use another name", t.REPL, was.Language)
	}
	if slices.Equal(setup.Packages, was.Packages) && setup.DepsFile == was.DepsFile && maps.Equal(setup.Registry, was.Registry) {
		t.result.Install.Cached = !t.deps.Empty()
		return nil
	}
	// The packages must suit the image that is running, whatever its name has come to mean.
	root := &root{image: live.box.root.image, key: live.box.root.image.Digest, guest: live.box.root.guest}
	root.hold()
	root, err := t.addLayers(ctx, root)
	if root == nil {
		return err
	}
	defer root.release()
	if !t.deps.Empty() {
		live.box.hold(root)
		if err := live.box.Graft(root.dirs(), []string{"/usr", "/opt", language.DepsDir}); err != nil {
			return err
		}
	}
	return t.runner.repls.update(live, setup)
}

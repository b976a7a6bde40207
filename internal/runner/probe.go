package runner

import (
	"context"
	"fmt"
	"strings"
	"time"

	"github.com/sandboxd/sandboxd/internal/container"
)

const probeTimeout = time.Minute

// featureProbe prints the name of each feature that the image has a program for.
const featureProbe = `for pair in python:python3 python:python node:node npm:npm libreoffice:soffice libreoffice:libreoffice pdftotext:pdftotext git:git; do
	if command -v "${pair#*:}" >/dev/null; then echo "${pair%:*}"; fi
done`

// PrepareExec gets the exec image and the operator's packages for it, and returns the features that it has.
func (r *Runner) PrepareExec(ctx context.Context) (map[string]bool, error) {
	t, err := r.newTask(&Job{Command: featureProbe, Timeout: probeTimeout})
	if err != nil {
		return nil, err
	}
	// The probe takes no slot, and no sandbox is started ahead for its like.
	root, err := t.prepareRoot(ctx)
	if root != nil {
		defer root.release()
		t.result.Outcome, err = r.runAlone(ctx, spec{}, root, func(b *box) container.Command { return t.command(b, nil) })
	}
	if err = t.result.asError(err); err != nil {
		return nil, fmt.Errorf("exec image %s: %w", r.exec.Image, err)
	}
	features := map[string]bool{}
	for _, name := range strings.Fields(t.result.Stdout) {
		features[name] = true
	}
	return features, nil
}

// Probe starts a real sandbox, with an install's network if asked. It needs no image: the program is our own binary.
func (r *Runner) Probe(ctx context.Context, network bool) error {
	outcome, err := r.runAlone(ctx, spec{role: forLayer, network: network}, &root{}, func(*box) container.Command {
		return container.Command{Dir: "/", Args: []string{"/proc/self/exe", "version"}}
	})
	return outcome.asError(err)
}

func (r *Runner) runAlone(ctx context.Context, s spec, root *root, command func(*box) container.Command) (Outcome, error) {
	b, err := r.startBox(s, root)
	if err != nil {
		return Outcome{}, err
	}
	defer b.destroy()
	return b.run(ctx, command(b), stage{limits: r.limits(), timeout: probeTimeout, keep: 4096})
}

// asError is for commands of ours, whose failure is our own.
func (o Outcome) asError(err error) error {
	if err == nil && o.ExitCode != 0 {
		return fmt.Errorf("%s: %s", o.cause(), strings.TrimSpace(o.Stderr[max(len(o.Stderr)-1000, 0):]))
	}
	return err
}

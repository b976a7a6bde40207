package runner

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"github.com/sandboxd/sandboxd/internal/cgroups"
	"github.com/sandboxd/sandboxd/internal/container"
	"github.com/sandboxd/sandboxd/internal/imagefs"
	"github.com/sandboxd/sandboxd/internal/language"
	"github.com/sandboxd/sandboxd/internal/workspace"
)

// layerFormat is part of every key. Raise it when older layers would no longer do.
const layerFormat = "1"

// layerKey hashes all that goes into a layer.
func layerKey(parts ...[]string) string {
	b := []byte(layerFormat)
	for _, list := range parts {
		b = append(b, '\n')
		for _, part := range list {
			b = fmt.Appendf(b, "%d:%s", len(part), part)
		}
	}
	sum := sha256.Sum256(b)
	return hex.EncodeToString(sum[:])
}

// build is how a layer is made: a plan is run in a one-off sandbox, whose upper directory is kept.
type build struct {
	layer   imagefs.LayerSpec
	role    role
	network bool
	plan    language.Plan
	limits  cgroups.Limits
}

// buildError is a build's own failure, as opposed to ours.
type buildError struct {
	exitCode int
	cause    string
}

func (e *buildError) Error() string { return e.cause }

// addCached adds a layer to root if the cache has it.
func (r *Runner) addCached(root *root, spec imagefs.LayerSpec) bool {
	layer, ok := r.images.CachedLayer(spec)
	if ok {
		root.add(layer)
	}
	return ok
}

// buildLayer adds a layer to root, and returns the log of its build. Callers who want the same share one.
func (r *Runner) buildLayer(ctx context.Context, root *root, bd build, progress io.Writer) (log string, built bool, err error) {
	j := r.journals.join(bd.layer.Key)
	stop := j.follow(progress)
	below := *root // the build may outlive this caller, who goes on to change root
	below.hold()
	hand := make(chan struct{}, 1) // whoever takes the token releases below
	hand <- struct{}{}
	layer, built, err := r.images.Layer(ctx, bd.layer, func(ctx context.Context, dst string) error {
		select {
		case <-hand:
			defer below.release()
			return r.runBuild(ctx, &below, bd, j, dst)
		default:
			return context.Canceled
		}
	})
	select {
	case <-hand:
		below.release()
	default:
	}
	stop()
	log = r.journals.leave(bd.layer.Key)
	if err == nil {
		root.add(layer)
	}
	return log, built, err
}

func (r *Runner) runBuild(ctx context.Context, below *root, bd build, log io.Writer, dst string) error {
	start := r.startBox
	if bd.network { // one install is often followed by another, where a warm-up is not
		start = r.pool.take
	}
	b, err := start(spec{root: below.key, role: bd.role, network: bd.network}, below)
	if err != nil {
		return err
	}
	defer r.pool.discard(b)
	for name, content := range bd.plan.Files {
		if err := b.code.WriteFile(name, strings.NewReader(content), 0o644); err != nil {
			return err
		}
	}
	limit, env := r.Config.InstallTimeout, merge(b.env, bd.plan.Env)
	deadline := time.Now().Add(limit)
	for _, step := range bd.plan.Steps {
		c := container.Command{Dir: workspace.MountPoint, Args: step, Env: env}
		o, err := b.run(ctx, c, stage{limits: bd.limits, timeout: time.Until(deadline), stdout: log, stderr: log})
		switch {
		case err != nil:
			return err
		case o.Reason == TimedOut:
			return &buildError{o.ExitCode, fmt.Sprintf("install_timeout of %v was reached", limit)}
		case o.ExitCode != 0:
			return &buildError{o.ExitCode, o.cause()}
		}
	}
	b.Stop()
	if b.diskUsage() > b.diskLimit() {
		return &buildError{1, b.outOfDisk().message}
	}
	return os.Rename(b.Upper, dst)
}

package runner

import (
	"context"
	"errors"
	"net/url"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/sandboxd/sandboxd/internal/imagefs"
	"github.com/sandboxd/sandboxd/internal/language"
)

// addDeps adds the operator's packages for the language, and over them the job's.
func (t *task) addDeps(ctx context.Context, root *root) error {
	r := t.runner
	base := r.packages[t.lang]
	if base.Empty() && t.deps.Empty() {
		return nil
	}
	start := time.Now()
	defer r.stats.spent("install", start)
	t.result.Install = &Install{Cached: true}
	defer func() { t.result.Install.DurationMS = time.Since(start).Milliseconds() }()

	over := ""
	if !base.Empty() {
		// These never expire: a job that asked for nothing must not wait for an install, or fail with one.
		if err := t.install(ctx, root, layerRequest{Request: language.Request{Deps: base}}); err != nil {
			return err
		}
		over = root.layers[0].ID
	}
	if t.deps.Empty() {
		return nil
	}
	own := layerRequest{Request: language.Request{Deps: t.deps, Base: base.Packages}, variables: pairs(t.registry), over: over}
	if !t.lang.PackageManager().Pinned(t.deps) {
		own.ttl = r.Config.UnpinnedTTL
	}
	err := t.install(ctx, root, own)
	root.hasDeps = err == nil
	return err
}

// layerRequest is one install. It holds all of the job that the install gets to see.
type layerRequest struct {
	language.Request
	variables []string
	over      string // the layer of the operator's packages
	ttl       time.Duration
}

// install leaves the warm-up out of the key: that changes how fast an install is, not what it gives.
func (t *task) install(ctx context.Context, root *root, req layerRequest) error {
	r, in, env := t.runner, t.lang.PackageManager(), pairs(t.lang.Env)
	var mirrors []string
	for _, kind := range in.Mirrors {
		mirrors = append(mirrors, withoutCredentials(r.Config.Mirrors[kind]))
	}
	bd := build{role: forLayer, network: r.Config.InstallNetwork == bridge, limits: r.limits(), layer: imagefs.LayerSpec{
		Key:   layerKey([]string{root.image.Digest, in.Name, req.over, req.File}, req.Packages, req.Imports, req.variables, mirrors, env),
		Image: root.image.Digest, TTL: req.ttl,
	}}
	if r.addCached(root, bd.layer) {
		r.stats.count(&r.stats.LayerHits)
		return nil
	}
	r.stats.count(&r.stats.LayerMisses)

	image, err := os.OpenRoot(root.image.Root)
	if err != nil {
		return err
	}
	defer image.Close()
	req.Image, req.Mirror, req.CABundle = image.FS(), r.policy.MirrorURL, caBundlePath
	if bd.plan, err = in.Plan(req.Request); err != nil {
		return invalid("%v", err)
	}
	bd.plan.Env = slices.Concat(env, bd.plan.Env, req.variables)
	bd.layer.Description = describe(in, req.Deps)
	if in.Privileged {
		bd.role = forSystemLayer
	}

	var log string
	var built bool
	err = t.share(ctx, bd.layer.Key, func() (err error) {
		log, built, err = r.buildLayer(ctx, root, bd, t.Progress)
		return err
	})
	t.result.Install.Log += log
	t.result.Install.Cached = t.result.Install.Cached && !built && err == nil
	if failure, ok := errors.AsType[*buildError](err); ok && !bd.network {
		return &buildError{failure.exitCode, failure.cause + "; install_network is none"}
	}
	return err
}

func describe(in *language.Installer, deps language.Deps) string {
	words := []string{in.Name + ":"}
	for _, name := range slices.Concat(deps.Packages, deps.Imports) {
		if before, _, isURL := strings.Cut(name, "://"); isURL { // it may hold a token
			name = before + "://…"
		}
		words = append(words, name)
	}
	if deps.File != "" {
		words = append(words, in.FileName)
	}
	return strings.Join(words, " ")
}

// withoutCredentials lets a mirror's password change without every layer being made again.
func withoutCredentials(mirror string) string {
	u, err := url.Parse(mirror)
	if err != nil {
		return mirror
	}
	u.User = nil
	return u.String()
}

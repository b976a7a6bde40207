package runner

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"strings"
	"time"

	"github.com/sandboxd/sandboxd/internal/cgroups"
	"github.com/sandboxd/sandboxd/internal/imagefs"
	"github.com/sandboxd/sandboxd/internal/language"
)

const (
	// retryWarmUp is how long a warm-up that failed is left alone.
	retryWarmUp = time.Hour
	// maxWarmUpShare is how many jobs' limits one warm-up may have.
	maxWarmUpShare = 4
	// notFound is the exit code for a program that is not there.
	notFound = 127
)

// warmUpLayer names a language's warm-up of an image.
func warmUpLayer(root *root, lang *language.Language) imagefs.LayerSpec {
	return imagefs.LayerSpec{Image: root.image.Digest, Key: layerKey([]string{root.image.Digest}, lang.WarmUp, pairs(lang.Env)), Description: "warm-up"}
}

// failureOf names the empty layer that stands for a warm-up's failure.
func failureOf(warmUp imagefs.LayerSpec) imagefs.LayerSpec {
	return imagefs.LayerSpec{Image: warmUp.Image, Key: layerKey([]string{warmUp.Key}), Description: "failed warm-up", TTL: retryWarmUp}
}

// needsWarmUp adds the layer to root if the cache has it.
func (r *Runner) needsWarmUp(root *root, lang *language.Language) bool {
	if len(lang.WarmUp) == 0 {
		return false
	}
	root.warm = r.addCached(root, warmUpLayer(root, lang))
	return !root.warm
}

// addWarmUp adds the warm-up layer if it can be had. A server does not wait for it, and no job fails for want of it.
func (r *Runner) addWarmUp(ctx context.Context, root *root, lang *language.Language, progress io.Writer) {
	if !r.needsWarmUp(root, lang) {
		return
	}
	done := warmUpLayer(root, lang)
	if layer, ok := r.images.CachedLayer(failureOf(done)); ok {
		layer.Release()
		return
	}
	if !r.Serving {
		r.warmUp(ctx, root, lang, progress)
		return
	}
	if _, begun := r.warming.LoadOrStore(done.Key, true); begun {
		return
	}
	own := *root
	own.hold()
	r.background.Go(func() {
		defer r.warming.Delete(done.Key)
		defer own.release()
		if own.guest { // its code runs on after the job, so these neither queue nor delay the operator's
			select {
			case r.guestTurn <- struct{}{}:
				r.warmUp(r.life, &own, lang, nil)
				<-r.guestTurn
			default:
			}
			return
		}
		select {
		case r.warmTurn <- struct{}{}:
			r.warmUp(r.life, &own, lang, nil)
			<-r.warmTurn
		case <-r.life.Done():
		}
	})
}

// warmUp makes the layer now, unless it is there, and adds it to root.
func (r *Runner) warmUp(ctx context.Context, root *root, lang *language.Language, progress io.Writer) {
	if !r.needsWarmUp(root, lang) {
		return
	}
	done := warmUpLayer(root, lang)
	start := time.Now()
	say(progress, fmt.Sprintf("Warming up %s, once for this image...\n", lang.Name))
	bd := build{layer: done, role: forLayer, limits: r.limits(), plan: language.Plan{Env: pairs(lang.Env), Steps: []language.Command{lang.WarmUp}}}
	if !r.Serving { // somebody is waiting, and no job needs the cores: take those of several jobs
		share := min(max(runtime.NumCPU()/r.cores(), 1), maxWarmUpShare)
		bd.limits = cgroups.Limits{Memory: bd.limits.Memory * int64(share), CPUs: bd.limits.CPUs * float64(share), Pids: bd.limits.Pids * share}
		bd.plan.Env = append(bd.plan.Env, threadVars(r.cores()*share)...)
	}
	log, _, err := r.buildLayer(ctx, root, bd, nil)
	if root.warm = err == nil; root.warm {
		say(progress, fmt.Sprintf("Warmed up in %v\n", time.Since(start).Round(100*time.Millisecond)))
		return
	}
	if ctx.Err() != nil {
		return
	}
	if root.guest { // a caller's program wrote it
		log = ""
	}
	// The exec image is only guessed to have Python.
	if failure, ok := errors.AsType[*buildError](err); !ok || failure.exitCode != notFound || lang != r.exec {
		r.Log.Warn("the warm-up failed, so this image's jobs will be slower", "language", lang.Name, "image", root.image.Digest,
			"error", err, "output", strings.TrimSpace(log[max(len(log)-500, 0):]))
	}
	// If even this fails, the next job just tries again.
	if layer, _, err := r.images.Layer(ctx, failureOf(done), func(_ context.Context, dst string) error { return os.Mkdir(dst, 0o755) }); err == nil {
		layer.Release()
	}
}

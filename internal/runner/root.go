package runner

import (
	"cmp"
	"context"
	"errors"
	"io"
	"slices"
	"strings"
	"time"

	"github.com/sandboxd/sandboxd/internal/imagefs"
	"github.com/sandboxd/sandboxd/internal/language"
	"github.com/sandboxd/sandboxd/internal/workspace"
)

// root is an image and the layers over it, all held in the cache. It does not change once a sandbox has it.
type root struct {
	image  *imagefs.Image   // nil only for a probe
	layers []*imagefs.Layer // the topmost first
	key    string
	warm   bool
	// guest means that a caller named the image, and the operator does not list it. With hasDeps, the job's packages are on top.
	guest, hasDeps bool
}

func (r *root) add(layer *imagefs.Layer) {
	r.layers, r.key = append([]*imagefs.Layer{layer}, r.layers...), r.key+" "+layer.ID
}

func (r *root) hold() {
	if r.image != nil {
		r.image.Hold()
	}
	for _, layer := range r.layers {
		layer.Hold()
	}
}

func (r *root) release() {
	if r.image != nil {
		r.image.Release()
	}
	for _, layer := range r.layers {
		layer.Release()
	}
}

func (r *root) dirs() (dirs []string) {
	for _, layer := range r.layers {
		dirs = append(dirs, layer.Root)
	}
	if r.image != nil {
		dirs = append(dirs, r.image.Root)
	}
	return dirs
}

func (r *root) env() []string {
	if r.image == nil {
		return nil
	}
	return slices.DeleteFunc(slices.Clone(r.image.Env), func(variable string) bool { return strings.Index(variable, "=") < 1 })
}

func (r *root) user() string {
	if r.image == nil {
		return ""
	}
	return r.image.User
}

// readFile returns the topmost regular file of that name, or nil. Untrusted code made the layers, so it goes by descriptor.
func (r *root) readFile(name string) []byte {
	for _, path := range r.dirs() {
		if dir, err := workspace.OpenDir(path, -1, -1); err == nil {
			data, err := dir.ReadFile(name, 1<<20)
			if _ = dir.Close(); err == nil {
				return data
			}
		}
	}
	return nil
}

// prepareRoot gets the job's image and layers. It returns no root and no error if the install failed, which is a result.
func (t *task) prepareRoot(ctx context.Context) (*root, error) {
	start := time.Now()
	root, err := t.pullImage(ctx)
	if err != nil {
		return nil, err
	}
	t.runner.stats.spent("image", start)
	return t.addLayers(ctx, root)
}

// addLayers returns root, or else releases it.
func (t *task) addLayers(ctx context.Context, root *root) (*root, error) {
	t.runner.addWarmUp(ctx, root, t.lang, t.Progress)
	err := t.addDeps(ctx, root)
	if err == nil {
		return root, nil
	}
	root.release()
	if failure, ok := errors.AsType[*buildError](err); ok {
		t.result.Outcome = Outcome{
			ExitCode: failure.exitCode, Reason: InstallFailed, Message: "Installing the dependencies failed: " + failure.cause,
			Stderr: t.result.Install.Log,
		}
		return nil, nil
	}
	return nil, err
}

// pullImage holds an image that a caller named to the caller's rules.
func (t *task) pullImage(ctx context.Context) (*root, error) {
	r, named := t.runner, strings.TrimSpace(t.Image)
	pull := imagefs.Pull{Policy: r.Config.PullPolicy, Progress: t.Progress}
	if named != "" && !t.Trusted && len(r.languagesOf(named)) == 0 {
		listed := imagefs.Match(r.Config.AllowedImages, named)
		if !listed && len(r.Config.AllowedImages) > 0 {
			return nil, invalid("image %.200q is not in allowed_images", named)
		}
		pull.Dial, pull.Anonymous = r.policy.Dial, !listed
	}
	root, err := t.fetch(ctx, cmp.Or(named, t.lang.Image), pull)
	switch {
	case err == nil:
		root.guest = pull.Anonymous
	case errors.Is(err, imagefs.ErrNoSpace):
		err = refusal{workspace.ErrQuota, err.Error()}
	case named != "" && !errors.Is(err, imagefs.ErrUnavailable) && !errors.Is(err, errPullTimeout) && !errors.Is(err, ErrBusy):
		err = invalid("%v", err) // trying again would not help
	}
	return root, err
}

// fetch lends the job's slot out only for an image that is not here.
func (t *task) fetch(ctx context.Context, ref string, pull imagefs.Pull) (*root, error) {
	r := t.runner
	root, err := r.getImage(ctx, ref, imagefs.Pull{Policy: imagefs.PullNever, Anonymous: pull.Anonymous})
	if pull.Policy == imagefs.PullNever || err == nil && pull.Policy != imagefs.PullAlways {
		return root, err
	}
	if err == nil {
		root.release()
		return r.getImage(ctx, ref, pull)
	}
	err = t.share(ctx, ref, func() (err error) {
		root, err = r.getImage(ctx, ref, pull)
		return err
	})
	if err != nil && root != nil {
		root.release()
	}
	return root, err
}

func (r *Runner) getImage(ctx context.Context, ref string, pull imagefs.Pull) (*root, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, r.Config.PullTimeout, errPullTimeout)
	defer cancel()
	image, err := r.images.Get(ctx, ref, pull)
	if err != nil {
		if errors.Is(context.Cause(ctx), errPullTimeout) {
			err = errors.Join(errPullTimeout, err)
		}
		return nil, err
	}
	return &root{image: image, key: image.Digest}, nil
}

var errPullTimeout = errors.New("the pull took longer than pull_timeout")

// Pull fetches an image, or a language's, and makes the layers that its jobs would otherwise wait for.
func (r *Runner) Pull(ctx context.Context, refOrLanguage string, progress io.Writer) error {
	ref := refOrLanguage
	if lang, err := r.languages.Lookup(ref); err == nil {
		ref = lang.Image
	}
	pull := imagefs.Pull{Policy: imagefs.PullAlways, Progress: progress}
	if r.Config.PullPolicy == imagefs.PullNever { // the image was loaded, and only its layers are wanted
		pull.Policy = imagefs.PullNever
	}
	image, err := r.getImage(ctx, ref, pull)
	if err != nil {
		return err
	}
	defer image.release()
	for _, lang := range r.languagesOf(ref) {
		if err := r.makeLayers(ctx, *image, lang, progress); err != nil {
			return err
		}
	}
	return nil
}

// languagesOf lists the languages that run in an image, however its name is spelt.
func (r *Runner) languagesOf(ref string) []*language.Language {
	name, err := imagefs.Normalize(ref)
	return slices.DeleteFunc(append(r.languages.All(), r.exec), func(lang *language.Language) bool {
		own, _ := imagefs.Normalize(lang.Image)
		return err != nil || own != name
	})
}

func (r *Runner) makeLayers(ctx context.Context, image root, lang *language.Language, progress io.Writer) error {
	image.hold()
	defer image.release()
	r.warmUp(ctx, &image, lang, progress)
	t := &task{Job: &Job{Progress: progress}, runner: r, lang: lang}
	return t.addDeps(ctx, &image)
}

package imagefs

import (
	"fmt"
	"path/filepath"
	"runtime"
	"slices"
	"testing"

	it "github.com/sandboxd/sandboxd/internal/imagefs/imagetest"
)

func saved(t *testing.T, data []byte) string {
	return filepath.Join(it.WriteDir(t, it.File("saved", string(data))), "saved")
}

// dockerSave is the format before Docker 25, with the second layer stored as a link to the first.
func dockerSave(layer []byte, tags string) entries {
	image := it.Build(runtime.GOARCH, "", layer, layer)
	return entries{
		it.File("a/layer.tar", string(layer)), it.Symlink("b/layer.tar", "../a/layer.tar"), it.File("c.json", string(image.Config)),
		it.File("manifest.json", fmt.Sprintf(`[{"Config":"c.json","RepoTags":%s,"Layers":["a/layer.tar","b/layer.tar"]}]`, tags)),
	}
}

func TestLoad(t *testing.T) {
	layer := it.Tar(it.File("f", "loaded"))
	layout := it.Index(it.Build(otherArch(), "gzip"), it.New(layer)).Layout("me/app:1")
	gzipLayer := dockerSave(layer, `["me/app:1"]`)
	gzipLayer[0] = it.File("a/layer.tar", string(it.Gzip(layer)))
	for name, path := range map[string]string{
		"layout directory":  it.WriteDir(t, layout...),
		"layout tar":        saved(t, it.Tar(layout...)),
		"layout tar.zst":    saved(t, it.Zstd(it.Tar(layout...))),
		"docker tar":        saved(t, it.Tar(dockerSave(layer, `["me/app:1"]`)...)),
		"docker tar.gz":     saved(t, it.Gzip(it.Tar(dockerSave(layer, `["me/app:1"]`)...))),
		"docker gzip layer": saved(t, it.Tar(gzipLayer...)),
	} {
		t.Run(name, func(t *testing.T) {
			s := newStore(t)
			for given, want := range map[string]string{"": "docker.io/me/app:1", "other": "docker.io/library/other:latest"} {
				loaded, err := s.Load(t.Context(), path, given, nil)
				check(t, err)
				if len(loaded) != 1 || loaded[0].Name != want {
					t.Errorf("loaded %v, want %s", loaded, want)
				}
				wantFetch(t, s, want, Pull{Policy: PullNever}, "loaded")
				wantIs(t, fetchError(s, want, Pull{Policy: PullNever, Anonymous: true}), ErrNotFound)
			}
		})
	}
}

func TestLoadRefusals(t *testing.T) {
	layer := it.Tar(it.File("f", "x"))
	good := it.Tar(dockerSave(layer, `["app:1"]`)...)
	swapped := dockerSave(layer, `["app:1"]`)
	swapped[0] = it.File("a/layer.tar", string(it.Tar(it.File("f", "y"))))
	image := it.New(layer)
	incomplete := slices.DeleteFunc(image.Layout("app:1"), func(e it.Entry) bool { return e.Content == string(image.Layers[0]) })
	escaping := it.WriteDir(t, it.File("in/manifest.json", `[{"Config":"../c.json"}]`), it.File("c.json", "{}"))
	for refusal, path := range map[string]string{
		"no such file":          filepath.Join(t.TempDir(), "missing"),
		"not a valid tar":       saved(t, []byte(it.Noise(5000))),
		"unexpected EOF":        saved(t, good[:len(good)/3]),
		"neither an OCI layout": saved(t, layer),
		"wrong digest":          saved(t, it.Tar(swapped...)),
		"does not exist":        saved(t, it.Tar(incomplete...)),
		"has no name":           it.WriteDir(t, image.Layout("latest")...),
		"bad image reference":   saved(t, it.Tar(dockerSave(layer, `["../x"]`)...)),
		"it is built for":       it.WriteDir(t, it.Build(otherArch(), "").Layout("app:1")...),
		"escapes":               filepath.Join(escaping, "in"),
		"max_image_bytes":       saved(t, it.Gzip(make([]byte, 2<<20))),
	} {
		t.Run(refusal, func(t *testing.T) {
			s := newStore(t, func(o *Options) { o.MaxImageBytes = 1 << 20 })
			_, err := s.Load(t.Context(), path, "", nil)
			wantError(t, err, refusal)
			wantEmpty(t, s)
		})
	}
}

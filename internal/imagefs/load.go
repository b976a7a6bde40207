package imagefs

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"runtime"
	"slices"
	"strings"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"golang.org/x/sys/unix"
)

// Loaded is a name that Load gave to an image.
type Loaded struct {
	Name   string `json:"name"`
	Digest string `json:"digest"`
}

// savedImage is one image of an archive.
type savedImage struct {
	recipe
	names []string
}

// Load adds the images of a "docker save" archive or an OCI layout. The path is a directory, a tar
// file, plain or compressed, or "-" for standard input. A name, if given, replaces the archive's own.
func (s *Store) Load(ctx context.Context, path, name string, progress io.Writer) ([]Loaded, error) {
	loaded, err := s.load(ctx, path, name, progress)
	if err != nil {
		return loaded, fmt.Errorf("load %s: %w", path, err)
	}
	s.Trim()
	return loaded, nil
}

func (s *Store) load(ctx context.Context, path, name string, progress io.Writer) (loaded []Loaded, err error) {
	work, err := s.scratch()
	if err != nil {
		return nil, err
	}
	defer work.discard()
	from, err := s.openArchive(ctx, work, path)
	if err != nil {
		return nil, err
	}
	defer from.close()
	images, err := from.images(ctx)
	if err == nil {
		err = settleNames(images, name)
	}
	for i := 0; i < len(images) && err == nil; i++ {
		if err = s.loadImage(ctx, work, images[i], progress); err == nil {
			for _, name := range images[i].names {
				loaded = append(loaded, Loaded{name, digestPrefix + images[i].id})
			}
		}
	}
	return loaded, err
}

// settleNames gives each image its full names, before anything is unpacked.
func settleNames(images []savedImage, override string) (err error) {
	if len(images) == 0 {
		return errors.New("it holds no image")
	}
	for i := range images {
		image := &images[i]
		switch {
		case override != "" && image.id != images[0].id:
			return errors.New("it holds several images, and one name cannot stand for them all")
		case override != "":
			image.names = []string{override}
		case len(image.names) == 0:
			return errors.New("an image in it has no name; give one")
		}
		for j, name := range image.names {
			if image.names[j], err = Normalize(name); err != nil {
				return err
			}
		}
	}
	return nil
}

func (s *Store) loadImage(ctx context.Context, work *staging, image savedImage, progress io.Writer) error {
	t, err := s.hold(image.id)
	if errors.Is(err, fs.ErrNotExist) {
		t, err = s.unpack(ctx, work, image.recipe, newProgress(progress, "Loading", image.names[0]))
	}
	if err != nil {
		return err
	}
	defer t.Release()
	for _, name := range image.names {
		if err := s.bind(label{operatorScope, name}, t, work); err != nil {
			return err
		}
	}
	// A pulled image that a power cut damages is pulled again, but the archive may be gone by then.
	return unix.Syncfs(work.lock.fd)
}

// images prefers the OCI index, which gives an image the digest that it has in a registry.
func (a *archive) images(ctx context.Context) ([]savedImage, error) {
	index, err := a.read("index.json", "")
	if err == nil {
		return a.layoutImages(ctx, index)
	} else if !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	manifest, err := a.read("manifest.json", "")
	if errors.Is(err, fs.ErrNotExist) {
		return nil, errors.New(`neither an OCI layout nor a "docker save" archive: it has no index.json or manifest.json`)
	} else if err != nil {
		return nil, err
	}
	return a.dockerImages(manifest)
}

func (a *archive) layoutImages(ctx context.Context, data []byte) ([]savedImage, error) {
	var index document
	if err := json.Unmarshal(data, &index); err != nil {
		return nil, fmt.Errorf("read index.json: %w", err)
	}
	// Entries of one name are one image for several platforms.
	var names []string
	byName := map[string][]v1.Descriptor{}
	for _, d := range index.Manifests {
		name := d.Annotations["io.containerd.image.name"]
		if name == "" {
			name = d.Annotations["org.opencontainers.image.ref.name"]
		}
		if !slices.Contains(names, name) {
			names = append(names, name)
		}
		byName[name] = append(byName[name], d)
	}
	images := make([]savedImage, len(names))
	for i, name := range names {
		var err error
		if images[i].recipe, err = a.layoutRecipe(ctx, byName[name]); err != nil {
			return nil, err
		}
		if strings.ContainsAny(name, "/:") { // otherwise it is only a tag
			images[i].names = []string{name}
		}
	}
	return images, nil
}

func (a *archive) layoutRecipe(ctx context.Context, platforms []v1.Descriptor) (recipe, error) {
	chosen, err := choosePlatform(platforms, runtime.GOARCH)
	if err != nil {
		return recipe{}, err
	}
	manifest, err := a.manifest(ctx, chosen.Digest.String())
	if err == nil {
		manifest, err = forThisMachine(ctx, a, manifest)
	}
	if err != nil {
		return recipe{}, err
	}
	return readRecipe(ctx, a, manifest)
}

func (a *archive) dockerImages(data []byte) ([]savedImage, error) {
	var listed []struct {
		Config           string
		RepoTags, Layers []string
	}
	if err := json.Unmarshal(data, &listed); err != nil {
		return nil, fmt.Errorf("read manifest.json: %w", err)
	}
	images := make([]savedImage, len(listed))
	for i, item := range listed {
		r, err := a.dockerRecipe(item.Config, item.Layers)
		if err != nil {
			return nil, err
		}
		images[i] = savedImage{r, item.RepoTags}
	}
	return images, nil
}

// dockerRecipe has no manifest to go by, so the configuration names the image and vouches for its layers.
func (a *archive) dockerRecipe(configName string, layerNames []string) (recipe, error) {
	data, err := a.read(configName, "")
	if err != nil {
		return recipe{}, err
	}
	r := recipe{id: treeID(data)}
	if r.config, err = parseConfig(data); err != nil {
		return r, err
	}
	digests := r.config.RootFS.DiffIDs
	if len(digests) != len(layerNames) {
		return r, fmt.Errorf("manifest.json lists %d layers, and the configuration %d", len(layerNames), len(digests))
	}
	for i, name := range layerNames {
		member, size, err := a.open(name)
		if err != nil {
			return r, err
		}
		_ = member.Close()
		open := func(context.Context) (io.ReadCloser, error) {
			member, _, err := a.open(name)
			return member, err
		}
		r.layers = append(r.layers, layerBlob{open: open, size: size, digest: digests[i], digestOfTar: true})
	}
	return r, nil
}

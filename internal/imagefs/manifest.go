package imagefs

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"io"
	"runtime"
	"slices"
	"strings"

	v1 "github.com/google/go-containerregistry/pkg/v1"
)

const (
	maxDocumentBytes = 4 << 20 // a manifest, a configuration or a token
	maxLayers        = 256
	maxIndexDepth    = 4
)

// source is where an image's parts come from: a registry or an OCI layout.
type source interface {
	// manifest returns a manifest or an index, checked against the digest.
	manifest(ctx context.Context, digest string) ([]byte, error)
	// blob opens a layer or a configuration, unchecked.
	blob(ctx context.Context, digest v1.Hash) (io.ReadCloser, error)
}

// document is an index or a manifest. Its fields say which: registries' media types are not reliable.
type document struct {
	Manifests []v1.Descriptor `json:"manifests"`
	Config    v1.Descriptor   `json:"config"`
	Layers    []v1.Descriptor `json:"layers"`
}

// imageConfig is the part of an image's configuration that matters here.
type imageConfig struct {
	OS           string `json:"os"`
	Architecture string `json:"architecture"`
	Config       struct {
		Env  []string
		User string
	} `json:"config"`
	RootFS v1.RootFS `json:"rootfs"`
}

// recipe is all that unpacking an image takes.
type recipe struct {
	id     string
	config imageConfig
	layers []layerBlob
}

// layerBlob is one layer, as stored.
type layerBlob struct {
	open   func(context.Context) (io.ReadCloser, error)
	size   int64
	digest v1.Hash
	// digestOfTar says that the digest is of the decompressed bytes.
	digestOfTar bool
}

func treeID(document []byte) string {
	sum := sha256.Sum256(document)
	return hex.EncodeToString(sum[:])
}

// forThisMachine follows indexes down to the manifest for the machine's architecture.
func forThisMachine(ctx context.Context, src source, data []byte) ([]byte, error) {
	for range maxIndexDepth {
		var doc document
		if err := json.Unmarshal(data, &doc); err != nil {
			return nil, fmt.Errorf("read the manifest: %w", err)
		}
		if doc.Manifests == nil {
			return data, nil
		}
		chosen, err := choosePlatform(doc.Manifests, runtime.GOARCH)
		if err != nil {
			return nil, err
		}
		if data, err = src.manifest(ctx, chosen.Digest.String()); err != nil {
			return nil, err
		}
	}
	return nil, fmt.Errorf("indexes are nested more than %d deep", maxIndexDepth)
}

// choosePlatform prefers the variant that every processor of the architecture runs, then any variant,
// then an entry that does not say what it is for.
func choosePlatform(manifests []v1.Descriptor, arch string) (v1.Descriptor, error) {
	baseline := map[string]string{"amd64": "v1", "arm64": "v8", "arm": "v7"}[arch]
	ours := func(d v1.Descriptor) bool {
		return d.Platform != nil && d.Platform.OS == "linux" && d.Platform.Architecture == arch
	}
	for _, fits := range []func(v1.Descriptor) bool{
		func(d v1.Descriptor) bool {
			return ours(d) && (d.Platform.Variant == "" || d.Platform.Variant == baseline)
		},
		ours,
		func(d v1.Descriptor) bool { return d.Platform == nil },
	} {
		if i := slices.IndexFunc(manifests, fits); i >= 0 {
			return manifests[i], nil
		}
	}
	var offered []string
	for _, d := range manifests {
		if d.Platform.OS != "unknown" { // an attestation
			offered = append(offered, d.Platform.String())
		}
	}
	return v1.Descriptor{}, fmt.Errorf("%w for linux/%s; it is built for %.200q", ErrNotFound, arch, strings.Join(offered, ", "))
}

func readRecipe(ctx context.Context, src source, manifest []byte) (recipe, error) {
	r := recipe{id: treeID(manifest)}
	var doc document
	if err := json.Unmarshal(manifest, &doc); err != nil {
		return r, fmt.Errorf("read the manifest: %w", err)
	}
	if !doc.Config.MediaType.IsConfig() {
		return r, fmt.Errorf("not an OCI or Docker schema 2 image: its configuration has type %.100q", doc.Config.MediaType)
	}
	blob, err := src.blob(ctx, doc.Config.Digest)
	if err != nil {
		return r, err
	}
	data, err := readDocument(blob, doc.Config.Digest.String())
	if err == nil {
		r.config, err = parseConfig(data)
	}
	for _, layer := range doc.Layers {
		open := func(ctx context.Context) (io.ReadCloser, error) { return src.blob(ctx, layer.Digest) }
		r.layers = append(r.layers, layerBlob{open: open, size: layer.Size, digest: layer.Digest})
	}
	return r, err
}

func parseConfig(data []byte) (imageConfig, error) {
	var c imageConfig
	if err := json.Unmarshal(data, &c); err != nil {
		return c, fmt.Errorf("read the image's configuration: %w", err)
	}
	if c.OS != "" && c.OS != "linux" || c.Architecture != "" && c.Architecture != runtime.GOARCH {
		return c, fmt.Errorf("%w for linux/%s; it is built for %.100q", ErrNotFound, runtime.GOARCH, c.OS+"/"+c.Architecture)
	}
	return c, nil
}

// readDocument reads and closes something small, and checks its digest unless that is empty.
func readDocument(body io.ReadCloser, digest string) ([]byte, error) {
	defer func() { _ = body.Close() }()
	var r io.Reader = body
	if digest != "" {
		want, err := v1.NewHash(digest)
		if err != nil {
			return nil, err
		}
		r = verify(r, want)
	}
	return io.ReadAll(limit(r, maxDocumentBytes, errLargeDocument))
}

var errLargeDocument = fmt.Errorf("%w: a manifest, configuration or token is over 4 MiB", ErrTooLarge)

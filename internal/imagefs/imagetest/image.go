// Package imagetest makes small images for tests, and serves them.
//
// It writes the formats out by hand, so that tests do not share a library's reading of them with
// the code under test.
package imagetest

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"maps"
	"math/rand/v2"
	"runtime"
	"slices"
	"time"

	"github.com/klauspost/compress/zstd"
)

// ModTime is the mtime of every entry that is given no other.
var ModTime = time.Date(2020, 2, 3, 4, 5, 6, 0, time.UTC)

// Entry is one member of a tar archive.
type Entry struct {
	tar.Header
	Content string
}

// Special is an entry without content.
func Special(kind byte, name string) Entry {
	return Entry{Header: tar.Header{Typeflag: kind, Name: name, Mode: 0o644, ModTime: ModTime}}
}

// File is a regular file, or a whiteout if so named.
func File(name, content string) Entry {
	e := Special(tar.TypeReg, name)
	e.Content, e.Size = content, int64(len(content))
	return e
}

// Dir is a directory.
func Dir(name string) Entry { return Special(tar.TypeDir, name+"/").WithMode(0o755) }

// Symlink is a symbolic link.
func Symlink(name, target string) Entry {
	e := Special(tar.TypeSymlink, name)
	e.Linkname = target
	return e
}

// Link is a hard link.
func Link(name, target string) Entry {
	e := Special(tar.TypeLink, name)
	e.Linkname = target
	return e
}

// WithMode sets the mode.
func (e Entry) WithMode(mode int64) Entry {
	e.Mode = mode
	return e
}

// WithOwner sets the ids.
func (e Entry) WithOwner(uid, gid int) Entry {
	e.Uid, e.Gid = uid, gid
	return e
}

// WithXattrs sets extended attributes, each to "y".
func (e Entry) WithXattrs(names ...string) Entry {
	e.PAXRecords = map[string]string{}
	for _, name := range names {
		e.PAXRecords["SCHILY.xattr."+name] = "y"
	}
	return e
}

// Noise is the same n incompressible bytes every time.
func Noise(n int) string {
	data := make([]byte, n)
	must(rand.NewChaCha8([32]byte{}).Read(data))
	return string(data)
}

// Tar archives the entries.
func Tar(entries ...Entry) []byte {
	var out bytes.Buffer
	w := tar.NewWriter(&out)
	for _, e := range entries {
		must(0, w.WriteHeader(&e.Header))
		must(w.Write([]byte(e.Content)))
	}
	must(0, w.Close())
	return out.Bytes()
}

// Gzip compresses data.
func Gzip(data []byte) []byte {
	var out bytes.Buffer
	w := must(gzip.NewWriterLevel(&out, gzip.BestSpeed))
	must(w.Write(data))
	must(0, w.Close())
	return out.Bytes()
}

// Zstd compresses data.
func Zstd(data []byte) []byte { return must(zstd.NewWriter(nil)).EncodeAll(data, nil) }

// Digest is how an image refers to data.
func Digest(data []byte) string { return fmt.Sprintf("sha256:%x", sha256.Sum256(data)) }

// Image is a manifest or an index, with everything that it refers to.
type Image struct {
	Manifest  []byte
	MediaType string
	Config    []byte
	Layers    [][]byte
	// Children are an index's images.
	Children []Image
	platform *platform
}

type platform struct {
	OS           string `json:"os"`
	Architecture string `json:"architecture"`
}

type descriptor struct {
	MediaType   string            `json:"mediaType"`
	Digest      string            `json:"digest"`
	Size        int               `json:"size"`
	Platform    *platform         `json:"platform,omitempty"`
	Annotations map[string]string `json:"annotations,omitempty"`
}

const (
	manifestType = "application/vnd.oci.image.manifest.v1+json"
	indexType    = "application/vnd.oci.image.index.v1+json"
)

// New makes an image for this machine of tar archives, which it stores with gzip.
func New(tars ...[]byte) Image { return Build(runtime.GOARCH, "gzip", tars...) }

// Build makes an image whose user is "app" and whose environment is FROM=image. The compression is
// "gzip", "zstd" or "".
func Build(arch, compression string, tars ...[]byte) Image {
	image := Image{MediaType: manifestType, platform: &platform{"linux", arch}}
	layers, diffIDs := []descriptor{}, []string{}
	for _, data := range tars {
		diffIDs = append(diffIDs, Digest(data))
		mediaType := "application/vnd.oci.image.layer.v1.tar"
		if compress := map[string]func([]byte) []byte{"gzip": Gzip, "zstd": Zstd}[compression]; compress != nil {
			data, mediaType = compress(data), mediaType+"+"+compression
		}
		image.Layers = append(image.Layers, data)
		layers = append(layers, descriptor{MediaType: mediaType, Digest: Digest(data), Size: len(data)})
	}
	image.Config = fmt.Appendf(nil, `{"os":"linux","architecture":%q,"config":{"Env":["FROM=image"],"User":"app"},"rootfs":{"type":"layers","diff_ids":%s}}`,
		arch, must(json.Marshal(diffIDs)))
	config := descriptor{MediaType: "application/vnd.oci.image.config.v1+json", Digest: Digest(image.Config), Size: len(image.Config)}
	image.Manifest = fmt.Appendf(nil, `{"schemaVersion":2,"mediaType":%q,"config":%s,"layers":%s}`,
		manifestType, must(json.Marshal(config)), must(json.Marshal(layers)))
	return image
}

// Index makes a multi-platform image.
func Index(children ...Image) Image {
	var listed []descriptor
	for _, child := range children {
		listed = append(listed, child.descriptor())
	}
	return Image{Manifest: index(listed), MediaType: indexType, Children: children}
}

func index(listed []descriptor) []byte {
	return fmt.Appendf(nil, `{"schemaVersion":2,"mediaType":%q,"manifests":%s}`, indexType, must(json.Marshal(listed)))
}

// Digest is the manifest's.
func (i Image) Digest() string { return Digest(i.Manifest) }

func (i Image) descriptor() descriptor {
	return descriptor{MediaType: i.MediaType, Digest: i.Digest(), Size: len(i.Manifest), Platform: i.platform}
}

// blobs leaves out manifests.
func (i Image) blobs() [][]byte {
	if i.Config == nil {
		return nil
	}
	return append([][]byte{i.Config}, i.Layers...)
}

// parts is everything in the image, by digest.
func (i Image) parts() map[string][]byte {
	parts := map[string][]byte{i.Digest(): i.Manifest}
	for _, blob := range i.blobs() {
		parts[Digest(blob)] = blob
	}
	for _, child := range i.Children {
		maps.Copy(parts, child.parts())
	}
	return parts
}

// Layout returns the files of an OCI layout that has the image under name.
func (i Image) Layout(name string) []Entry {
	d := i.descriptor()
	d.Annotations = map[string]string{"org.opencontainers.image.ref.name": name}
	files := []Entry{File("oci-layout", `{"imageLayoutVersion":"1.0.0"}`), File("index.json", string(index([]descriptor{d})))}
	parts := i.parts()
	for _, digest := range slices.Sorted(maps.Keys(parts)) {
		files = append(files, File("blobs/sha256/"+digest[len("sha256:"):], string(parts[digest])))
	}
	return files
}

// must is for steps that only a mistake in the test can fail.
func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

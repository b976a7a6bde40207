package imagefs

import (
	"fmt"
	"path"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"
)

const (
	dockerHub       = "docker.io"
	maxReferenceLen = 512
)

// reference names an image, with Docker's defaults filled in.
type reference struct {
	registry, repository string
	// version is ":TAG" or "@DIGEST".
	version string
}

func (r reference) String() string { return r.registry + "/" + r.repository + r.version }

func (r reference) pinned() bool { return r.version[0] == '@' }

// Normalize returns the full name of an image: "python" is "docker.io/library/python:latest".
func Normalize(ref string) (string, error) {
	r, err := parseReference(ref)
	if err != nil {
		return "", err
	}
	return r.String(), nil
}

func parseReference(text string) (reference, error) {
	if len(text) > maxReferenceLen {
		return reference{}, fmt.Errorf("%w: longer than %d characters", ErrBadReference, maxReferenceLen)
	}
	r := split(text)
	if r.version == "" {
		r.version = ":latest"
	}
	// The library lets "." and ".." through, which would climb out of a mirror's prefix.
	_, err := name.ParseReference(r.String())
	if err != nil || !wellFormed(r) {
		return reference{}, fmt.Errorf("%w %q: want [REGISTRY/]NAME[:TAG][@sha256:DIGEST], with NAME in lower case", ErrBadReference, text)
	}
	return r, nil
}

func wellFormed(r reference) bool {
	for part := range strings.SplitSeq(r.repository, "/") {
		if part == "" || strings.Trim(part, "._-") != part {
			return false
		}
	}
	return !strings.ContainsAny(r.repository, ":@") && !strings.HasPrefix(r.version, ":.") &&
		strings.Trim(r.registry, ".:-") == r.registry &&
		strings.Trim(r.registry, "abcdefghijklmnopqrstuvwxyz0123456789._-:[]") == ""
}

// split takes a reference or a pattern apart without judging it. A digest overrides a tag.
func split(text string) reference {
	r := reference{registry: dockerHub}
	rest, digest, pinned := strings.Cut(strings.TrimSpace(text), "@")
	if host, after, ok := strings.Cut(rest, "/"); ok && (strings.ContainsAny(host, ".:") || host == "localhost") {
		r.registry, rest = canonicalRegistry(host), after
	}
	if i := strings.LastIndexByte(rest, ':'); i > strings.LastIndexByte(rest, '/') {
		rest, r.version = rest[:i], rest[i:]
	}
	if pinned {
		r.version = "@" + digest
	}
	if r.registry == dockerHub && !strings.Contains(rest, "/") {
		rest = "library/" + rest
	}
	r.repository = rest
	return r
}

func canonicalRegistry(host string) string {
	host = strings.ToLower(host)
	if host == name.DefaultRegistry || host == "registry-1.docker.io" {
		return dockerHub
	}
	return host
}

// Match reports whether one of the patterns lists ref. A pattern is a reference in which * stands
// for any text within the registry, the repository or the tag. With no tag it lists every version,
// and * alone lists every image.
func Match(patterns []string, ref string) bool {
	r, err := parseReference(ref)
	if err != nil {
		return false
	}
	for _, pattern := range patterns {
		p := split(pattern)
		if strings.HasSuffix(pattern, dockerHub+"/*") {
			p.repository = "*" // all of Docker Hub, not only its official images
		}
		if pattern == "*" || glob(p.registry, r.registry) && glob(p.repository, r.repository) &&
			(p.version == "" || glob(p.version, r.version)) {
			return true
		}
	}
	return false
}

// glob is path.Match with * crossing slashes, and the brackets of an IPv6 address taken literally.
func glob(pattern, text string) bool {
	plain := strings.NewReplacer("/", " ", "[", "(", "]", ")")
	ok, err := path.Match(plain.Replace(pattern), plain.Replace(text))
	return ok && err == nil
}

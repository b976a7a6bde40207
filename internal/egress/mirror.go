package egress

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"net/url"
	"path"
	"slices"
	"strings"
)

// frontDomain holds the names under which sandboxes find fronted mirrors.
const frontDomain = ".mirror.sandboxd.internal"

type mirror struct {
	kind string
	url  url.URL // without user
	user *url.Userinfo
	host host
	port uint16
}

func parseMirrors(urls map[string]string) ([]*mirror, error) {
	kinds := []string{"pip", "npm", "go", "gem", "apk", "apt"}
	var mirrors []*mirror
	for _, kind := range slices.Sorted(maps.Keys(urls)) {
		if !slices.Contains(kinds, kind) {
			return nil, fmt.Errorf("mirrors: %q is not one of %s", kind, strings.Join(kinds, ", "))
		}
		text := strings.TrimSpace(urls[kind])
		if text == "" {
			continue
		}
		m, err := parseMirror(kind, text)
		if err != nil {
			return nil, fmt.Errorf("mirrors.%s: %w", kind, err)
		}
		mirrors = append(mirrors, m)
	}
	return mirrors, nil
}

// parseMirror's errors quote nothing: in a malformed URL any part may be the password.
func parseMirror(kind, text string) (*mirror, error) {
	u, err := url.Parse(text)
	switch {
	case err != nil || u.Scheme != "http" && u.Scheme != "https" || strings.ContainsAny(text, " \t"):
		return nil, errors.New("want one http or https URL, with any password percent-encoded")
	case strings.ContainsAny(text, "?#") || strings.Contains(u.EscapedPath(), "@"):
		return nil, errors.New("the URL may have no query, no fragment and no @ in its path; percent-encode any password")
	}
	m := &mirror{kind: kind, url: *u, user: u.User}
	m.url.User = nil
	if m.host, m.port, err = endpoint(u); err != nil {
		return nil, fmt.Errorf("the URL's host: %w", err)
	}
	return m, nil
}

func endpoint(u *url.URL) (host, uint16, error) {
	h, err := parseHost(u.Hostname())
	if err != nil {
		return h, 0, err
	}
	port, err := parsePort(cmp.Or(u.Port(), defaultPort(u.Scheme)))
	return h, port, err
}

// MirrorURL is what an installer is told, or "" if it has no mirror. It is the
// configured URL, unless that has credentials or is on loopback or a literal IPv6
// address. Then it is http://KIND.mirror.sandboxd.internal with the same path.
// So it may be plain HTTP, and never holds a credential.
func (p *Policy) MirrorURL(kind string) string {
	i := slices.IndexFunc(p.mirrors, func(m *mirror) bool { return m.kind == kind })
	if i < 0 {
		return ""
	}
	m := p.mirrors[i]
	if m.fronted() {
		return "http://" + m.frontName() + m.url.EscapedPath()
	}
	return m.url.String()
}

// fronted reports whether sandboxes can use m only through a Front.
func (m *mirror) fronted() bool { return m.user != nil || m.host.loopback() || m.host.addr.Is6() }

func (m *mirror) frontName() string { return m.kind + frontDomain }

func (p *Policy) frontedMirror(name string) *mirror {
	for _, m := range p.mirrors {
		if m.fronted() && strings.EqualFold(strings.TrimSuffix(name, "."), m.frontName()) {
			return m
		}
	}
	return nil
}

// isSelf reports whether u points at m. Mirrors are loose about their own address: one
// on loopback may use any name for that, and one behind a TLS terminator either scheme.
func (m *mirror) isSelf(u *url.URL) bool {
	h, port, err := endpoint(u)
	if err != nil || h != m.host && (!h.loopback() || !m.host.loopback()) {
		return false
	}
	standard := func(port uint16) bool { return port == httpPort || port == 443 }
	return port == m.port || standard(port) && standard(m.port)
}

// covers reports whether m's credentials are meant for a decoded path.
func (m *mirror) covers(unsafePath string) bool {
	// Servers differ in what they take for a step upwards, so nothing doubtful passes.
	if strings.ContainsAny(unsafePath, `\;%`) || strings.ContainsFunc(unsafePath, func(r rune) bool { return r <= ' ' }) ||
		strings.Contains(unsafePath, "/..") {
		return false
	}
	scope := path.Clean("/" + m.url.Path)
	if last := path.Base(scope); m.kind == "pip" && (last == "simple" || last == "+simple") {
		scope = path.Dir(scope) // an index's files lie beside its pages
	}
	return strings.HasPrefix(unsafePath+"/", strings.TrimSuffix(scope, "/")+"/")
}

// linksToItself reports whether m's pages hold absolute URLs. The other
// installers' indexes hold only paths, and are signed or checksummed.
func (m *mirror) linksToItself() bool { return m.kind == "pip" || m.kind == "npm" }

// isPage tells an index page from a package, which must pass byte for byte.
func (m *mirror) isPage(urlPath, contentType string) bool {
	switch m.kind {
	case "npm":
		return !strings.HasSuffix(urlPath, ".tgz")
	case "pip":
		isFile := slices.Contains([]string{".whl", ".gz", ".zip", ".metadata"}, path.Ext(urlPath))
		return !isFile && (strings.Contains(contentType, "html") || strings.Contains(contentType, "json"))
	}
	return false
}

// Package egress decides what sandboxes and caller-named image pulls may connect
// to, and makes those connections.
//
// It promises that the address it checked is the one it dials. The exception is a
// name that no caller controls, which the operator's proxy resolves. It does not
// look at what a permitted connection carries.
package egress

import (
	"context"
	"net"
	"net/netip"
	"slices"
)

// Options are the operator's settings. The proxy comes from the environment.
type Options struct {
	Allow   []string          // egress_allow
	Only    []string          // egress_only
	Mirrors map[string]string // installer to URL
	// Lookup resolves a name. Nil is the host's resolver.
	Lookup func(ctx context.Context, name string) ([]netip.Addr, error)
}

// A Policy is immutable and safe for concurrent use.
type Policy struct {
	allow, only []rule
	mirrors     []*mirror
	proxies     proxies
	lookup      func(ctx context.Context, name string) ([]netip.Addr, error)
}

// New checks the settings. Its errors never quote a credential.
func New(opts Options) (p *Policy, err error) {
	p = &Policy{lookup: opts.Lookup}
	if p.lookup == nil {
		p.lookup = func(ctx context.Context, name string) ([]netip.Addr, error) {
			return net.DefaultResolver.LookupNetIP(ctx, "ip", name)
		}
	}
	if p.allow, err = parseRules("egress_allow", opts.Allow); err != nil {
		return nil, err
	}
	if p.only, err = parseRules("egress_only", opts.Only); err != nil {
		return nil, err
	}
	if p.mirrors, err = parseMirrors(opts.Mirrors); err != nil {
		return nil, err
	}
	if p.proxies, err = proxiesFromEnvironment(); err != nil {
		return nil, err
	}
	return p, nil
}

// A RefusedError says why a host is out of reach and what would change that.
// It is fit to show to a caller: it never tells what a name resolved to.
type RefusedError struct {
	Host   string // with the port, where that is known
	Reason string
}

func (e *RefusedError) Error() string { return "cannot connect to " + e.Host + ": " + e.Reason }

func notListed(h host, port uint16) error {
	return &RefusedError{h.withPort(port), "it is not in egress_only"}
}

// checkName refuses a name that no address could make acceptable, so that it is
// never looked up: a query is itself a message to whoever runs the domain.
func (p *Policy) checkName(h host, port uint16) error {
	mayMatch := func(r rule) bool { return r.matchesPort(port) && (r.prefix.IsValid() || r.matchesName(h.name)) }
	if len(p.only) == 0 || p.isMirror(h, port) || slices.ContainsFunc(p.only, mayMatch) {
		return nil
	}
	return notListed(h, port)
}

// check is the address policy: may h be reached at addr, on a host whose own addresses are own?
func (p *Policy) check(h host, addr netip.Addr, port uint16, own []netip.Addr) error {
	if p.isMirror(h, port) {
		return nil
	}
	addr = canonical(addr)
	if len(p.only) > 0 && !anyMatches(p.only, h.name, addr, port) {
		return notListed(h, port)
	}
	b, special := classify(addr, own)
	opens := func(r rule) bool { return r.matches(h.name, addr, port) && (!b.guarded || r.aimsAt(b)) }
	if !special || slices.ContainsFunc(p.allow, opens) {
		return nil
	}
	verb := "is"
	if h.name != "" {
		verb = "resolves to"
	}
	return &RefusedError{h.withPort(port), "it " + verb + " " + b.what + "; to permit it, add " + h.String() + " to egress_allow"}
}

func (p *Policy) isMirror(h host, port uint16) bool {
	return slices.ContainsFunc(p.mirrors, func(m *mirror) bool {
		return m.host == h && (port == anyPort || port == m.port)
	})
}

// proxyResolves reports whether h goes to the operator's proxy by name. We cannot
// check what the proxy resolves, so this is only for names that no caller controls.
func (p *Policy) proxyResolves(h host, port uint16) bool {
	if h.name == "" || p.proxies.choose(h, port) == nil {
		return false
	}
	named := func(rules []rule) bool { return anyMatches(rules, h.name, netip.Addr{}, port) }
	return p.isMirror(h, port) ||
		(len(p.only) == 0 || named(p.only)) && (named(p.allow) || isPublicRegistry(h.name))
}

// isPublicRegistry knows the installers' default hosts, so that installs need no
// settings behind a proxy that filters by name, or that alone has public DNS.
func isPublicRegistry(name string) bool {
	switch name {
	case "pypi.org", "files.pythonhosted.org",
		"registry.npmjs.org",
		"proxy.golang.org", "sum.golang.org", "storage.googleapis.com",
		"rubygems.org", "index.rubygems.org",
		"dl-cdn.alpinelinux.org",
		"deb.debian.org", "security.debian.org",
		"archive.ubuntu.com", "security.ubuntu.com", "ports.ubuntu.com":
		return true
	}
	return false
}

package egress

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"
	"time"
)

const (
	dialTimeout = 30 * time.Second
	// attemptTimeout is what an address gets while others are left to try.
	attemptTimeout = 4 * time.Second
)

// A Target is a host with the addresses that it had when it was resolved.
type Target struct {
	host  host
	addrs []netip.Addr
}

// Literal is the target of a connection made to an address, with no name.
func Literal(addr netip.Addr) Target {
	addr = addr.WithZone("").Unmap()
	return Target{host{addr: addr}, []netip.Addr{addr}}
}

// String is the host's name in its canonical form, or its address.
func (t Target) String() string { return t.host.String() }

// Dial resolves, checks and connects. A refusal is a *RefusedError.
func (p *Policy) Dial(ctx context.Context, network, address string) (net.Conn, error) {
	if !strings.HasPrefix(network, "tcp") {
		return nil, net.UnknownNetworkError(network)
	}
	name, portText, err := net.SplitHostPort(address)
	if err != nil {
		return nil, err
	}
	port, err := parsePort(portText)
	if err != nil {
		return nil, fmt.Errorf("dial %q: %w", address, err)
	}
	target, err := p.resolve(ctx, name, port)
	if err != nil {
		return nil, err
	}
	return p.Connect(ctx, target, port)
}

// Resolve looks up a name for a sandbox, and refuses it if no port of it could be reached.
func (p *Policy) Resolve(ctx context.Context, name string) (Target, error) {
	if m := p.frontedMirror(name); m != nil {
		return Target{host: host{name: m.frontName()}}, nil
	}
	target, err := p.resolve(ctx, name, anyPort)
	if err == nil && len(target.addrs) > 0 {
		_, err = p.permitted(target, anyPort)
	}
	return target, err
}

func (p *Policy) resolve(ctx context.Context, name string, port uint16) (Target, error) {
	h, err := parseHost(name)
	if err != nil {
		return Target{}, &RefusedError{fmt.Sprintf("%+.80q", name), "it is " + err.Error()}
	}
	if h.name == "" {
		return Literal(h.addr), nil
	}
	if err := p.checkName(h, port); err != nil {
		return Target{}, err
	}
	if p.proxyResolves(h, port) {
		return Target{host: h}, nil
	}
	addrs, err := p.lookup(ctx, h.name)
	if err != nil && p.proxies.choose(h, port) != nil {
		return Target{}, &RefusedError{h.withPort(port),
			"this host cannot resolve it; to leave that to the proxy, add " + h.name + " to egress_allow"}
	}
	return Target{h, addrs}, err
}

// permitted returns those of t's addresses that pass the policy now, at least one.
func (p *Policy) permitted(t Target, port uint16) ([]netip.Addr, error) {
	own, err := ownAddresses()
	if err != nil {
		return nil, err
	}
	var addrs []netip.Addr
	var refusal error
	for _, addr := range t.addrs {
		if err := p.check(t.host, addr, port, own); err != nil {
			refusal = cmp.Or(refusal, err)
		} else {
			addrs = append(addrs, addr.Unmap())
		}
	}
	if len(addrs) == 0 {
		return nil, cmp.Or[error](refusal, &net.DNSError{Err: "no address", Name: t.String(), IsNotFound: true})
	}
	// A broken IPv6 route often hangs, where a missing IPv4 route fails at once.
	slices.SortStableFunc(addrs, func(a, b netip.Addr) int { return a.BitLen() - b.BitLen() })
	return addrs, nil
}

// Connect checks t's addresses and dials one that passed, through the proxy if there is one.
func (p *Policy) Connect(ctx context.Context, t Target, port uint16) (net.Conn, error) {
	if port == anyPort {
		return nil, &RefusedError{t.String(), "there is no port 0"}
	}
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	if p.proxyResolves(t.host, port) {
		return tunnel(ctx, p.proxies.choose(t.host, port), t.host.withPort(port), t.host.withPort(port))
	}
	var err error
	if len(t.addrs) == 0 { // left to the proxy, but not for this port
		if t, err = p.resolve(ctx, t.String(), port); err != nil {
			return nil, err
		}
	}
	addrs, err := p.permitted(t, port)
	if err != nil {
		return nil, err
	}
	for _, addr := range addrs[:len(addrs)-1] {
		attempt, cancel := context.WithTimeout(ctx, attemptTimeout)
		conn, err := p.dialChecked(attempt, t.host, addr, port)
		cancel()
		if err == nil {
			return conn, nil
		}
	}
	return p.dialChecked(ctx, t.host, addrs[len(addrs)-1], port)
}

func (p *Policy) dialChecked(ctx context.Context, h host, addr netip.Addr, port uint16) (net.Conn, error) {
	literal := host{addr: addr}
	// NO_PROXY may exempt either the name or the address.
	if proxy := p.proxies.choose(h, port); proxy != nil && p.proxies.choose(literal, port) != nil {
		return tunnel(ctx, proxy, literal.withPort(port), h.withPort(port))
	}
	return new(net.Dialer).DialContext(ctx, "tcp", literal.withPort(port))
}

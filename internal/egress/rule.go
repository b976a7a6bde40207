package egress

import (
	"errors"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strconv"
	"strings"
)

// anyPort stands for every port in a rule, and for a port not yet known in a check.
const anyPort = 0

// A host is a name or a literal address, never both.
type host struct {
	name string
	addr netip.Addr
}

func parseHost(text string) (host, error) {
	if addr, err := netip.ParseAddr(text); err == nil {
		return host{addr: addr.WithZone("").Unmap()}, nil
	}
	name := strings.TrimSuffix(text, ".")
	if !validName(name) {
		return host{}, errors.New("not a host name or an address")
	}
	return host{name: strings.ToLower(name)}, nil
}

func (h host) String() string {
	if h.name != "" {
		return h.name
	}
	return h.addr.String()
}

func (h host) withPort(port uint16) string {
	if port == anyPort {
		return h.String()
	}
	return net.JoinHostPort(h.String(), strconv.Itoa(int(port)))
}

// loopback reports whether clients take h for their own machine without asking DNS.
func (h host) loopback() bool {
	return h.addr.IsLoopback() || h.addr.IsUnspecified() || strings.HasSuffix("."+h.name, ".localhost")
}

// validName keeps out all that could be more than a name in a request or a log,
// and numbers such as 0x7f.1, which some resolvers take for addresses.
func validName(name string) bool {
	const alphabet = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_"
	if len(name) > 253 {
		return false
	}
	last := ""
	for last = range strings.SplitSeq(name, ".") {
		if last == "" || len(last) > 63 || strings.Trim(last, alphabet) != "" {
			return false
		}
	}
	if digits, hex := strings.CutPrefix(strings.ToLower(last), "0x"); hex {
		return strings.Trim(digits, "0123456789abcdef") != ""
	}
	return strings.Trim(last, "0123456789") != ""
}

func parsePort(text string) (uint16, error) {
	port, err := strconv.ParseUint(text, 10, 16)
	if err != nil || port == 0 {
		return 0, errors.New("the port is not a number from 1 to 65535")
	}
	return uint16(port), nil
}

// A rule is one entry of egress_allow or egress_only. One of its first three fields is set.
type rule struct {
	name   string
	suffix string // ".example.com" for *.example.com
	prefix netip.Prefix
	port   uint16
}

func parseRules(setting string, entries []string) ([]rule, error) {
	rules := make([]rule, len(entries))
	for i, entry := range entries {
		if strings.Contains(entry, "@") || strings.Contains(entry, "://") {
			// Not quoted, as it may hold a password.
			return nil, fmt.Errorf("%s: entry %d is a URL; give only its host", setting, i+1)
		}
		var err error
		if rules[i], err = parseRule(strings.TrimSpace(entry)); err != nil {
			return nil, fmt.Errorf("%s: %q: %w (write example.com, *.example.com, 10.1.2.3:8080 or 10.0.0.0/8)", setting, entry, err)
		}
	}
	return rules, nil
}

func parseRule(text string) (r rule, err error) {
	if strings.Contains(text, "/") {
		r.prefix, err = parsePrefix(text)
		return r, err
	}
	if name, port, splitErr := net.SplitHostPort(text); splitErr == nil {
		if r.port, err = parsePort(port); err != nil {
			return r, err
		}
		text = name
	}
	text, wildcard := strings.CutPrefix(text, "*.")
	h, err := parseHost(text)
	switch {
	case err != nil:
		return r, err
	case wildcard && h.name == "":
		return r, errors.New("a wildcard needs a name")
	case wildcard:
		r.suffix = "." + h.name
	case h.name != "":
		r.name = h.name
	default:
		addr := canonical(h.addr)
		r.prefix = netip.PrefixFrom(addr, addr.BitLen())
	}
	return r, nil
}

func parsePrefix(text string) (netip.Prefix, error) {
	prefix, err := netip.ParsePrefix(text)
	if err != nil {
		return prefix, errors.New("not a CIDR range")
	}
	const wrapperBits = 96
	if addr := canonical(prefix.Addr()); addr != prefix.Addr() && prefix.Bits() >= wrapperBits {
		prefix = netip.PrefixFrom(addr, prefix.Bits()-wrapperBits)
	}
	return prefix.Masked(), nil
}

func (r rule) matchesPort(port uint16) bool {
	return r.port == anyPort || port == anyPort || r.port == port
}

func (r rule) matchesName(name string) bool {
	return name != "" && (name == r.name || r.suffix != "" && strings.HasSuffix(name, r.suffix))
}

func (r rule) matches(name string, addr netip.Addr, port uint16) bool {
	return r.matchesPort(port) && (r.matchesName(name) || r.prefix.Contains(addr))
}

// aimsAt reports whether r, which matches an address in b, is an exact name or lies within b.
func (r rule) aimsAt(b block) bool {
	return r.name != "" || r.prefix.IsValid() && r.prefix.Bits() >= b.prefix.Bits()
}

func anyMatches(rules []rule, name string, addr netip.Addr, port uint16) bool {
	return slices.ContainsFunc(rules, func(r rule) bool { return r.matches(name, addr, port) })
}

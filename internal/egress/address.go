package egress

import (
	"fmt"
	"net"
	"net/netip"
	"slices"
	"sync"
)

// A block is a range of addresses that is not the public internet.
type block struct {
	prefix netip.Prefix
	what   string
	// A guarded block leads to the host or to its cloud account, so only an
	// entry that aims at it opens it: not a wildcard, nor a wider range.
	guarded bool
}

// blocks follows IANA's special-purpose registries. The first match counts.
var blocks = sync.OnceValue(func() []block {
	const metadata, private, reserved = "a cloud metadata address", "a private address", "a reserved address"
	open := func(cidr, what string) block { return block{netip.MustParsePrefix(cidr), what, false} }
	guarded := func(cidr, what string) block { return block{netip.MustParsePrefix(cidr), what, true} }
	return []block{
		guarded("100.100.100.200/32", metadata), // Alibaba
		guarded("168.63.129.16/32", metadata),   // Azure; it looks public
		guarded("169.254.169.254/32", metadata),
		guarded("fd00:ec2::/32", metadata),          // AWS
		guarded("fd20:ce::254/128", metadata),       // Google
		guarded("fd00:c1::a9fe:a9fe/128", metadata), // Oracle
		guarded("127.0.0.0/8", "a loopback address"),
		guarded("::1/128", "a loopback address"),
		guarded("169.254.0.0/16", "a link-local address"),
		guarded("fe80::/10", "a link-local address"),
		guarded("0.0.0.0/8", reserved), // Linux takes 0.0.0.0 for loopback
		guarded("192.0.0.0/24", reserved),
		guarded("192.88.99.0/24", reserved), // 6to4 relays
		guarded("224.0.0.0/4", "a multicast address"),
		guarded("2001::/23", reserved), // Teredo, which wraps IPv4, among others
		guarded("2002::/16", reserved), // 6to4, likewise
		open("10.0.0.0/8", private),
		open("172.16.0.0/12", private),
		open("192.168.0.0/16", private),
		open("100.64.0.0/10", private), // carrier-grade NAT and many VPNs
		open("fc00::/7", private),
		open("192.0.2.0/24", reserved),
		open("198.18.0.0/15", reserved),
		open("198.51.100.0/24", reserved),
		open("203.0.113.0/24", reserved),
		open("240.0.0.0/4", reserved),
		open("2001:db8::/32", reserved),
		open("3fff::/20", reserved),
		// All of IPv6 outside 2000::/3, with the older ways to wrap IPv4.
		guarded("::/3", reserved),
		guarded("4000::/2", reserved),
		guarded("8000::/1", reserved),
	}
})

// canonical returns the address that a connection to addr ends up at.
func canonical(addr netip.Addr) netip.Addr {
	addr = addr.WithZone("").Unmap()
	if b := addr.As16(); [12]byte(b[:12]) == [12]byte{0, 0x64, 0xff, 0x9b} { // NAT64
		return netip.AddrFrom4([4]byte(b[12:]))
	}
	return addr
}

// classify returns the block of a canonical address, or false if it is public.
func classify(addr netip.Addr, own []netip.Addr) (block, bool) {
	i := slices.IndexFunc(blocks(), func(b block) bool { return b.prefix.Contains(addr) })
	switch {
	case i >= 0 && blocks()[i].guarded:
		return blocks()[i], true
	case slices.Contains(own, addr):
		return block{netip.PrefixFrom(addr, addr.BitLen()), "an address of this host", true}, true
	case i >= 0:
		return blocks()[i], true
	}
	return block{}, false
}

// ownAddresses is asked at every check: DHCP and VPNs add addresses at any time.
func ownAddresses() ([]netip.Addr, error) {
	all, err := net.InterfaceAddrs()
	if err != nil {
		return nil, fmt.Errorf("list the host's addresses: %w", err)
	}
	own := make([]netip.Addr, 0, len(all))
	for _, a := range all {
		if prefix, err := netip.ParsePrefix(a.String()); err == nil {
			own = append(own, canonical(prefix.Addr()))
		}
	}
	return own, nil
}

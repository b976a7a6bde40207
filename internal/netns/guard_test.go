package netns

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"strings"
	"sync/atomic"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/sandboxd/sandboxd/internal/egress"
)

func TestPublicHostsAreReachable(t *testing.T) {
	port, _ := newInternet(t).serve(t, ":0", canary)
	s := newSandbox(t, egress.Options{Lookup: zone{"a.test": publicIP, "dual.test": "2a00::1 " + publicIP}.lookup})
	for _, name := range []string{publicIP, "a.test", "A.Test", "dual.test"} {
		s.wantReach(t, name+port)
	}
	if got := s.Refusals(); got != nil {
		t.Errorf("refusals: %q", got)
	}
}

func TestHostIsOutOfReach(t *testing.T) {
	newInternet(t)
	port, visits := host.serve(t, ":0", canary)
	names := zone{"loop.test": "127.0.0.1", "mapped.test": "::ffff:127.0.0.1", "own.test": hostIP}
	for _, name := range []string{"loop.test", "mapped.test", "own.test", hostIP} {
		visits.Store(0)
		refusal := newSandbox(t, egress.Options{Lookup: names.lookup}).wantRefusal(t, name+port, "egress_allow")
		if visits.Load() != 0 || name != hostIP && strings.Contains(refusal, ".0.0.1") {
			t.Errorf("%s: %d visits; refusal %q", name, visits.Load(), refusal)
		}
		newSandbox(t, egress.Options{Lookup: names.lookup, Allow: []string{name}}).wantReach(t, name+port)
	}
}

func TestAnAddressTheHostGainsLaterIsOutOfReach(t *testing.T) {
	newInternet(t)
	port, _ := host.serve(t, ":0", canary)
	const later = "11.0.1.1"
	s := newSandbox(t, egress.Options{Lookup: zone{"later.test": later}.lookup})
	madeUp, err := s.machine.lookUp("udp", "later.test")
	must(t, err)
	must(t, host.configure("uplink", later))
	host.wantReach(t, later+port)
	s.wantRefusal(t, later+port, "an address of this host")
	if got, err := s.read(madeUp[0].Unmap().String() + port); err == nil {
		t.Errorf("read %q by a name that was resolved before", got)
	}
}

func TestOnlyACheckedAddressIsDialled(t *testing.T) {
	port, visits := host.serve(t, "127.0.0.1:0", func(*net.TCPConn) {})
	newInternet(t).serve(t, port, canary)
	var rebound atomic.Bool
	s := newSandbox(t, egress.Options{Lookup: func(ctx context.Context, name string) ([]netip.Addr, error) {
		if rebound.Load() {
			return zone{name: "127.0.0.1"}.lookup(ctx, name)
		}
		return zone{name: "127.0.0.1 " + publicIP}.lookup(ctx, name)
	}})
	madeUp, err := s.machine.lookUp("udp", "rebind.test")
	must(t, err)
	rebound.Store(true)
	s.wantReach(t, madeUp[0].Unmap().String()+port)
	s.wantRefusal(t, "rebind.test"+port, "loopback")
	_, err = s.opts.Policy.Dial(t.Context(), "tcp", "rebind.test"+port)
	if _, ok := errors.AsType[*egress.RefusedError](err); !ok {
		t.Errorf("Dial: got %v, want a refusal", err)
	}
	if _, err := host.read("127.0.0.1" + port); err != nil || visits.Load() != 1 {
		t.Errorf("loopback had %d visits (%v), want only the control's", visits.Load(), err)
	}
}

func TestEgressOnly(t *testing.T) {
	port, _ := newInternet(t).serve(t, ":0", canary)
	s := newSandbox(t, egress.Options{Only: []string{"a.test"}, Lookup: func(ctx context.Context, name string) ([]netip.Addr, error) {
		if name != "a.test" {
			t.Errorf("%s was looked up", name)
		}
		return zone{name: publicIP}.lookup(ctx, name)
	}})
	s.wantReach(t, "a.test"+port)
	s.wantRefusal(t, "b.test"+port, "egress_only")
	s.wantRefusal(t, publicIP+port, "egress_only")
}

func TestSandboxesAndGatewayPortsAreOutOfReach(t *testing.T) {
	wide := egress.Options{Allow: []string{"0.0.0.0/0"}, Lookup: zone{"a.test": "127.0.0.1"}.lookup}
	a, b := newSandbox(t, wide), newSandbox(t, wide)
	port, visits := b.machine.serve(t, ":0", canary)
	b.wantReach(t, sandboxIP+port)
	if _, err := a.read(sandboxIP + port); !errors.Is(err, unix.ECONNREFUSED) {
		t.Errorf("the sandboxes' address: got %v, want a's own closed port", err)
	}
	for _, address := range []string{gatewayIP + port, fmt.Sprint(gatewayIP, ":", relayPort), "198.18.0.6" + port, "198.19.0.1" + port} {
		a.wantRefusal(t, address, "no host has that address")
	}
	if visits.Load() != 1 {
		t.Errorf("%d visits, want only the control's", visits.Load())
	}
}

func TestOtherProtocolsFailAtOnce(t *testing.T) {
	newInternet(t)
	s := newSandbox(t, egress.Options{})
	for _, c := range [][2]string{{"udp", publicIP + ":53"}, {"udp", "198.19.0.1:443"}, {"ip4:icmp", publicIP}, {"tcp", "[2a00::1]:80"}, {"tcp", "[fe80::1%2]:80"}} {
		_, err := s.dialLiteral(c[0], c[1])
		if !errors.Is(err, unix.ENETUNREACH) && !errors.Is(err, unix.EADDRNOTAVAIL) && !errors.Is(err, unix.EAFNOSUPPORT) {
			t.Errorf("%s: got %v, want no route", c, err)
		}
	}
	for m, address := range map[machine]string{host: publicIP + ":53", s.machine: "127.0.0.1:53"} {
		conn, err := m.dialLiteral("udp", address)
		must(t, err)
		conn.Close()
	}
}

func TestAttachLeavesAMachineWithANetworkAlone(t *testing.T) {
	newInternet(t)
	opts := newSandbox(t, egress.Options{}).opts
	if _, err := Attach(os.Getpid(), opts); err == nil || !strings.Contains(err.Error(), "already has a network") {
		t.Errorf("got %v", err)
	}
}

func TestRefusalsAreCapped(t *testing.T) {
	s := newSandbox(t, egress.Options{Only: []string{"a.test"}})
	for i := range 4 * maxRefusals {
		_, err := s.machine.lookUp("udp", fmt.Sprintf("n%d.test", i/2))
		if failure, ok := errors.AsType[*net.DNSError](err); !ok || !failure.IsNotFound {
			t.Fatalf("got %v, want no such host", err)
		}
	}
	if got := s.Refusals(); len(got) != maxRefusals || !strings.Contains(got[1], "n1.test") || s.Refusals() != nil {
		t.Errorf("refusals: %q", got)
	}
}

package netns

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"testing"

	"golang.org/x/net/dns/dnsmessage"

	"github.com/sandboxd/sandboxd/internal/egress"
)

const queryForA = "\x12\x34\x01\x00\x00\x01\x00\x00\x00\x00\x00\x00\x01a\x04test\x00\x00\x01\x00\x01"

func TestDNS(t *testing.T) {
	s := newSandbox(t, egress.Options{Lookup: func(ctx context.Context, name string) ([]netip.Addr, error) {
		if name == "broken.test" {
			return nil, &net.DNSError{Err: "timeout", IsTimeout: true}
		}
		return zone{"a.test": publicIP, "b.test": publicIP}.lookup(ctx, name)
	}})
	for _, network := range []string{"udp", "tcp"} {
		junk, err := s.dialLiteral(network, gatewayIP+":53")
		must(t, err)
		_, err = junk.Write([]byte("\xff\xffjunk"))
		must(t, errors.Join(err, junk.Close()))
		for _, c := range [][2]string{{"a.test", "198.19.0.1"}, {"b.test", "198.19.0.2"}, {"A.TEST", "198.19.0.1"}} {
			if got, err := s.machine.lookUp(network, c[0]); err != nil || len(got) != 1 || got[0].Unmap().String() != c[1] {
				t.Errorf("%s over %s: got %v, %v; want %s", c[0], network, got, err, c[1])
			}
		}
		for name, notFound := range map[string]bool{"missing.test": true, "broken.test": false} {
			_, err := s.machine.lookUp(network, name)
			if failure, ok := errors.AsType[*net.DNSError](err); !ok || failure.IsNotFound != notFound {
				t.Errorf("%s over %s: got %v", name, network, err)
			}
		}
	}
}

func TestOldNamesAreForgotten(t *testing.T) {
	var n names
	nth := func(i int) egress.Target {
		return egress.Literal(netip.AddrFrom4([4]byte{11, byte(i >> 16), byte(i >> 8), byte(i)}))
	}
	first := netip.AddrFrom4(n.assign(nth(0)))
	for i := 1; i < 70000; i++ {
		if got, ok := n.target(netip.AddrFrom4(n.assign(nth(i)))); !ok || got.String() != nth(i).String() {
			t.Fatalf("name %d leads to %s", i, got)
		}
		if _, known := n.target(first); i < 1<<16 && known != (i < maxNames) {
			t.Fatalf("after %d names, the first is known: %v", i, known)
		}
	}
	if len(n.targets) != maxNames || len(n.numbers) != maxNames {
		t.Errorf("holds %d addresses and %d names, want %d", len(n.targets), len(n.numbers), maxNames)
	}
}

func FuzzAnswer(f *testing.F) {
	f.Add([]byte(queryForA))
	f.Add([]byte(queryForA[:12]))
	f.Add([]byte(queryForA[:12] + "\xc0\x0c\x00\x01\x00\x01"))
	policy, err := egress.New(egress.Options{Lookup: zone{"a.test": publicIP}.lookup})
	must(f, err)
	link := &Link{opts: Options{Policy: policy}}
	f.Fuzz(func(t *testing.T, query []byte) {
		packed, err := link.answer(t.Context(), query)
		if err != nil {
			return
		}
		var reply dnsmessage.Message
		if err := reply.Unpack(packed); err != nil || !reply.Response || len(packed) > 512 || [2]byte(packed) != [2]byte(query) {
			t.Errorf("reply %q: %v", packed, err)
		}
	})
}

package egress

import (
	"context"
	"errors"
	"net/netip"
	"strings"
	"testing"

	"pgregory.net/rapid"
)

// Nothing in this file makes a connection. Those are tested in package netns,
// inside namespaces that lead nowhere.

var testOwn = []netip.Addr{netip.MustParseAddr("11.0.0.1"), netip.MustParseAddr("10.0.0.1"), netip.MustParseAddr("2a00::1")}

func newPolicy(t testing.TB, opts Options) *Policy {
	t.Helper()
	for _, name := range []string{"HTTPS_PROXY", "HTTP_PROXY", "NO_PROXY"} {
		t.Setenv(name, "")
		t.Setenv(strings.ToLower(name), "")
	}
	p, err := New(opts)
	if err != nil {
		t.Fatal(err)
	}
	return p
}

func checkLiteral(p *Policy, addr netip.Addr) error {
	return p.check(Literal(addr).host, addr, 443, testOwn)
}

func TestDefaultPolicy(t *testing.T) {
	p := newPolicy(t, Options{})
	for want, addrs := range map[string]string{
		"": `1.1.1.1 9.255.255.255 11.0.0.2 100.63.255.255 100.128.0.0 126.255.255.255 128.0.0.0 172.15.255.255
			172.32.0.0 198.17.255.255 198.20.0.0 223.255.255.255 2a00::2 2001:4860::1 ::ffff:1.1.1.1 64:ff9b::1.1.1.1`,
		"loopback":   "127.0.0.1 127.255.255.255 ::1 ::1%lo ::ffff:127.0.0.1 ::ffff:7f00:1 64:ff9b::127.0.0.1",
		"private":    "10.0.0.2 172.16.0.0 172.31.255.255 192.168.1.1 100.64.0.0 100.127.255.255 fc00::1 fd12::1 64:ff9b::a00:2",
		"link-local": "169.254.0.1 169.254.170.2 fe80::1 fe80::1%eth0",
		"metadata":   "169.254.169.254 ::ffff:169.254.169.254 100.100.100.200 168.63.129.16 fd00:ec2::254 fd20:ce::254",
		"this host":  "11.0.0.1 10.0.0.1 2a00::1 2a00::1%eth0 ::ffff:11.0.0.1 64:ff9b::11.0.0.1",
		"multicast":  "224.0.0.1 239.255.255.255",
		"reserved": `0.0.0.0 0.1.2.3 :: ::127.0.0.1 ::ffff:0:127.0.0.1 64:ff9b:1::a00:1 2002:7f00:1:: 2001::1 192.0.0.192
			192.0.2.1 192.88.99.1 198.18.0.1 198.19.255.255 240.0.0.1 255.255.255.255 fec0::1 ff02::1 100::1 2001:db8::1 5f00::1`,
	} {
		for _, addr := range strings.Fields(addrs) {
			err := checkLiteral(p, netip.MustParseAddr(addr))
			if want == "" && err != nil {
				t.Errorf("%s: %v", addr, err)
			}
			if want != "" && (err == nil || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), "egress_allow")) {
				t.Errorf("%s: got %v, want a refusal that says %q and egress_allow", addr, err, want)
			}
		}
	}
}

func TestSettings(t *testing.T) {
	const allow, only = "egress_allow", "egress_only"
	for _, c := range []struct {
		allow, only, mirror string
		host, addr          string
		refusedBy           string
	}{
		{allow: "10.0.0.0/8", host: "db.corp", addr: "10.1.1.1"},
		{allow: "10.9.9.9/8", host: "10.1.1.1", addr: "10.1.1.1"},
		{allow: "::ffff:10.0.0.0/104", host: "db.corp", addr: "10.1.1.1"},
		{allow: "10.0.0.0/8", host: "db.corp", addr: "192.168.1.1", refusedBy: allow},
		{allow: "10.0.0.0/8", host: "me.corp", addr: "10.0.0.1", refusedBy: allow},
		{allow: "10.0.0.1", host: "me.corp", addr: "10.0.0.1"},
		{allow: "0.0.0.0/0", host: "a.test", addr: "127.0.0.1", refusedBy: allow},
		{allow: "169.254.0.0/16", host: "a.test", addr: "169.254.169.254", refusedBy: allow},
		{allow: "::/0", host: "a.test", addr: "::ffff:10.1.1.1", refusedBy: allow},
		{allow: "127.0.0.0/8", host: "a.test", addr: "127.0.0.1"},
		{allow: "127.0.0.1:443", host: "127.0.0.1", addr: "127.0.0.1"},
		{allow: "127.0.0.1:444", host: "127.0.0.1", addr: "127.0.0.1", refusedBy: allow},
		{allow: "[fd12::1]:443", host: "db.corp", addr: "fd12::1"},
		{allow: "DB.Corp.", host: "db.CORP.", addr: "127.0.0.1"},
		{allow: "db.corp", host: "10.1.1.1", addr: "10.1.1.1", refusedBy: allow},
		{allow: "db.corp", host: "x.db.corp", addr: "10.1.1.1", refusedBy: allow},
		{allow: "*.corp", host: "x.db.corp", addr: "10.1.1.1"},
		{allow: "*.corp", host: "corp", addr: "10.1.1.1", refusedBy: allow},
		{allow: "*.corp", host: "evilcorp", addr: "10.1.1.1", refusedBy: allow},
		{allow: "*.corp", host: "x.corp", addr: "127.0.0.1", refusedBy: allow},
		{only: "a.test", host: "a.test", addr: "1.1.1.1"},
		{only: "a.test", host: "b.test", addr: "1.1.1.1", refusedBy: only},
		{only: "a.test", host: "1.1.1.1", addr: "1.1.1.1", refusedBy: only},
		{only: "a.test:80", host: "a.test", addr: "1.1.1.1", refusedBy: only},
		{only: "1.1.0.0/16", host: "b.test", addr: "1.1.1.1"},
		{only: "a.test", host: "a.test", addr: "10.1.1.1", refusedBy: allow},
		{only: "a.test", allow: "db.corp", host: "db.corp", addr: "10.1.1.1", refusedBy: only},
		{only: "a.test", mirror: "https://m.corp/x", host: "m.corp", addr: "127.0.0.1"},
		{mirror: "https://10.1.1.1", host: "10.1.1.1", addr: "10.1.1.1"},
		{mirror: "http://m.corp/x", host: "m.corp", addr: "10.1.1.1", refusedBy: allow},
		{mirror: "https://m.corp/x", host: "other.corp", addr: "10.1.1.1", refusedBy: allow},
	} {
		p := newPolicy(t, Options{Allow: strings.Fields(c.allow), Only: strings.Fields(c.only), Mirrors: map[string]string{"pip": c.mirror}})
		h, err := parseHost(c.host)
		if err != nil {
			t.Fatal(err)
		}
		err = p.check(h, netip.MustParseAddr(c.addr), 443, testOwn)
		if (err == nil) != (c.refusedBy == "") {
			t.Errorf("%+v: got %v", c, err)
		} else if err != nil && (!strings.Contains(err.Error(), c.refusedBy) || !strings.Contains(err.Error(), h.String())) {
			t.Errorf("%+v: %q does not name the host and the setting", c, err)
		}
	}
}

func TestRefusedNamesAreNotLookedUp(t *testing.T) {
	var asked []string
	p := newPolicy(t, Options{Only: []string{"*.ok.test"}, Lookup: func(_ context.Context, name string) ([]netip.Addr, error) {
		asked = append(asked, name)
		return []netip.Addr{netip.MustParseAddr("1.1.1.1")}, nil
	}})
	for _, name := range []string{"secret.evil.test", "ok.test.evil.test", "a\r\nb.ok.test", "a/.ok.test", "a..ok.test", "\u212a.ok.test", "", "0x7f.1", "2130706433"} {
		_, err := p.Resolve(t.Context(), name)
		if _, ok := errors.AsType[*RefusedError](err); !ok || strings.ContainsAny(err.Error(), "\r\n") {
			t.Errorf("Resolve(%q) = %q, want a refusal on one line", name, err)
		}
	}
	if _, err := p.Resolve(t.Context(), "A.ok.test."); err != nil || len(asked) != 1 || asked[0] != "a.ok.test" {
		t.Errorf("looked up %q (%v), want only a.ok.test", asked, err)
	}
}

func TestBadSettingsAreNamedWithoutCredentials(t *testing.T) {
	wantError := func(opts Options, value, setting string) {
		t.Helper()
		if _, err := New(opts); err == nil || !strings.Contains(err.Error(), setting) || strings.Contains(err.Error(), "hunter") {
			t.Errorf("%s %q: got %v, want an error that names the setting and no password", setting, value, err)
		}
	}
	newPolicy(t, Options{Allow: []string{" a.test\r"}})
	for _, entry := range []string{"", "*", "a*.test", "*.10.0.0.1", "10.0.0.0/33", "10.0.0.256", "10.0.0", "a.test:0", "a.test:http", "a b", "a,b", "https://u:hunter@a.test"} {
		wantError(Options{Allow: []string{entry}}, entry, "egress_allow")
		wantError(Options{Only: []string{entry}}, entry, "egress_only")
	}
	for _, url := range []string{"m.test/x", "ftp://u:hunter@m.test", "https://", "https://a.test,direct", "https://u:hunter/2@m.test",
		"https://hunter:1/2@m.test", "https://hunter:1#2@m.test", "https://u:hunter%@m.test", "https://m.test/?token=hunter", "https://m.test:99999"} {
		wantError(Options{Mirrors: map[string]string{"go": url}}, url, "mirrors.go")
	}
	wantError(Options{Mirrors: map[string]string{"pypi": "https://m.test"}}, "pypi", "pypi")
	for _, url := range []string{"ftp://p.test", "http://u:hunter/2@p.test", "http://hunter:1/2@p.test", "http://"} {
		t.Setenv("HTTPS_PROXY", url)
		wantError(Options{}, url, "HTTPS_PROXY")
	}
}

func drawIPv4(t *rapid.T) netip.Addr {
	first := rapid.OneOf(rapid.Byte(), rapid.SampledFrom([]byte{0, 10, 100, 127, 169, 172, 192, 224})).Draw(t, "first")
	second := rapid.OneOf(rapid.Byte(), rapid.SampledFrom([]byte{16, 64, 168, 254})).Draw(t, "second")
	return netip.AddrFrom4([4]byte{first, second, rapid.Byte().Draw(t, "third"), rapid.Byte().Draw(t, "fourth")})
}

func TestSpellingNeverOpensAnAddress(t *testing.T) {
	p := newPolicy(t, Options{})
	rapid.Check(t, func(t *rapid.T) {
		addr := drawIPv4(t)
		refused := checkLiteral(p, addr) != nil
		if !refused && (addr.IsPrivate() || !addr.IsGlobalUnicast()) {
			t.Fatalf("%s passes", addr)
		}
		for _, wrapper := range []string{"::ffff:", "64:ff9b::"} {
			if got := checkLiteral(p, netip.MustParseAddr(wrapper+addr.String())); (got != nil) != refused {
				t.Fatalf("%s%s: %v, unlike the plain address", wrapper, addr, got)
			}
		}
		b := addr.As4()
		if sixToFour := netip.AddrFrom16([16]byte{0x20, 2, b[0], b[1], b[2], b[3]}); checkLiteral(p, sixToFour) == nil {
			t.Fatalf("%s passes", sixToFour)
		}
	})
}

func TestAllowWidensAndOnlyNarrows(t *testing.T) {
	base := newPolicy(t, Options{})
	rapid.Check(t, func(t *rapid.T) {
		addr := drawIPv4(t)
		around := rapid.SampledFrom([]netip.Addr{addr, drawIPv4(t)}).Draw(t, "around")
		prefix := netip.PrefixFrom(around, rapid.IntRange(0, 32).Draw(t, "bits"))
		passes := func(opts Options) bool {
			p, err := New(opts)
			if err != nil {
				t.Fatal(err)
			}
			return checkLiteral(p, addr) == nil
		}
		before, inside, entry := checkLiteral(base, addr) == nil, prefix.Contains(addr), []string{prefix.String()}
		if got := passes(Options{Only: entry}); got != (before && inside) {
			t.Fatalf("only %s: %s passes = %v", prefix, addr, got)
		}
		if got := passes(Options{Allow: entry}); got != before && (before || !inside) {
			t.Fatalf("allow %s: %s passes = %v", prefix, addr, got)
		}
		if !passes(Options{Allow: []string{addr.String()}}) {
			t.Fatalf("following the refusal's advice does not open %s", addr)
		}
	})
}

// No entry opens loopback, unless it is that very name or lies in loopback itself.
func FuzzPolicy(f *testing.F) {
	f.Add("10.0.0.0/8", "a.test", []byte{127, 0, 0, 1})
	f.Add("*.test", "A.test.", netip.MustParseAddr("::ffff:127.0.0.1").AsSlice())
	f.Add("::ffff:0:0/96", "::1%lo", netip.IPv6Loopback().AsSlice())
	f.Add("a.test:443", "a.test", []byte{192, 168, 0, 1})
	base := newPolicy(f, Options{})
	f.Fuzz(func(t *testing.T, entry, name string, raw []byte) {
		addr, ok := netip.AddrFromSlice(raw)
		h, err := parseHost(name)
		if !ok || err != nil {
			return
		}
		if strings.ContainsAny(h.String(), " \r\n\x00/@%") {
			t.Fatalf("%q passes for a host", name)
		}
		plain := addr.Unmap()
		if (plain.IsPrivate() || !plain.IsGlobalUnicast()) && base.check(h, addr, 443, nil) == nil {
			t.Fatalf("%s passes by default", addr)
		}
		p, err := New(Options{Allow: []string{entry}})
		if err != nil || !plain.IsLoopback() || p.check(h, addr, 443, nil) != nil {
			return
		}
		if r := p.allow[0]; (r.name == "" || r.name != h.name) && !r.prefix.Addr().IsLoopback() {
			t.Fatalf("%q opens %s for %s", entry, addr, name)
		}
	})
}

package netns

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"os"
	"os/exec"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/vishvananda/netlink"

	"github.com/sandboxd/sandboxd/internal/egress"
	"github.com/sandboxd/sandboxd/internal/sandboxtest"
)

// The tests run as a supervisor does, as root of a user namespace. Their "host" and
// "internet" are network namespaces of their own, so no packet can leave them.
const (
	hostIP   = "11.0.0.1"
	publicIP = "11.0.0.2"
)

func TestMain(m *testing.M) {
	const marker = "NETNS_TEST_INSIDE"
	if os.Getenv(marker) != "" {
		for _, name := range []string{"HTTPS_PROXY", "HTTP_PROXY", "NO_PROXY"} {
			os.Unsetenv(name)
			os.Unsetenv(strings.ToLower(name))
		}
		os.Exit(m.Run())
	}
	cmd := exec.Command("/proc/self/exe", os.Args[1:]...)
	cmd.Env, cmd.Stdout, cmd.Stderr = append(os.Environ(), marker+"=1"), os.Stdout, os.Stderr
	cmd.SysProcAttr = ownNamespaces()
	if err := cmd.Run(); err != nil {
		fmt.Fprintln(os.Stderr, "tests in a user namespace:", err)
		os.Exit(1)
	}
}

func ownNamespaces() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{
		Cloneflags:  syscall.CLONE_NEWUSER | syscall.CLONE_NEWNET,
		UidMappings: []syscall.SysProcIDMap{{HostID: os.Getuid(), Size: 1}},
		GidMappings: []syscall.SysProcIDMap{{HostID: os.Getgid(), Size: 1}},
	}
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// A machine is the network namespace of a child process, or for 0 the host's.
type machine int

const host machine = 0

func newMachine(t testing.TB) machine {
	cmd := exec.Command("cat")
	cmd.SysProcAttr = ownNamespaces()
	stdin, err := cmd.StdinPipe()
	must(t, err)
	must(t, cmd.Start())
	t.Cleanup(func() {
		stdin.Close()
		must(t, cmd.Wait())
	})
	m := machine(cmd.Process.Pid)
	must(t, errors.Join(m.configure("lo", ""), host.configure("lo", "")))
	return m
}

func (m machine) do(f func() error) error {
	if m == host {
		return f()
	}
	return onSpareThread(func() error {
		if err := enter(int(m)); err != nil {
			return err
		}
		return f()
	})
}

func (m machine) configure(device, ip string) error {
	return m.do(func() error {
		link, err := netlink.LinkByName(device)
		if err == nil && ip != "" {
			err = netlink.AddrAdd(link, &netlink.Addr{IPNet: ipNet(ip, 24)})
		}
		if err != nil {
			return err
		}
		return netlink.LinkSetUp(link)
	})
}

// newInternet joins a machine at publicIP to the host.
func newInternet(t testing.TB) machine {
	m := newMachine(t)
	veth := netlink.NewVeth(netlink.NewLinkAttrs())
	veth.Name, veth.Index, veth.PeerName, veth.PeerNamespace = "uplink", 500, "eth0", netlink.NsPid(m)
	must(t, netlink.LinkAdd(veth))
	t.Cleanup(func() { must(t, netlink.LinkDel(veth)) })
	must(t, errors.Join(m.configure("eth0", publicIP), host.configure("uplink", hostIP)))
	return m
}

func (m machine) listen(t testing.TB, address string) (listener net.Listener) {
	must(t, m.do(func() (err error) {
		listener, err = net.Listen("tcp4", address)
		return err
	}))
	t.Cleanup(func() { listener.Close() })
	return listener
}

// serve returns the port, and the count of connections so far.
func (m machine) serve(t testing.TB, address string, handle func(*net.TCPConn)) (string, *atomic.Int32) {
	listener, visits := m.listen(t, address), new(atomic.Int32)
	go func() {
		for {
			conn, err := listener.Accept()
			if err != nil {
				return
			}
			visits.Add(1)
			go func() {
				defer conn.Close()
				handle(conn.(*net.TCPConn))
			}()
		}
	}()
	return fmt.Sprint(":", listener.Addr().(*net.TCPAddr).Port), visits
}

const song = "tweet"

func canary(conn *net.TCPConn) { fmt.Fprint(conn, song) }

func echo(conn *net.TCPConn) { _, _ = io.Copy(struct{ io.Writer }{conn}, struct{ io.Reader }{conn}) }

func (m machine) dialLiteral(network, address string) (conn net.Conn, err error) {
	err = m.do(func() (err error) {
		if conn, err = net.DialTimeout(network, address, sandboxtest.Patience); err != nil {
			return err
		}
		return conn.SetDeadline(time.Now().Add(sandboxtest.Patience))
	})
	return conn, err
}

func (m machine) lookUp(network, name string) ([]netip.Addr, error) {
	resolver := net.Resolver{PreferGo: true, Dial: func(context.Context, string, string) (net.Conn, error) {
		return m.dialLiteral(network, gatewayIP+":53")
	}}
	return resolver.LookupNetIP(context.Background(), "ip", name+".")
}

func (m machine) dial(_ context.Context, network, address string) (net.Conn, error) {
	name, port, _ := net.SplitHostPort(address)
	if net.ParseIP(name) == nil {
		addrs, err := m.lookUp("udp", name)
		if err != nil {
			return nil, err
		}
		name = addrs[0].Unmap().String()
	}
	return m.dialLiteral(network, net.JoinHostPort(name, port))
}

func (m machine) read(address string) (string, error) {
	conn, err := m.dial(context.Background(), "tcp", address)
	if err != nil {
		return "", err
	}
	defer conn.Close()
	text, err := io.ReadAll(conn)
	return string(text), err
}

func (m machine) wantReach(t *testing.T, address string) {
	t.Helper()
	if got, err := m.read(address); got != song || err != nil {
		t.Errorf("%s: got %q, %v; want the canary", address, got, err)
	}
}

// zone is the upstream DNS: names to addresses parted by spaces.
type zone map[string]string

func (z zone) lookup(_ context.Context, name string) (addrs []netip.Addr, err error) {
	for _, addr := range strings.Fields(z[name]) {
		addrs = append(addrs, netip.MustParseAddr(addr))
	}
	if addrs == nil {
		err = &net.DNSError{Err: "no such host", Name: name, IsNotFound: true}
	}
	return addrs, err
}

type sandbox struct {
	machine
	*Link
}

const testConnections = 8

func newSandbox(t testing.TB, opts egress.Options) sandbox {
	return newMachine(t).attach(t, opts)
}

func (m machine) attach(t testing.TB, opts egress.Options) sandbox {
	if opts.Lookup == nil {
		opts.Lookup = zone{}.lookup
	}
	policy, err := egress.New(opts)
	must(t, err)
	link, err := Attach(int(m), Options{Policy: policy, MaxConnections: testConnections, Install: true})
	must(t, err)
	t.Cleanup(func() { must(t, link.Close()) })
	return sandbox{m, link}
}

// wantRefusal returns the refusal's text.
func (s sandbox) wantRefusal(t *testing.T, address, cause string) string {
	t.Helper()
	if got, err := s.read(address); got != "" || err == nil || os.IsTimeout(err) {
		t.Errorf("%s: got %q, %v; want a refusal", address, got, err)
	}
	name, _, _ := net.SplitHostPort(address)
	got := s.Refusals()
	if len(got) != 1 || !strings.Contains(got[0], name) || !strings.Contains(got[0], cause) {
		t.Errorf("%s: refusals are %q, want one that names the host and %q", address, got, cause)
	}
	return strings.Join(got, "\n")
}

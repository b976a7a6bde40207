package netns

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"path/filepath"
	"runtime/debug"
	"testing"

	"github.com/vishvananda/netlink"
	"go.uber.org/goleak"
	"golang.org/x/sys/unix"

	"github.com/sandboxd/sandboxd/internal/egress"
	"github.com/sandboxd/sandboxd/internal/sandboxtest"
)

// wantHalfClose talks to a server that replies only after it has read to the end.
func (s sandbox) wantHalfClose(t *testing.T, address string) {
	t.Helper()
	conn, err := s.dial(t.Context(), "tcp", address)
	must(t, err)
	defer conn.Close()
	sent := make([]byte, 4<<20)
	_, _ = rand.Read(sent)
	_, err = conn.Write(sent)
	must(t, errors.Join(err, conn.(*net.TCPConn).CloseWrite()))
	if got, err := io.ReadAll(conn); err != nil || !bytes.Equal(got, sent) {
		t.Errorf("got %d bytes (%v), want the %d sent", len(got), err, len(sent))
	}
}

func echoAtEnd(conn *net.TCPConn) {
	all, _ := io.ReadAll(conn)
	_, _ = conn.Write(all)
}

func TestHalfClose(t *testing.T) {
	port, _ := newInternet(t).serve(t, ":0", echoAtEnd)
	newSandbox(t, egress.Options{}).wantHalfClose(t, publicIP+port)
}

func TestAResetIsNotAnOrderlyEnd(t *testing.T) {
	port, _ := newInternet(t).serve(t, ":0", func(conn *net.TCPConn) {
		_, _ = conn.Read(make([]byte, 1))
		reset(conn)
	})
	conn, err := newSandbox(t, egress.Options{}).dialLiteral("tcp", publicIP+port)
	must(t, err)
	defer conn.Close()
	fmt.Fprint(conn, "x")
	if _, err := io.ReadAll(conn); !errors.Is(err, unix.ECONNRESET) {
		t.Errorf("got %v, want a reset", err)
	}
}

// hold opens a connection to an echo server, and sees it work.
func (s sandbox) hold(address string) (net.Conn, error) {
	conn, err := s.dialLiteral("tcp", address)
	if err != nil {
		return nil, err
	}
	fmt.Fprint(conn, "x")
	if _, err = conn.Read(make([]byte, 1)); err != nil {
		conn.Close()
	}
	return conn, err
}

func TestConnectionsAreCappedForEachSandbox(t *testing.T) {
	internet := newInternet(t)
	echoPort, _ := internet.serve(t, ":0", echo)
	port, _ := internet.serve(t, ":0", canary)
	s := newSandbox(t, egress.Options{})
	var last net.Conn
	for range testConnections {
		conn, err := s.hold(publicIP + echoPort)
		must(t, err)
		defer conn.Close()
		last = conn
	}
	s.wantRefusal(t, publicIP+port, "max_connections")
	newSandbox(t, egress.Options{}).wantReach(t, publicIP+port)
	last.Close()
	sandboxtest.WaitFor(t, "a free slot", func() bool {
		got, _ := s.read(publicIP + port)
		return got == song
	})
}

func descriptors(t *testing.T) int {
	entries, err := os.ReadDir("/proc/self/fd")
	must(t, err)
	return len(entries)
}

func TestCloseLeavesNothing(t *testing.T) {
	defer debug.SetGCPercent(debug.SetGCPercent(-1)) // finalizers would hide a leak
	port, _ := newInternet(t).serve(t, ":0", echo)
	mirror := serveWeb(t, host, "127.0.0.1:0", func(http.ResponseWriter, *http.Request) {})
	m := newMachine(t)
	before, running := descriptors(t), goleak.IgnoreCurrent()

	asked := make(chan bool, 1)
	s := m.attach(t, egress.Options{
		Mirrors: map[string]string{"go": "http://" + mirror},
		Lookup: func(ctx context.Context, _ string) ([]netip.Addr, error) {
			asked <- true
			<-ctx.Done()
			return nil, ctx.Err()
		},
	})
	relayed, err := s.hold(publicIP + port)
	must(t, err)
	client := s.client()
	get(t, client, s.opts.Policy.MirrorURL("go"))
	resolver, err := s.dialLiteral("udp", gatewayIP+":53")
	must(t, err)
	_, err = resolver.Write([]byte(queryForA))
	must(t, err)
	<-asked

	must(t, s.Close())
	if _, err := relayed.Read(make([]byte, 1)); !errors.Is(err, unix.ECONNRESET) {
		t.Errorf("an open connection got %v, want a reset", err)
	}
	relayed.Close()
	resolver.Close()
	client.CloseIdleConnections()
	if _, err := Attach(os.Getpid(), s.opts); err == nil {
		t.Error("attached to the host")
	}
	sandboxtest.WaitFor(t, "descriptors to close", func() bool { return descriptors(t) <= before })
	goleak.VerifyNone(t, running)
	sandboxtest.WaitFor(t, "the gateway to go, and its veth with it", func() bool {
		err := m.do(func() error { _, err := netlink.LinkByName("eth0"); return err })
		return errors.As(err, new(netlink.LinkNotFoundError))
	})
}

func TestNoThreadStaysInAnotherNamespace(t *testing.T) {
	want, err := os.Readlink("/proc/self/ns/net")
	must(t, err)
	for range 20 {
		must(t, newSandbox(t, egress.Options{}).Close())
	}
	sandboxtest.WaitFor(t, "threads to end", func() bool {
		threads, _ := filepath.Glob("/proc/self/task/*/ns/net")
		for _, thread := range threads {
			if got, _ := os.Readlink(thread); got != want {
				return false
			}
		}
		return len(threads) > 0
	})
}

func BenchmarkAttachAndClose(b *testing.B) {
	for b.Loop() {
		b.StopTimer()
		m := newMachine(b)
		b.StartTimer()
		must(b, m.attach(b, egress.Options{}).Close())
	}
}

func BenchmarkRelay(b *testing.B) {
	port, _ := newInternet(b).serve(b, ":0", func(conn *net.TCPConn) { _, _ = io.Copy(io.Discard, conn) })
	conn, err := newSandbox(b, egress.Options{}).dialLiteral("tcp", publicIP+port)
	must(b, err)
	defer conn.Close()
	chunk := make([]byte, 1<<20)
	b.SetBytes(int64(len(chunk)))
	for b.Loop() {
		_, err := conn.Write(chunk)
		must(b, err)
	}
}

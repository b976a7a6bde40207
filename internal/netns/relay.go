package netns

import (
	"context"
	"crypto/tls"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/netip"
	"sync"
	"time"

	"github.com/sandboxd/sandboxd/internal/egress"
)

const (
	copyBufferBytes = 64 << 10
	maxHeaderBytes  = 64 << 10
)

func (l *Link) acceptConnections(ctx context.Context) {
	slots := make(chan struct{}, l.opts.MaxConnections)
	for {
		conn, err := l.gateway.tcp.AcceptTCP()
		if err != nil {
			select {
			case <-ctx.Done():
				return
			case <-time.After(10 * time.Millisecond): // out of descriptors, for now
				continue
			}
		}
		to, err := originalDestination(conn)
		if err != nil {
			reset(conn)
			continue
		}
		select {
		case slots <- struct{}{}:
			l.tasks.Go(func() {
				defer func() { <-slots }()
				l.serve(ctx, conn, to)
			})
		default:
			l.refuse(conn, to, fmt.Sprintf("the sandbox has %d connections open, which is max_connections", cap(slots)))
		}
	}
}

func (l *Link) serve(ctx context.Context, conn *net.TCPConn, to netip.AddrPort) {
	defer func() { _ = conn.Close() }()
	defer context.AfterFunc(ctx, func() { reset(conn) })()
	if to == netip.AddrPortFrom(netip.MustParseAddr(gatewayIP), dnsPort) {
		l.serveDNS(ctx, conn)
		return
	}
	target, ok := l.names.target(to.Addr())
	if !ok {
		l.refuse(conn, to, "no host has that address")
		return
	}
	if handler := l.front.Handler(target, to.Port()); handler != nil {
		serveHTTP(ctx, conn, handler)
		return
	}
	remote, err := l.opts.Policy.Connect(ctx, target, to.Port())
	if err != nil {
		l.record(err)
		reset(conn)
		return
	}
	defer func() { _ = remote.Close() }()
	defer context.AfterFunc(ctx, func() { reset(remote) })()
	var upload sync.WaitGroup
	upload.Go(func() { relay(remote, conn) })
	relay(conn, remote)
	upload.Wait()
}

func (l *Link) refuse(conn net.Conn, to netip.AddrPort, reason string) {
	shown := to.String()
	if target, ok := l.names.target(to.Addr()); ok {
		shown = fmt.Sprintf("%s:%d", target, to.Port())
	}
	l.record(&egress.RefusedError{Host: shown, Reason: reason})
	reset(conn)
}

// relay copies one direction. An orderly end is passed on as one, and a failure as
// a reset, so that a cut download never looks whole.
func relay(dst, src net.Conn) {
	// The wrappers keep Go from splicing. It would hold a 1 MiB pipe for each direction,
	// and past fs.pipe-user-pages-soft (64 MiB) every new pipe of this user, a job's
	// stdout included, shrinks to two pages.
	_, err := io.CopyBuffer(struct{ io.Writer }{dst}, struct{ io.Reader }{src}, make([]byte, copyBufferBytes))
	if half, ok := dst.(interface{ CloseWrite() error }); err == nil && ok && half.CloseWrite() == nil {
		return
	}
	reset(dst)
	reset(src)
}

// reset closes conn with an RST, which leaves no socket lingering in the kernel.
func reset(conn net.Conn) {
	if secure, ok := conn.(*tls.Conn); ok { // to a proxy
		conn = secure.NetConn()
	}
	if tcp, ok := conn.(*net.TCPConn); ok {
		_ = tcp.SetLinger(0)
	}
	_ = conn.Close()
}

// serveHTTP returns when conn is closed.
func serveHTTP(ctx context.Context, conn net.Conn, handler http.Handler) {
	done := make(chan struct{})
	server := http.Server{
		Handler:           handler,
		MaxHeaderBytes:    maxHeaderBytes,
		ReadHeaderTimeout: time.Minute,
		ErrorLog:          log.New(io.Discard, "", 0),
		BaseContext:       func(net.Listener) context.Context { return ctx },
		ConnState: func(_ net.Conn, state http.ConnState) {
			if state == http.StateClosed || state == http.StateHijacked {
				close(done)
			}
		},
	}
	_ = server.Serve(&acceptOnce{conn: conn}) // it ends at the second Accept, and the connection goes on
	<-done
}

type acceptOnce struct {
	conn     net.Conn
	accepted bool
}

func (a *acceptOnce) Accept() (net.Conn, error) {
	if a.accepted {
		return nil, net.ErrClosed
	}
	a.accepted = true
	return a.conn, nil
}

func (a *acceptOnce) Close() error   { return nil }
func (a *acceptOnce) Addr() net.Addr { return a.conn.LocalAddr() }
